"""The `seamkit tools` command."""

from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import click

from seamkit.capabilities.guards import ToolRequest
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.settings import Rule
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_json, print_table, style_text, to_single_line
from seamkit.config import Config
from seamkit.core import sandbox
from seamkit.core.tool_registry import RegisteredTool
from seamkit.plugins.discovery import Plugin
from seamkit.policies.enforcer import PolicyEnforcer
from seamkit.policies.evaluator import PolicyEvaluator
from seamkit.policies.rules.hosts import HostPattern
from seamkit.providers.portable.paths import is_within_any
lazy from seamkit.plugins.rpc.launch import get_installation_paths

_KIND_LABELS = {
    "built-in": "built in",
    "trusted": "trusted: its code runs unconfined, and this applies only to its ctx",
    "confined": "Python, confined",
    "mcp": "MCP server, confined",
}


@click.command("tools")
@config_options
@json_option
def command(config: Config, as_json: bool) -> None:
    """List the tools, and what each plugin may access.

    A plugin's access is what its manifest requests and policy.allow permits, minus every deny
    rule. The sandbox is opened to compute it. --json adds each tool's schema.
    """
    plugins = anyio.run(_describe_plugins, config)
    if as_json:
        print_json(plugins)
        return
    for plugin in plugins:
        _print_plugin(plugin)
    if not plugins:
        click.echo("The config has no plugins.")


async def _describe_plugins(config: Config) -> list[dict[str, Any]]:
    async with sandbox.open(config) as box:
        registered_tools = box.tools.registered_tools.values()
        return [
            {
                "name": name,
                "kind": plugin.kind,
                "gets": _describe_access(plugin, box.enforcers[name].evaluator),
                "withheld": list(
                    _find_withheld_access(plugin.manifest, box.enforcers[name].evaluator)
                ),
                "provides": plugin.manifest.provides,
                "tools": [
                    _describe_tool(registered)
                    for registered in registered_tools
                    if registered.enforcer.plugin == name
                ],
            }
            for name, plugin in box.plugins.items()
        ]


def _describe_access(plugin: Plugin, evaluator: PolicyEvaluator) -> dict[str, Sequence[str]]:
    grant, always_readable = (
        evaluator.grant,
        {*evaluator.layout.system_paths, *map(str, plugin.code_paths)},
    )
    if plugin.kind == "confined":
        always_readable.update(get_installation_paths())
    return {
        "permissions": plugin.manifest.permissions,
        "read": [*grant.write, *(path for path in grant.read if path not in always_readable)],
        "write": grant.write,
        "hosts": grant.hosts,
        "secrets": list(grant.secrets),
        "except": list(dict.fromkeys(rule.name for rule in grant.denies)),
    }


def _find_withheld_access(manifest: Manifest, evaluator: PolicyEvaluator) -> Iterator[str]:
    """Yield each request of `manifest` that is not granted in full."""
    grant, layout = evaluator.grant, evaluator.layout
    for kind, paths, granted in (
        ("read", manifest.filesystem.read, (*grant.read, *grant.write)),
        ("write", manifest.filesystem.write, grant.write),
    ):
        for path in paths:
            path_context = (layout.workspace, layout.user_home, layout.real_paths)
            real = evaluator.policy.resolve_allowed_path(Rule("allow", "read", path), *path_context)
            if path != "*" and not is_within_any(real, granted):
                yield f"{kind} {path}"
    for host in manifest.network.allow:
        if host != "*" and str(HostPattern.parse(host)) not in grant.hosts:
            yield f"host {host}"
    yield from (f"secret {name}" for name in manifest.secrets if name not in ("*", *grant.secrets))


def _describe_tool(registered: RegisteredTool) -> dict[str, Any]:
    assert isinstance(registered.enforcer, PolicyEnforcer)
    tool = registered.tool
    violation = registered.enforcer.evaluator.authorize_request(
        ToolRequest(registered.enforcer.plugin, tool.name, {})
    )
    return {
        "name": tool.name,
        "description": tool.description,
        "read_only": tool.read_only,
        "restricted_by": violation and violation.rule,
        "input_schema": tool.input_schema,
    }


def _print_plugin(plugin: dict[str, Any]) -> None:
    click.echo(
        style_text(to_single_line(plugin["name"]), bold=True) + f" ({_KIND_LABELS[plugin['kind']]})"
    )
    rows = [(f"{name}:", ", ".join(items) or "none") for name, items in plugin["gets"].items()]
    rows += [(f"{key}:", ", ".join(plugin[key])) for key in ("withheld", "provides") if plugin[key]]
    print_table(rows, "  ")
    click.echo()
    if plugin["tools"]:
        print_table([_format_tool_row(tool) for tool in plugin["tools"]], "  ")
        click.echo()


def _format_tool_row(tool: dict[str, Any]) -> tuple[str, str]:
    arguments = ", ".join(tool["input_schema"].get("properties", ()))
    summary = tool["description"].partition("\n")[0].partition(". ")[0].rstrip(".")
    rule = f"[{tool['restricted_by']}] " if tool["restricted_by"] else ""
    return f"{tool['name']}({arguments})", rule + summary

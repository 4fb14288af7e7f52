"""The `seamkit explain` command."""

import os
import posixpath
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace

import anyio
import click
lazy import yaml

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.guards import (
    CommandRequest,
    FileRequest,
    HostRequest,
    ModelRequest,
    Request,
    ToolRequest,
)
from seamkit.cli.log import get_audit_path
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_json, print_table, to_single_line
from seamkit.config import Config
from seamkit.core import sandbox
from seamkit.core.deployment import resolve_host_workspace
from seamkit.policies.audit import reader
from seamkit.policies.explain import Explanation, explain_request
from seamkit.policies.paths import get_absolute_path
from seamkit.policies.rules.hosts import HostPattern
from seamkit.policies.suggest import Suggestion, suggest_manifest
from seamkit.providers.portable.paths import is_within

_ACTIONS = ("read", "write", "run", "spawn", "host", "tool", "model")
_DECISIONS = ("allowed", "ask", "denied")
_PRESERVED_KEYS = ("entry", "command", "needs", "provides")
"""The keys that a suggested manifest copies from the current one. They grant no access."""
_ENFORCEMENT_LABELS = {
    "kernel": "the kernel and a guard",
    "guard": "a guard only, on calls",
    None: "",
}


@click.command("explain")
@config_options
@click.option("--plugin", default="", metavar="NAME", help="The caller. Default: a direct call.")
@click.option(
    "--suggest", "suggest_plugin", metavar="PLUGIN", help="Draft a manifest from the audit log."
)
@json_option
@click.argument("action", type=click.Choice(_ACTIONS), required=False)
@click.argument("arguments", nargs=-1, metavar="WHAT")
def command(
    config: Config,
    plugin: str,
    suggest_plugin: str | None,
    as_json: bool,
    action: str | None,
    arguments: tuple[str, ...],
) -> None:
    """Show whether a call is allowed, and by which rule, without running it.

    Opens the sandbox, to resolve real paths and to detect what the target enforces.
    Exits with 0 if the call is allowed, and with 1 if it is denied or needs approval.

    \b
      seamkit explain read .env
      seamkit explain -c seamkit.yaml run 'git push'
      seamkit explain run -- rm -rf build
      seamkit explain -c seamkit.yaml --plugin reviewer host api.example.com:443
      seamkit explain -c seamkit.yaml --suggest reviewer
    """
    if suggest_plugin is not None and not action:
        _print_suggestion(anyio.run(_suggest_manifest, config, suggest_plugin), as_json)
        return
    if suggest_plugin is not None or not (action and arguments):
        raise click.UsageError("Pass a call, as in `read .env`, or --suggest PLUGIN.")
    if len(arguments) > 1 and action not in ("run", "spawn"):
        raise click.UsageError(f"{action} takes one argument.")
    explanation = anyio.run(_explain_call, config, plugin, action, arguments)
    if as_json:
        print_json(asdict(explanation))
    else:
        rows = [
            (explanation.decision, explanation.call),
            ("rule", explanation.rule),
            ("written at", explanation.origin),
            ("enforced by", _ENFORCEMENT_LABELS[explanation.enforced_by]),
            ("", explanation.detail),
        ]
        print_table([row for row in rows if row[1]])
    raise click.exceptions.Exit(explanation.decision != "allowed")


async def _explain_call(
    config: Config, plugin: str, action: str, arguments: tuple[str, ...]
) -> Explanation:
    async with sandbox.open(config) as box:
        if action == "tool":
            plugin = _get_by_name("tool", arguments[0], box.tools.registered_tools).enforcer.plugin
        enforcer = _get_by_name("plugin", plugin, box.enforcers)
        requests = await _build_requests(box, plugin, action, arguments)
        explanations = [await explain_request(enforcer, request) for request in requests]
    # Return the most restrictive decision. In a tie the last wins, which is the real path's.
    return max(reversed(explanations), key=lambda item: _DECISIONS.index(item.decision))


async def _build_requests(
    box: sandbox.Sandbox, plugin: str, action: str, arguments: tuple[str, ...]
) -> list[Request]:
    subject, layout = arguments[0], box.layout
    match action:
        case "read" | "write":
            path = (
                get_absolute_path(subject, "", layout.user_home)
                if subject.split("/")[0] == "~"
                else subject
            )
            locations = await box.locate(path)
            is_directory = subject.endswith("/") or _is_host_directory(box, locations[-1])
            with suppress(OSError):
                is_directory = is_directory or (await box.fs.stat(path)).kind == "directory"
            return [
                FileRequest(plugin, action, action, posixpath.normpath(location), is_directory)
                for location in locations
            ]
        case "run":
            line = shlex.join(arguments) if arguments[1:] else subject
            return [CommandRequest(plugin, line, layout.workspace)]
        case "spawn":
            return [CommandRequest(plugin, arguments, layout.workspace)]
        case "host":
            host = HostPattern.parse(subject)
            return [HostRequest(plugin, host.name, host.port or 443)]
        case "tool":
            return [ToolRequest(plugin, subject, frozendict())]
    route = _get_by_name("model route", subject, box.config.llm)
    return [ModelRequest(plugin, subject, getattr(route, "model", ""))]


def _is_host_directory(box: sandbox.Sandbox, location: str) -> bool:
    """Check the host's workspace, because a private copy lacks the directories that rules hide."""
    host_workspace, workspace = resolve_host_workspace(box.config), box.layout.workspace
    if not host_workspace or not is_within(location, workspace):
        return False
    return os.path.isdir(os.path.join(host_workspace, posixpath.relpath(location, workspace)))


def _get_by_name[T](kind: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        known = ", ".join(filter(None, choices)) or "none"
        raise InvalidArgument(f"the config has no {kind} named {name}. It has: {known}.")
    return choices[name]


async def _suggest_manifest(config: Config, plugin: str) -> Suggestion:
    path = get_audit_path(config)
    records = [record for record in reader.read_records(path) if record["plugin"] == plugin]
    if not records:
        raise InvalidArgument(f"{path} shows no call by {plugin}. Use the plugin first.")
    async with sandbox.open(config) as box:
        layout = box.layout
        always_readable = (*layout.system_paths, *box.enforcers[""].evaluator.grant.private)
        current = box.plugins.get(plugin)
    suggestion = suggest_manifest(plugin, records, layout.workspace, always_readable)
    preserved = {key: getattr(current.manifest, key) for key in _PRESERVED_KEYS} if current else {}
    return replace(suggestion, manifest=replace(suggestion.manifest, **preserved))


def _print_suggestion(suggestion: Suggestion, as_json: bool) -> None:
    values = asdict(suggestion.manifest)
    keys = ("name", *filter(values.get, _PRESERVED_KEYS), "permissions", "network", "filesystem")
    manifest = {key: values[key] for key in keys}
    if as_json:
        print_json(
            {"plugin": manifest, "calls": suggestion.call_count, "unseen": suggestion.caveats}
        )
        return
    click.echo(f"# Drafted from {suggestion.call_count} calls. The audit log does not show:")
    for omission in suggestion.caveats:
        click.echo(f"# - {to_single_line(omission)}")
    click.echo(yaml.safe_dump({"plugin": manifest}, sort_keys=False), nl=False)

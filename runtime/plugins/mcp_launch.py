"""Starts an MCP server as a plugin, in a compartment in the target."""

import os
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from seamkit.capabilities.errors import NotFound, ProviderError
from seamkit.core.deployment import Deployment
from seamkit.core.plugin_context import ContextFactory, PluginContext
from seamkit.plugins.discovery import Plugin
from seamkit.plugins.mcp_client import McpClient
from seamkit.plugins.process import PluginProcess, PluginSupervisor, StartedPlugin
from seamkit.providers.portable.path_rules import PathRuleSet
from seamkit.providers.portable.paths import is_within_any
from seamkit.providers.seams.filesystem.transfer import upload
from seamkit.providers.seams.subprocess import SubprocessSeam


async def start_mcp_plugin(
    plugin: Plugin, context_factory: ContextFactory, exit_stack: AsyncExitStack
) -> StartedPlugin:
    code_paths = (
        [str(path) for path in plugin.code_paths] if context_factory.deployment.is_local else []
    )
    plugin_context = await context_factory.create_in_new_compartment(
        exit_stack, plugin.manifest, plugin.read_secrets(), code_paths=code_paths
    )
    subprocess = SubprocessSeam(plugin_context.create_launcher())

    async def spawn_server() -> PluginProcess:
        plugin.fingerprint.require_unchanged()
        cwd = await _prepare_working_directory(plugin, context_factory, plugin_context)
        argv = plugin.manifest.command or ()
        try:
            process = await subprocess.spawn(argv, cwd=cwd)
        except NotFound as error:
            raise ProviderError(
                f"{argv[0]} is not in the target, or the plugin may not read it. Put its directory "
                "on PATH, or add its installation to filesystem.read and policy.allow.read."
            ) from error
        return PluginProcess(plugin_context, process, McpClient)

    return await PluginSupervisor(plugin_context, spawn_server).start(exit_stack)


async def _prepare_working_directory(
    plugin: Plugin, context_factory: ContextFactory, plugin_context: PluginContext
) -> str:
    """Return the server's working directory. Upload its code there unless the target is local."""
    grant, layout = plugin_context.grant, plugin_context.compartment.layout
    if not (plugin.code_paths and plugin.directory):
        is_readable = is_within_any(layout.workspace, (*grant.read, *grant.write))
        return layout.workspace if is_readable else grant.home
    if plugin_context.deployment.is_local:
        return str(plugin.directory)
    (code_path,) = plugin.code_paths
    host_root, target_root = min(code_path, plugin.directory), f"{grant.home}/plugin"
    may_upload = _create_upload_filter(plugin_context.deployment, code_path, plugin.directory)
    if not may_upload(f"{code_path}/" if code_path.is_dir() else str(code_path)):
        raise ProviderError(f"a rule denies reading its code, {code_path}")
    # Upload as a direct call, because the plugin's manifest may lack fs.write.
    enforcer = context_factory.enforcement.create_enforcer(grant, layout)
    destination = f"{target_root}/{code_path.relative_to(host_root)}".removesuffix("/.")
    await upload(plugin_context.compartment, enforcer, code_path, destination, may_upload)
    return f"{target_root}/{plugin.directory.relative_to(host_root)}"


def _create_upload_filter(
    deployment: Deployment, code_path: Path, directory: Path
) -> Callable[[str], bool]:
    """Return a predicate on absolute host paths, in which a directory's path ends in "/".

    No rule matches the uploaded copy's paths, so hidden files must not be uploaded at all.
    """
    root, policy = str(deployment.host_workspace or directory), deployment.policy
    real_paths = {
        path: os.path.realpath(Path(root, os.path.expanduser(path)))
        for path in policy.get_literal_paths()
    }
    denies = policy.compile_path_rules(
        root, str(Path.home()), real_paths=real_paths, extra_host_paths=[str(code_path)]
    )
    rule_set = PathRuleSet.from_messages(
        (rule.to_message() for rule in denies),
        ignore_case=sys.platform == "darwin",  # Its default file system ignores case.
    )
    return lambda path: not rule_set.is_denied(path, writing=False)

"""Starts a confined Python plugin in a compartment on the host, for any provider."""

import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import ProviderError, SeamkitError
from seamkit.capabilities.tools import ToolResult
from seamkit.core.plugin_context import ContextFactory
from seamkit.plugins.declarations import (
    ToolDeclaration,
    UntrustedModel,
    validate_declarations,
    validate_response,
)
from seamkit.plugins.discovery import Plugin
from seamkit.plugins.process import PluginProcess, PluginSupervisor, StartedPlugin
from seamkit.plugins.rpc.exports import Exports
from seamkit.plugins.rpc.messages import CallTool, Initialize
from seamkit.plugins.rpc.peer import Peer
from seamkit.plugins.transport import Transport
from seamkit.providers.seams.subprocess import spawn_trusted

GUEST_ARGV = (sys.executable, "-P", "-B", "-u", "-m", "seamkit.plugins.rpc.guest")
PACKAGE_SUFFIXES = ("", ".capabilities", ".consumers", ".policies", ".providers")
SITE_DIRECTORY_NAMES = ("site-packages", "dist-packages")
MAX_START_ERROR_LENGTH = 4000


async def start_confined_plugin(
    plugin: Plugin, context_factory: ContextFactory, exit_stack: AsyncExitStack
) -> StartedPlugin:
    manifest, secrets = plugin.manifest, plugin.read_secrets()
    code_paths = [*get_installation_paths(), *map(str, plugin.code_paths)]
    # `ctx` calls run in plugin_context, and the process in process_context.
    if context_factory.deployment.is_local:
        plugin_context = process_context = await context_factory.create_in_new_compartment(
            exit_stack, manifest, secrets, code_paths=code_paths
        )
    else:
        plugin_context = await context_factory.create_in_new_compartment(
            exit_stack, manifest, secrets
        )
        process_context = await context_factory.create_on_host(
            exit_stack, manifest, secrets, code_paths
        )
    launcher, home = process_context.create_launcher(), process_context.compartment.grant.home
    context = plugin_context.context
    request = _create_initialize_request(plugin, context, process_context.context.workspace)

    async def spawn_guest() -> PluginProcess:
        plugin.fingerprint.require_unchanged()
        # Command rules apply to what a plugin runs, not to the plugin's own process.
        env = {"PYTHONUSERBASE": site.getuserbase()}
        process = await spawn_trusted(launcher, GUEST_ARGV, home, env)
        return PluginProcess(plugin_context, process, partial(RpcClient, request, context))

    return await PluginSupervisor(plugin_context, spawn_guest, process_context).start(exit_stack)


@cache
def get_installation_paths() -> tuple[str, ...]:
    """Return the paths of this interpreter, its libraries and seamkit.

    The rest of `sys.path` may contain the user's files, so it is excluded.
    """
    paths = [
        *(sys.executable, f"{sys.prefix}/pyvenv.cfg", f"{sys.base_prefix}/{sys.platlibdir}"),
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *(path for path in sys.path if os.path.basename(path) in SITE_DIRECTORY_NAMES),
    ]
    for suffix in PACKAGE_SUFFIXES:
        # An editable install may be a tree of symlinks to the source files.
        file = str(import_module(f"seamkit{suffix}").__file__)
        paths += [os.path.dirname(file), os.path.dirname(os.path.realpath(file))]
    existing_paths = [os.path.abspath(path) for path in paths if os.path.exists(path)]
    return tuple(dict.fromkeys([*existing_paths, *map(os.path.realpath, existing_paths)]))


def _create_initialize_request(plugin: Plugin, context: Context, cwd: str) -> Initialize:
    assert plugin.directory and plugin.manifest.entry
    (code_path,) = plugin.code_paths
    import_path: str | None
    if plugin.package:
        import_path = str(code_path.parent)
    else:
        import_path = str(code_path) if code_path.is_dir() else None
    return Initialize(
        directory=str(plugin.directory),
        entry=plugin.manifest.entry,
        package=plugin.package,
        import_path=import_path,
        cwd=cwd,
        workspace=context.workspace,
        tmp=context.tmp,
        secrets=context.secrets,
    )


class _ToolResponse(UntrustedModel):
    result: ToolResult


class RpcClient:
    def __init__(
        self, initialize_request: Initialize, context: Context, transport: Transport
    ) -> None:
        self._initialize_request = initialize_request
        self._exports = Exports(
            context, lambda request: self._peer.send_request(request), transport.start_task
        )
        self._peer: Peer = Peer(transport, self._exports.handle_request)

    def feed(self, data: bytes) -> None:
        self._peer.feed(data)

    async def initialize(self) -> list[ToolDeclaration]:
        try:
            tools = await self._peer.send_request(self._initialize_request)
        except SeamkitError as error:
            raise ProviderError(str(error)[:MAX_START_ERROR_LENGTH]) from None
        return validate_declarations(tools)

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        result = await self._peer.send_request(CallTool(name, arguments))
        return validate_response(_ToolResponse, {"result": result}).result

    async def aclose(self) -> None:
        await self._exports.aclose()

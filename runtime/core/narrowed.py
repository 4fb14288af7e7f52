"""A view of a sandbox with a smaller grant, for example for a sub-agent."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from seamkit.capabilities.manifest import Manifest, validate_manifest
from seamkit.capabilities.tools import Tool
from seamkit.core.barrier import SwapBarrier
from seamkit.core.plugin_context import ContextFactory, PluginContext
from seamkit.core.tool_registry import RegisteredTool, ToolRegistry
from seamkit.plugins.loader import collect_tools
from seamkit.plugins.manager import DIRECT_CALLER, PluginManager
from seamkit.providers.client.tasks import run_shielded


class Narrowed:
    def __init__(
        self,
        plugin_context: PluginContext,
        context_factory: ContextFactory,
        plugin_manager: PluginManager,
        barrier: SwapBarrier,
    ) -> None:
        self._plugin_context, self._context_factory = plugin_context, context_factory
        self._plugin_manager, self._barrier = plugin_manager, barrier
        context, enforcer = plugin_context.context, plugin_context.enforcer
        self.fs, self.subprocess = context.fs, context.subprocess
        self.shell, self.llm = context.shell, context.llm
        self.grant = plugin_context.grant
        self.redact, self.redact_stream = enforcer.redact, enforcer.redactor.create_stream

        def bind_tool(tool: Tool) -> RegisteredTool:
            return RegisteredTool(tool, enforcer, context)

        self.tools = ToolRegistry(self.redact, context_factory.take_notices, bind_tool)
        """Only the built-in tools, because other plugins' tools run with their own grants."""
        for plugin in plugin_manager.plugins.values():
            if plugin.kind == "built-in":
                for tool in collect_tools(plugin.source):
                    self.tools.register_tool(bind_tool(tool))

    @property
    def services(self) -> Mapping[str, Any]:
        return self._plugin_manager.services

    def narrowed(self, manifest: Manifest) -> AbstractAsyncContextManager[Narrowed]:
        return open_narrowed_view(
            manifest,
            lambda: self._context_factory,
            self._plugin_manager,
            self._barrier,
            self._plugin_context,
        )


@asynccontextmanager
async def open_narrowed_view(
    manifest: Manifest,
    get_context_factory: Callable[[], ContextFactory],
    plugin_manager: PluginManager,
    barrier: SwapBarrier,
    parent: PluginContext | None = None,
) -> AsyncIterator[Narrowed]:
    """Open a view, which counts as one active call and so delays a swap until it is closed."""
    validate_manifest(manifest)
    exit_stack = AsyncExitStack()
    async with barrier.track_call():
        context_factory = get_context_factory()  # A swap may have replaced it while we waited.
        parent_manifest = parent.enforcer.evaluator.manifest if parent else None
        try:
            plugin_context = await context_factory.create_in_new_compartment(
                exit_stack,
                _restrict_manifest(manifest, parent_manifest),
                {},
                parent_grant=parent.grant if parent else None,
                token_account=DIRECT_CALLER,
            )
            yield Narrowed(plugin_context, context_factory, plugin_manager, barrier)
        finally:
            await run_shielded(exit_stack.aclose)


def _restrict_manifest(manifest: Manifest, parent: Manifest | None) -> Manifest:
    allowed = {*(parent or manifest).permissions}
    if "fs.read" in allowed:
        allowed.add("image.read")
    permissions = tuple(name for name in manifest.permissions if name in allowed)
    return replace(manifest, permissions=permissions, command=None, entry=None)

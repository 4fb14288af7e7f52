"""The argument of a trusted plugin's `setup` function."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.guards import Guard
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.tools import Tool
from seamkit.core.plugin_context import ContextFactory, PluginContext
from seamkit.core.tool_registry import RegisteredTool, ToolRegistry
from seamkit.plugins.discovery import BUILT_IN_PLUGINS
from seamkit.plugins.loader import validate_tool
from seamkit.plugins.order import ROUTE_SERVICE_PREFIX, SEAM_NAMES
from seamkit.plugins.tasks import PluginTask
from seamkit.policies.enforcer import Observer
lazy from seamkit.capabilities.llm import Model


class PluginHost:
    """Everything that a plugin adds here is removed when it stops, in reverse order."""

    def __init__(
        self,
        manifest: Manifest,
        plugin_context: PluginContext,
        context_factory: ContextFactory,
        tool_registry: ToolRegistry,
        service_registry: dict[str, Any],
        exit_stack: AsyncExitStack,
    ) -> None:
        self.manifest, self.ctx = manifest, plugin_context.context
        available = service_registry | {name: getattr(self.ctx, name) for name in SEAM_NAMES}
        self.services: Mapping[str, Any] = {
            name: available[name] for name in manifest.needs if name in available
        }
        """The services that the manifest lists under `needs`."""
        self._plugin_context = plugin_context
        self._enforcement, self._routes = context_factory.enforcement, context_factory.routes
        self._tool_registry, self._service_registry = tool_registry, service_registry
        self._exit_stack = exit_stack
        self._is_stopped = False
        exit_stack.callback(self._mark_stopped)

    def add_tool(self, tool: Tool) -> None:
        self._require_running()
        # Validation imports pydantic, which is slow.
        if self.manifest.name not in BUILT_IN_PLUGINS:
            validate_tool(tool)
        entry = RegisteredTool(tool, self._plugin_context.enforcer, self.ctx)
        self._exit_stack.callback(self._tool_registry.register_tool(entry))

    def add_guard(self, guard: Guard) -> None:
        """Add a guard that checks every call in the sandbox, not only this plugin's."""
        self._append_until_stopped(self._enforcement.guards, guard)

    def add_observer(self, observer: Observer) -> None:
        """Add an observer that is notified after every call in the sandbox."""
        self._append_until_stopped(self._enforcement.observers, observer)

    def provide(self, name: str, service: object) -> None:
        self._require_running()
        if name not in self.manifest.provides or name in self._service_registry:
            raise ConfigError(
                f"the plugin {self.manifest.name} cannot provide {name}: "
                "list it under provides in the manifest, and provide it once"
            )
        if name.startswith(ROUTE_SERVICE_PREFIX):
            if not isinstance(service, Model):
                raise ConfigError(f"the service {name} must be a model, with name and generate")
            route_name = name.removeprefix(ROUTE_SERVICE_PREFIX)
            self._exit_stack.callback(self._routes.register_model(route_name, service))
        self._service_registry[name] = service
        self._exit_stack.callback(self._service_registry.pop, name)

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> None:
        """Start a task that is cancelled when the plugin stops."""
        self._require_running()
        worker_client = self._plugin_context.deployment.worker_client
        self.on_stop(PluginTask(worker_client, partial(function, *args)).stop)

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Call `callback` when the plugin stops. It may be async, and may use `ctx`."""
        self._require_running()
        self._exit_stack.push_async_callback(call_maybe_async, callback)

    def _append_until_stopped[Item](self, items: list[Item], item: Item) -> None:
        self._require_running()
        items.append(item)
        self._exit_stack.callback(items.remove, item)

    def _mark_stopped(self) -> None:
        self._is_stopped = True

    def _require_running(self) -> None:
        if self._is_stopped:
            raise ConfigError(f"the plugin {self.manifest.name} has stopped, so it can add nothing")


async def call_maybe_async(function: Callable[..., object], *args: object) -> None:
    if inspect.isawaitable(result := function(*args)):
        await result

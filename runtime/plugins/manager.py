"""Starts and stops the plugins of one sandbox. Each plugin's cleanup is one exit stack."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from seamkit.capabilities.errors import ConfigError, InvalidArgument, SeamkitError
from seamkit.capabilities.guards import Request, ToolRequest
from seamkit.core.plugin_context import ContextFactory, PluginContext
from seamkit.core.tool_registry import RegisteredTool, ToolRegistry
from seamkit.plugins.discovery import BUILT_IN_PLUGINS, Plugin
from seamkit.plugins.host import PluginHost, call_maybe_async
from seamkit.plugins.loader import collect_tools, describe_exception, has_setup, import_entry
from seamkit.plugins.order import sort_plugins
from seamkit.policies.enforcer import PolicyEnforcer
from seamkit.policies.evaluator import PolicyEvaluator
from seamkit.providers.client.tasks import run_shielded
lazy from seamkit.plugins.mcp_launch import start_mcp_plugin
lazy from seamkit.plugins.rpc.launch import start_confined_plugin

logger = logging.getLogger("seamkit")

DIRECT_CALLER = ""
"""The plugin name in a request that is made on the sandbox itself."""


class _RunningPlugin(NamedTuple):
    plugin: Plugin
    plugin_context: PluginContext
    exit_stack: AsyncExitStack


class PluginManager:
    """The caller must serialize the methods that start and stop plugins."""

    _direct_context: PluginContext

    def __init__(self, context_factory: ContextFactory, tool_registry: ToolRegistry) -> None:
        self._context_factory, self._tool_registry = context_factory, tool_registry
        self._running: dict[str, _RunningPlugin] = {}
        self._service_registry: dict[str, Any] = {}
        self.services: Mapping[str, Any] = MappingProxyType(self._service_registry)

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The running plugins by name, in the order in which they started."""
        return {name: running.plugin for name, running in self._running.items()}

    @property
    def enforcers(self) -> dict[str, PolicyEnforcer]:
        return {DIRECT_CALLER: self._direct_context.enforcer} | {
            name: running.plugin_context.enforcer for name, running in self._running.items()
        }

    def get_start_order(self, *new_plugins: Plugin) -> list[Plugin]:
        route_names = self._context_factory.deployment.config.llm
        return sort_plugins([*self.plugins.values(), *new_plugins], route_names)

    async def start_plugins(
        self,
        plugins: Sequence[Plugin],
        context_factory: ContextFactory,
        direct_context: PluginContext,
    ) -> None:
        """Start `plugins` in the given order. Call `stop_plugins` even if this fails."""
        self._context_factory, self._direct_context = context_factory, direct_context
        for plugin in plugins:
            await self._start_plugin(plugin)

    async def stop_plugins(self) -> None:
        await run_shielded(self._stop_plugins)

    async def load_plugin(self, plugin: Plugin) -> None:
        self.get_start_order(plugin)  # Raises if the plugin's name or services conflict.
        is_masked = self._protect_code(plugin)
        try:
            await self._start_plugin(plugin)
        except BaseException:
            self._unprotect_code(plugin)
            raise
        if not is_masked:
            plugin.fingerprint.record_paths(plugin.protected_paths)
            logger.warning(
                "the code of %s is in a writable directory and was not listed when the sandbox "
                "opened, so only file calls, not commands, are prevented from changing it. "
                "List the plugin in the config.",
                plugin.name,
            )

    async def unload_plugin(self, name: str) -> None:
        if name not in self._running:
            loaded = ", ".join(self._running) or "none"
            raise InvalidArgument(f"no plugin called {name} is loaded. Loaded plugins: {loaded}.")
        plugin = self._running[name].plugin
        for other in self.plugins.values():
            if services := set(other.manifest.needs) & set(plugin.manifest.provides):
                raise InvalidArgument(
                    f"{other.name} needs {min(services)} from {name}. Unload {other.name} first."
                )
        try:
            await run_shielded(self._running.pop(name).exit_stack.aclose)
        finally:
            self._unprotect_code(plugin)

    @contextmanager
    def freeze_listings(self) -> Iterator[None]:
        """Keep listing the current tools and services while the plugins restart."""
        live_view, self.services = self.services, MappingProxyType(dict(self._service_registry))
        try:
            with self._tool_registry.freeze_listing():
                yield
        finally:
            self.services = live_view

    @contextmanager
    def deny_unguarded_calls(self, is_exempt: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Deny tool calls and direct calls, which would bypass the guards of stopped plugins."""
        has_trusted_plugin = any(plugin.kind == "trusted" for plugin in self.plugins.values())
        untrusted_callers = (DIRECT_CALLER, *BUILT_IN_PLUGINS)

        async def stopping(request: Request) -> str | None:  # The name is in the audit log.
            needs_guards = isinstance(request, ToolRequest) or request.plugin in untrusted_callers
            if has_trusted_plugin and needs_guards and not is_exempt():
                return "The sandbox is closing or moving."
            return None

        guards = self._context_factory.enforcement.guards
        guards.append(stopping)
        try:
            yield
        finally:
            guards.remove(stopping)

    async def _stop_plugins(self) -> None:
        for plugin in reversed(self.get_start_order()):
            try:
                await self._running.pop(plugin.name).exit_stack.aclose()
            except Exception as error:
                reason = self._context_factory.enforcement.redactor.redact_text(repr(error))
                logger.error("the plugin %s failed while stopping: %s", plugin.name, reason)
        await self._context_factory.aclose()

    async def _start_plugin(self, plugin: Plugin) -> None:
        plugin.fingerprint.require_unchanged()
        exit_stack = AsyncExitStack()
        start = self._start_in_process if plugin.is_in_process else self._start_in_subprocess
        try:
            plugin_context = await start(plugin, exit_stack)
        except BaseException:
            await run_shielded(exit_stack.aclose)
            raise
        self._running[plugin.name] = _RunningPlugin(plugin, plugin_context, exit_stack)

    async def _start_in_subprocess(
        self, plugin: Plugin, exit_stack: AsyncExitStack
    ) -> PluginContext:
        start = start_mcp_plugin if plugin.kind == "mcp" else start_confined_plugin
        plugin_context, tools = await start(plugin, self._context_factory, exit_stack)
        for tool in tools:
            entry = RegisteredTool(tool, plugin_context.enforcer, plugin_context.context)
            exit_stack.callback(self._tool_registry.register_tool(entry))
        return plugin_context

    async def _start_in_process(self, plugin: Plugin, exit_stack: AsyncExitStack) -> PluginContext:
        manifest, secrets, factory = plugin.manifest, plugin.read_secrets(), self._context_factory
        if plugin.kind == "built-in":
            plugin_context = factory.create_in_main_compartment(manifest, secrets)
        else:
            plugin_context = await factory.create_in_new_compartment(exit_stack, manifest, secrets)
        services = self._service_registry
        host = PluginHost(
            manifest, plugin_context, factory, self._tool_registry, services, exit_stack
        )
        try:
            source: Any = _load_source(plugin, exit_stack)
            for tool in collect_tools(source):
                host.add_tool(tool)
            if has_setup(source):
                await call_maybe_async(source.setup, host)
        except SeamkitError:
            raise
        except (Exception, SystemExit) as error:
            reason = plugin_context.enforcer.redact(describe_exception(error, plugin.directory))
            raise ConfigError(f"the plugin {plugin.name} did not start: {reason}") from error
        if missing := [name for name in manifest.provides if name not in services]:
            raise ConfigError(f"the plugin {plugin.name} did not provide {missing[0]} in its setup")
        return plugin_context

    def _protect_code(self, plugin: Plugin) -> bool:
        """Deny file calls that write the plugin's code. Return whether masks already cover it."""
        if not (paths := plugin.protected_paths):
            return True
        previous_denies = self._direct_context.grant.denies
        self._context_factory.deployment.policy.read_only_files += paths
        self._update_deny_rules()
        return set(self._direct_context.grant.denies) <= set(previous_denies)

    def _unprotect_code(self, plugin: Plugin) -> None:
        if paths := plugin.protected_paths:
            for path in paths:
                self._context_factory.deployment.policy.read_only_files.remove(path)
            self._update_deny_rules()

    def _update_deny_rules(self) -> None:
        """Give every enforcer the deny rules for the policy's current protected paths."""
        deployment = self._context_factory.deployment
        compartment, exempt = deployment.main_compartment, deployment.worker_client.exempt_paths
        current_denies = deployment.policy.create_grant(compartment.layout).denies
        denies = tuple(dict.fromkeys(compartment.grant.denies + current_denies))
        for enforcer in self.enforcers.values():
            evaluator = enforcer.evaluator
            if evaluator.grant.denies != denies:
                grant = replace(evaluator.grant, denies=denies)
                enforcer.evaluator = PolicyEvaluator(
                    evaluator.policy, grant, evaluator.layout, evaluator.manifest, exempt
                )


def _load_source(plugin: Plugin, exit_stack: AsyncExitStack) -> object:
    if not (plugin.directory and plugin.manifest.entry):
        return plugin.source
    return import_entry(
        exit_stack,
        plugin.directory,
        plugin.manifest.entry,
        plugin.package,
        is_single_file=plugin.code_paths != (plugin.directory,),
    )

"""The sandbox, which combines one config's policy, deployment and plugins."""

import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import anyio

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import ConfigError, ProviderError, SandboxLost
from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.grant import Layout
from seamkit.capabilities.guards import Approver, Guard, StreamRedaction
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.provider import Provider
from seamkit.capabilities.shell import Shell
from seamkit.capabilities.subprocess import Subprocess
from seamkit.capabilities.tools import Tool
from seamkit.config import Config, ConfigSource, load_config
from seamkit.core.barrier import SwapBarrier
from seamkit.core.deployment import Deployment, resolve_host_workspace
from seamkit.core.forwarding import (
    ForwardingFileSystem,
    ForwardingLLM,
    ForwardingShell,
    ForwardingSubprocess,
)
from seamkit.core.plugin_context import ContextFactory, PluginContext
from seamkit.core.tool_registry import RegisteredTool, ToolRegistry
from seamkit.core.user_contexts import UserContexts
from seamkit.plugins.discovery import Plugin, find_plugin
from seamkit.plugins.manager import PluginManager
from seamkit.plugins.order import sort_plugins
from seamkit.policies.audit.writer import AuditLog
from seamkit.policies.enforcer import Observer, PolicyEnforcer, SandboxEnforcement
from seamkit.policies.policy import Policy
from seamkit.providers.client.tasks import run_shielded
from seamkit.providers.llm.routes import Routes
from seamkit.providers.network.ports import Ports
from seamkit.state.detached import Ref, destroy, parse_ref
from seamkit.state.paths import get_state_directory
lazy from seamkit.core.migration import Migration, create_destination, discard_deployment
lazy from seamkit.core.narrowed import Narrowed, open_narrowed_view
lazy from seamkit.core.undo import undo_deployment
lazy from seamkit.policies.rules import lint
lazy from seamkit.providers.workspace.report import SyncReport
lazy from seamkit.providers.workspace.undo.catalog import (
    record_in_place_sandbox,
    remove_expired_logs_if_due,
)
lazy from seamkit.providers.workspace.undo.recovery import remove_leftovers
lazy from seamkit.providers.workspace.undo.report import UndoReport

logger = logging.getLogger("seamkit")


class Options(TypedDict, total=False):
    guards: Iterable[Guard]
    approver: Approver | None
    observers: Iterable[Observer]
    plugins: Iterable[object]
    """Added to the config's plugins: tools, objects with a MANIFEST, or config entries."""
    profile: str | None
    overrides: Sequence[str]
    attach: Ref | str | None
    """The result of `detach`, or its JSON."""


class Sandbox:
    """Created by `seamkit.open` or `seamkit.start`. Any task may use it and close it."""

    _direct_context: PluginContext
    """For calls made on the sandbox itself rather than by a plugin."""

    def __init__(self, config: Config, options: Options) -> None:
        workspace, attach = resolve_host_workspace(config), options.get("attach")
        self._ref = None if attach is None else parse_ref(attach, config.provider, workspace)
        self.id = self._ref["id"] if self._ref else os.urandom(8).hex()
        plugins = _find_plugins(config, options, workspace)
        self._initial_plugins = sort_plugins(plugins, config.llm)
        protected_paths = [path for plugin in plugins for path in plugin.protected_paths]
        hidden_paths = [get_state_directory(), *([config.audit] if config.audit else [])]
        self.policy = Policy(
            config.policy, workspace, [*config.files, *protected_paths], hidden_paths
        )
        self._lifecycle_lock, self._closed = anyio.Lock(), False
        self._routes = Routes(config.llm)
        self._deployment = Deployment(config, self.policy, self.id, workspace, self._ref)

        audit_log = AuditLog(config.audit) if config.audit else None
        guards, approver = options.get("guards", ()), options.get("approver")
        self._enforcement = SandboxEnforcement(self.policy, guards, approver, audit_log, self.id)
        self._enforcement.observers += options.get("observers", ())
        self._enforcement.redactor.add_secrets(self._routes.api_keys)
        self._context_factory = ContextFactory(self._deployment, self._enforcement, self._routes)
        self._user_contexts = UserContexts()

        # A swap replaces the deployment and its contexts, so these look them up on every call.
        barrier = self._barrier = SwapBarrier()
        self.fs: FileSystem = ForwardingFileSystem(barrier, lambda: self._direct_context.context.fs)
        self.subprocess: Subprocess = ForwardingSubprocess(
            barrier, lambda: self._direct_context.context.subprocess
        )
        self.shell: Shell = ForwardingShell(barrier, lambda: self._direct_context.context.shell)
        self.llm: LLM = ForwardingLLM(barrier, lambda: self._direct_context.context.llm)
        self.ports = Ports(lambda: self._deployment.main_compartment)
        self.tools = ToolRegistry(
            self.redact,
            lambda: self._context_factory.take_notices(),
            self._bind_direct_tool,
            barrier.track_call,
        )
        self._plugin_manager = PluginManager(self._context_factory, self.tools)

    @property
    def config(self) -> Config:
        return self._deployment.config

    @property
    def plugins(self) -> Mapping[str, Plugin]:
        """The loaded plugins by name, in start order."""
        return self._plugin_manager.plugins

    @property
    def services(self) -> Mapping[str, Any]:
        """The services that trusted plugins provide, by name."""
        return self._plugin_manager.services

    @property
    def enforcers(self) -> Mapping[str, PolicyEnforcer]:
        """The policy enforcers by plugin name. The key of direct calls is the empty string."""
        return self._plugin_manager.enforcers

    @property
    def layout(self) -> Layout:
        """The sandbox's paths in the target, and the rules that the target's kernel enforces."""
        return self._deployment.worker_client.layout

    @property
    def tmp(self) -> str:
        """The temporary directory of commands, in the target."""
        return self._direct_context.context.tmp

    @property
    def closed(self) -> bool:
        return self._closed

    async def as_user(self, user: str) -> Context:
        """Return seams that run as `user`, a name or a uid, under the same policy.

        Raises:
            CannotEnforce: the target is not a disposable container.
            NotFound: the target has no such user.
        """
        async with self._barrier.track_call():
            self._require_open()
            return await self._user_contexts.get_context(self._direct_context, user)

    async def locate(self, path: str) -> tuple[str, str]:
        """Return the absolute path in the target, and the same with symlinks resolved."""
        absolute_path = self._deployment.main_compartment.get_absolute_path(path)
        layout = await self._deployment.worker_client.resolve_paths([absolute_path])
        return absolute_path, layout.real_paths[absolute_path]

    async def sync(self) -> SyncReport:
        """Merge the host's workspace and its copy in both directions. A mount needs no sync."""
        async with self._barrier.track_call():
            self._require_open()
            workspace_sync = self._deployment.workspace_sync
            return await workspace_sync.sync() if workspace_sync else SyncReport()

    async def undo(self) -> UndoReport:
        """Revert this sandbox's changes to the host's files and git state, there and in the copy.

        What the undo displaces is saved: `seamkit undo` with the report's `undo_id` restores it.

        Raises:
            InvalidArgument: the sandbox works in place, or has no workspace on the host.
        """
        async with self._barrier.track_call():
            self._require_open()
            return await undo_deployment(self._deployment, self.id, self.redact)

    async def checkpoint(self) -> str:
        """Save the workspace, except hidden and git-ignored files. Return the checkpoint's id."""
        async with self._barrier.track_call():
            self._require_open()
            return await self._deployment.checkpoints.create_checkpoint()

    async def diff(self, since: str | None = None) -> str:
        """Return a `git apply` patch from the checkpoint `since`, by default the latest."""
        async with self._barrier.track_call():
            self._require_open()
            return await self._deployment.checkpoints.create_diff(
                self._direct_context.enforcer, since
            )

    async def restore(self, checkpoint: str) -> None:
        """Revert the workspace to `checkpoint`, except protected and git-ignored files."""
        async with self._barrier.track_call():
            self._require_open()
            await self._deployment.checkpoints.restore_checkpoint(
                self._direct_context.enforcer, checkpoint
            )

    async def load(self, plugin: object) -> str:
        """Start `plugin`, which is any item that `plugins` accepts, and return its name."""
        async with self._lifecycle_lock:
            self._require_open()
            resolved_plugin = find_plugin(plugin, self._deployment.host_workspace)
            await self._plugin_manager.load_plugin(resolved_plugin)
        return resolved_plugin.name

    async def unload(self, name: str) -> None:
        """Remove what the plugin added and terminate its processes. Its active calls fail."""
        async with self._lifecycle_lock:
            self._require_open()
            await self._plugin_manager.unload_plugin(name)

    def narrowed(self, manifest: Manifest) -> AbstractAsyncContextManager[Narrowed]:
        """Open the seams and the built-in tools in a compartment limited to `manifest`."""
        return open_narrowed_view(
            manifest, lambda: self._context_factory, self._plugin_manager, self._barrier
        )

    async def swap(self, provider: Provider | Mapping[str, Any] | str) -> None:
        """Migrate the workspace and the checkpoints to `provider`. Processes are terminated.

        New calls wait until the swap ends. If it fails, the sandbox keeps its current provider.
        """
        self._barrier.require_outside_call()
        async with self._lifecycle_lock:
            self._require_open()
            source = self._deployment
            destination = create_destination(source, provider, self.services)
            for plugin in self.plugins.values():
                plugin.fingerprint.require_unchanged()
            migration = Migration(
                source,
                destination,
                self._plugin_manager,
                self._enforcement,
                self._barrier,
                self._activate_deployment,
            )
            try:
                await migration.run()
            finally:
                await discard_deployment(source if self._deployment is destination else destination)
            if self._ref:
                self._ref = destination.create_ref()

    async def detach(self) -> Ref:
        """Close the sandbox, but keep its files until `destroy` is called or the ttl expires.

        The result is JSON-serializable and contains no secret. `start(config, attach=ref)`
        reopens the files. Processes are terminated.
        """
        if self._closed and not self._ref:
            raise SandboxLost("the sandbox was closed, so there is nothing to detach")
        self._ref = self._deployment.create_ref()
        await self.aclose()
        return self._deployment.create_ref()

    async def destroy(self) -> None:
        """Close the sandbox, and remove its files from the target even if it was detached."""
        ref, self._ref = self._ref, None
        was_closed = self._closed
        await self.aclose()
        if ref and was_closed:
            await destroy(self.config, ref)

    def redact(self, text: str) -> str:
        """Redact the secrets in `text`, as is done for every tool result."""
        return self._enforcement.redactor.redact_text(text)

    def redact_stream(self) -> StreamRedaction:
        """Return a redactor for chunked bytes. Call `feed` with each chunk, then `flush`."""
        return self._enforcement.redactor.create_stream()

    async def aclose(self) -> None:
        """Terminate every process, copy changes back, and delete the files unless detached.

        Cancellation is deferred until that is done.
        """
        await run_shielded(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _open(self) -> None:
        workspace = self._deployment.host_workspace
        if workspace:
            await anyio.to_thread.run_sync(remove_leftovers, get_state_directory(), str(workspace))
        await self._deployment.open()
        if workspace and not self._deployment.workspace_sync:
            record_in_place_sandbox(get_state_directory(), self.id, str(workspace))
        for port in self.config.ports:
            await self.ports.forward(port)
        await self._activate_deployment(self._deployment, self._initial_plugins)
        if self.config.policy.rules:
            for warning in lint.find_warnings(
                self.policy, workspace, self.tools.registered_tools, self.plugins
            ):
                logger.warning("%s", warning)

    async def _activate_deployment(self, deployment: Deployment, plugins: Sequence[Plugin]) -> None:
        """Route all calls to `deployment`, which is open, and start `plugins` on it."""
        context_factory = ContextFactory(deployment, self._enforcement, self._routes)
        self._direct_context = context_factory.create_in_main_compartment(None, {})
        self._deployment, self._context_factory = deployment, context_factory
        await self._plugin_manager.start_plugins(plugins, context_factory, self._direct_context)

    async def _close(self) -> None:
        async with self._lifecycle_lock, AsyncExitStack() as exit_stack:
            if self._closed:
                return
            self._closed = True
            exit_stack.callback(self._enforcement.close)
            exit_stack.push_async_callback(
                anyio.to_thread.run_sync, remove_expired_logs_if_due, get_state_directory()
            )
            exit_stack.push_async_callback(self._routes.aclose)
            exit_stack.enter_context(self._plugin_manager.deny_unguarded_calls())
            retention_seconds = self._deployment.ttl if self._ref else None
            exit_stack.push_async_callback(self._deployment.aclose, retention_seconds)
            exit_stack.push_async_callback(self.ports.aclose)
            await self._plugin_manager.stop_plugins()

    def _bind_direct_tool(self, tool: Tool) -> RegisteredTool:
        return RegisteredTool(tool, self._direct_context.enforcer, self._direct_context.context)

    def _require_open(self) -> None:
        if self._closed:
            raise ProviderError("the sandbox is closed")


def _find_plugins(config: Config, options: Options, workspace: Path | None) -> list[Plugin]:
    extra_plugins = options.get("plugins", ())
    if isinstance(extra_plugins, str | Mapping) or not isinstance(extra_plugins, Iterable):
        raise ConfigError("expected a list. Wrap a single plugin in a list.", key="plugins")
    return [find_plugin(specifier, workspace) for specifier in (*config.plugins, *extra_plugins)]


async def start(config: ConfigSource = None, **options: Unpack[Options]) -> Sandbox:
    """Open a sandbox that the caller closes with `aclose`.

    Raises:
        ConfigError: the config is invalid.
        ProviderError: the target is unreachable.
        CannotEnforce: the target cannot enforce a rule.
        SandboxLost: the files that `attach` refers to have expired or were destroyed.
    """
    profile, overrides = options.get("profile"), options.get("overrides", ())
    sandbox = Sandbox(load_config(config, profile=profile, overrides=overrides), options)
    try:
        await sandbox._open()
    except BaseException:
        await sandbox.aclose()
        raise
    return sandbox


@asynccontextmanager
async def open(config: ConfigSource = None, **options: Unpack[Options]) -> AsyncIterator[Sandbox]:
    """Open a sandbox as `start` does, and close it when the `async with` block ends."""
    async with await start(config, **options) as sandbox:
        yield sandbox

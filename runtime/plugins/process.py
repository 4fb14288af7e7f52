"""A plugin's untrusted process, and the supervisor that restarts it after a failure."""

import contextvars
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, Protocol

import anyio
from anyio.abc import TaskGroup

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import ConfigError, ProviderError, SeamkitError, TimedOut
from seamkit.capabilities.subprocess import Process
from seamkit.capabilities.tools import Tool, ToolResult
from seamkit.core.plugin_context import PluginContext
from seamkit.plugins.declarations import ToolDeclaration, create_remote_tool
from seamkit.plugins.tasks import PluginTask
from seamkit.plugins.transport import TaskFunction, Transport

logger = logging.getLogger("seamkit.plugins")

START_TIMEOUT = 60
EXIT_GRACE_PERIOD = 1
"""Seconds that a process has to exit after its stdin is closed, before it is killed."""
MAX_STDERR_BUFFER_SIZE = 16_000
MAX_REPORTED_STDERR_LENGTH = 2000


class StartedPlugin(NamedTuple):
    plugin_context: PluginContext
    tools: list[Tool]


class PluginClient(Protocol):
    """The host's end of the protocol on the process's stdin and stdout."""

    def feed(self, data: bytes) -> None:
        """Process bytes from stdout. Raise `ValueError` on a protocol violation."""

    async def initialize(self) -> list[ToolDeclaration]: ...

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> ToolResult: ...

    async def aclose(self) -> None:
        """Terminate whatever the process started through the host."""


class PluginProcess:
    _task_group: TaskGroup

    def __init__(
        self,
        plugin_context: PluginContext,
        process: Process,
        create_client: Callable[[Transport], PluginClient],
    ) -> None:
        self._enforcer, self._process = plugin_context.enforcer, process
        self._caller_context = contextvars.Context()
        """The active tool call's context variables, so that its approver applies to `ctx` calls."""
        self._transport = Transport(process.write, self._start_task)
        self._client = create_client(self._transport)
        self._exited = anyio.Event()
        self._stderr_tail = b""
        self._monitor = PluginTask(plugin_context.deployment.worker_client, self._monitor_process)

    @property
    def has_exited(self) -> bool:
        return self._exited.is_set()

    async def initialize(self) -> list[ToolDeclaration]:
        try:
            with anyio.move_on_after(START_TIMEOUT):
                return await self._client.initialize()
            raise TimedOut(self._describe_failure(f"did not respond within {START_TIMEOUT} s"))
        except BaseException:
            await self.aclose()
            raise

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any], timeout: float
    ) -> ToolResult:
        """Cancellation and timeout kill the process, because untrusted code may ignore them."""
        self._caller_context = contextvars.copy_context()
        with anyio.move_on_after(timeout):
            try:
                return await self._client.call_tool(name, arguments)
            except anyio.get_cancelled_exc_class():
                await self.aclose()
                raise
            finally:
                self._caller_context = contextvars.Context()
        reason = f"was killed, because {name} did not finish within {timeout:g} s"
        raise TimedOut(self._describe_failure(reason))

    async def aclose(self, grace_period: float = 0) -> None:
        with anyio.CancelScope(shield=True):
            if grace_period:
                with anyio.move_on_after(grace_period):
                    await self._process.close_stdin()
                    await self._exited.wait()
            await self._monitor.stop()

    def _start_task(self, function: TaskFunction) -> None:
        if not self._exited.is_set():
            self._caller_context.copy().run(lambda: self._task_group.start_soon(function))

    async def _monitor_process(self) -> None:
        reason = "was stopped"
        try:
            async with anyio.create_task_group() as self._task_group:
                try:
                    reason = await self._read_output()
                finally:
                    self._exited.set()
                    self._task_group.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._process.aclose()
                await self._client.aclose()
                error = ProviderError(self._describe_failure(reason))
                self._transport.pending_requests.close(error)

    async def _read_output(self) -> str:
        """Read until the process exits or violates the protocol, and return the reason."""
        redactor = self._enforcer.redactor.create_stream()
        try:
            async for output in self._process.output():
                if output.stream == "stdout":
                    self._client.feed(output.data)
                    continue
                self._stderr_tail = (self._stderr_tail + output.data)[-MAX_STDERR_BUFFER_SIZE:]
                if logger.isEnabledFor(logging.INFO) and (stderr := redactor.feed(output.data)):
                    logger.info("%s: %r", self._enforcer.plugin, stderr.decode(errors="replace"))
            result = await self._process.wait()
        except SeamkitError as error:
            return f"was lost: {error}".rstrip(".")
        except ValueError as error:
            return self._enforcer.redact(f"violated the protocol: {str(error)[:300]}")
        if result.signal:
            return f"was terminated by signal {result.signal}"
        return f"exited with {result.exit_code}"

    def _describe_failure(self, reason: str) -> str:
        message = f"the process of {self._enforcer.plugin} {reason}."
        if stderr := self._enforcer.redact(self._stderr_tail.decode(errors="replace")).strip():
            message += f" Its last output:\n{stderr[-MAX_REPORTED_STDERR_LENGTH:]}"
        return message


class PluginSupervisor:
    """Runs one tool call at a time, so that a crash or a hang fails only that call."""

    def __init__(
        self,
        plugin_context: PluginContext,
        spawn_process: Callable[[], Awaitable[PluginProcess]],
        process_context: PluginContext | None = None,
    ) -> None:
        """`process_context` is where the process runs, if that is not in `plugin_context`."""
        self._plugin_context, self._spawn_process = plugin_context, spawn_process
        self._plugin_name = plugin_context.enforcer.plugin
        self._worker_client = plugin_context.deployment.worker_client
        self._process_client = (process_context or plugin_context).deployment.worker_client
        self._process: PluginProcess | None = None
        self._call_lock = anyio.Lock(fast_acquire=True)
        self._is_closed = False

    async def start(self, exit_stack: AsyncExitStack) -> StartedPlugin:
        exit_stack.push_async_callback(self._close)
        try:
            process = await self._replace_process()
            tools = [
                create_remote_tool(declaration, self._create_tool_function(declaration))
                for declaration in await process.initialize()
            ]
        except (ProviderError, TimedOut, OSError) as error:
            reason = self._plugin_context.enforcer.redact(str(error))
            raise ConfigError(f"the plugin {self._plugin_name} did not start: {reason}") from None
        return StartedPlugin(self._plugin_context, tools)

    def _create_tool_function(
        self, declaration: ToolDeclaration
    ) -> Callable[..., Awaitable[ToolResult]]:
        limits = self._plugin_context.deployment.config.policy.limits
        timeout = min(declaration.timeout or limits.timeout, limits.max_timeout or math.inf)

        async def call_tool(_: Context, /, **arguments: Any) -> ToolResult:
            async with self._call_lock:
                process = await self._ensure_process()
                await self._process_client.push_changes()
                try:
                    return await process.call_tool(declaration.name, arguments, timeout)
                except ProviderError, TimedOut:
                    if process.has_exited:  # The error reports it, so a restart needs no notice.
                        self._process = None
                    raise
                finally:
                    with anyio.CancelScope(shield=True):
                        await self._process_client.pull_changes()

        return call_tool

    async def _ensure_process(self) -> PluginProcess:
        self._require_loaded()
        if self._process:
            if not self._process.has_exited:
                return self._process
            self._worker_client.notify(
                f"the plugin {self._plugin_name} was restarted, and lost its state"
            )
        process = await self._replace_process()
        await process.initialize()
        return process

    async def _replace_process(self) -> PluginProcess:
        if self._process:
            await self._process.aclose()
        self._require_loaded()
        self._process = await self._spawn_process()
        return self._process

    def _require_loaded(self) -> None:
        if self._is_closed:
            raise ProviderError(f"the plugin {self._plugin_name} was unloaded")

    async def _close(self) -> None:
        self._is_closed = True
        if self._process:
            # An active call must fail as "stopped", not with the plugin's reaction to EOF.
            await self._process.aclose(0 if self._call_lock.locked() else EXIT_GRACE_PERIOD)

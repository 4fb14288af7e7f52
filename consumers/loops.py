"""Calls into a sandbox from a framework that has its own threads or event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Protocol

from seamkit.capabilities.errors import ConfigError, InvalidArgument, ProviderError


class AnySandbox(Protocol):
    """A sandbox from `seamkit.open`, `seamkit.start` or `seamkit.open_sync`."""

    @property
    def tools(self) -> object: ...


class SandboxLoop:
    """An async sandbox and its event loop. Any thread may create or use an instance."""

    def __init__(self, box: AnySandbox) -> None:
        self.box: Any = getattr(box, "inner", box)
        if not hasattr(self.box, "tools"):
            raise InvalidArgument(
                f"expected an open sandbox, not {type(box).__name__}. "
                "Pass the `box` of `with seamkit.open_sync() as box`, or of `async with`."
            )
        loop = self.box.tools.event_loop
        self._loop = loop if isinstance(loop, asyncio.AbstractEventLoop) else None
        """None if the sandbox runs on trio."""

    async def run_async[R](self, function: Callable[[], Awaitable[R]]) -> R:
        """Await `function()` on the sandbox's loop. Cancelling the caller cancels it."""
        if _get_running_loop() is self._loop:
            return await function()
        return await asyncio.wrap_future(self._submit_call(function))

    def run_sync[R](self, function: Callable[[], Awaitable[R]]) -> R:
        """Run `function()` on the sandbox's loop, and block this thread until it returns."""
        if self._loop and _get_running_loop() is self._loop:
            raise InvalidArgument(
                "a blocking call on the sandbox's event loop would deadlock. "
                "Use the framework's async API, or open the sandbox with seamkit.open_sync."
            )
        future = self._submit_call(function)
        try:
            return future.result()
        finally:
            future.cancel()  # KeyboardInterrupt must stop the command too.

    def require_current_loop(self) -> None:
        """Raise `ConfigError` unless the caller runs on the sandbox's loop.

        A backend that awaits the sandbox directly would hang on any other loop.
        """
        if _get_running_loop() is not self._loop:
            raise ConfigError(  # An InvalidArgument would be reported to the model.
                "this backend works only on the event loop that opened the sandbox. "
                "Await the agent's run inside `async with seamkit.open() as box`."
            )

    def _submit_call[R](self, function: Callable[[], Awaitable[R]]) -> Future[R]:
        async def await_result() -> R:
            return await function()

        if self._loop and self._loop.is_running():
            return asyncio.run_coroutine_threadsafe(await_result(), self._loop)
        if getattr(self.box, "closed", False):
            raise ProviderError("the sandbox is closed. Run the agent inside its `with` block.")
        raise InvalidArgument(
            "the event loop that opened the sandbox has stopped, or is not an asyncio loop. "
            "Open the sandbox with seamkit.open_sync, which runs its own loop."
        )


def _get_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None

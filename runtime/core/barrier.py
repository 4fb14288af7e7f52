"""The barrier that blocks new calls while a sandbox migrates to another provider."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio

from seamkit.capabilities.errors import InvalidArgument, TimedOut

_current_call: ContextVar[ActiveCall | None] = ContextVar("current_call", default=None)


class SwapBarrier:
    def __init__(self) -> None:
        self.active_calls: set[ActiveCall] = set()
        self.unblocked: anyio.Event | None = None
        """None unless new calls are blocked."""
        self.drained: anyio.Event | None = None
        """Set when the last active call ends."""

    def track_call(self) -> ActiveCall:
        return ActiveCall(self)

    def is_in_call(self) -> bool:
        """Return whether the current task runs inside an active call."""
        return _current_call.get() in self.active_calls

    def require_outside_call(self) -> None:
        if self.is_in_call():
            raise InvalidArgument(
                "a swap waits for the active calls to end, so it cannot start inside a call "
                "or inside a narrowed view"
            )

    @asynccontextmanager
    async def block_calls(self, timeout: float) -> AsyncIterator[None]:
        """Block new calls and wait for the active ones. Calls made inside the block proceed."""
        unblocked = self.unblocked = anyio.Event()
        try:
            with anyio.move_on_after(timeout):
                while self.active_calls:
                    self.drained = anyio.Event()
                    await self.drained.wait()
            if self.active_calls:
                raise TimedOut(
                    f"calls were still active after {timeout:g} s (policy.limits.timeout), "
                    "so the sandbox did not move"
                )
            async with ActiveCall(self, is_blockable=False):
                yield
        finally:
            self.unblocked = self.drained = None
            unblocked.set()


class ActiveCall:
    """Tracks one call. A nested call is never blocked: it would deadlock with the swap."""

    __slots__ = ("_barrier", "_is_blockable", "_parent")

    def __init__(self, barrier: SwapBarrier, *, is_blockable: bool = True) -> None:
        self._barrier, self._is_blockable = barrier, is_blockable

    async def __aenter__(self) -> None:
        barrier, self._parent = self._barrier, _current_call.get()
        while self._is_blockable and barrier.unblocked and self._parent not in barrier.active_calls:
            await barrier.unblocked.wait()
        barrier.active_calls.add(self)
        _current_call.set(self)

    async def __aexit__(self, *exc_info: object) -> None:
        barrier = self._barrier
        _current_call.set(self._parent)
        barrier.active_calls.remove(self)
        if barrier.drained and not barrier.active_calls:
            barrier.drained.set()

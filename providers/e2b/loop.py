"""The SDK needs asyncio, and the caller may use trio. So it runs on a dedicated event loop."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from contextvars import Context
from functools import cache
from typing import Any

import anyio

CLEANUP_TIMEOUT = 5


class SdkTask[T]:
    """A coroutine that runs on the SDK's loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._done_event = threading.Event()
        self._loop = _get_sdk_loop(os.getpid())
        # In the caller's context, the SDK would detect trio as the running library.
        self._loop.call_soon_threadsafe(self._create_task, coroutine, context=Context())

    async def wait(self, timeout: float | None = None) -> None:
        await anyio.to_thread.run_sync(
            self._done_event.wait, timeout, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )

    async def wait_for_result(self) -> T:
        """On cancellation, cancel the task and wait `CLEANUP_TIMEOUT` seconds for its cleanup."""
        try:
            await self.wait()
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            with anyio.CancelScope(shield=True):
                await self.wait(CLEANUP_TIMEOUT)
            raise
        return self._task.result()

    def _create_task(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(lambda _: self._done_event.set())


@cache
def _get_sdk_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return the loop of process `pid`. A forked child does not inherit the loop's thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="seamkit-e2b", daemon=True).start()
    return loop

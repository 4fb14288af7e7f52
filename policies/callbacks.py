"""Running user callbacks, which may be sync or async and may never return."""

import inspect
from collections.abc import Callable
from typing import Any

import anyio


async def run_callback(callback: Callable[[Any], Any], argument: object, timeout: float) -> object:
    """Return `callback(argument)`. Raise `TimeoutError` after `timeout` seconds."""
    with anyio.move_on_after(timeout) as scope:
        if inspect.iscoroutinefunction(callback):
            result = callback(argument)
        else:
            # A private limiter, since the shared one may be full of threads that await this call.
            # The list is needed because trio rejects a coroutine as a thread's result.
            [result] = await anyio.to_thread.run_sync(
                lambda: [callback(argument)],
                abandon_on_cancel=True,
                limiter=anyio.CapacityLimiter(1),
            )
        if inspect.isawaitable(result):
            result = await result
    if scope.cancel_called:
        raise TimeoutError(f"timed out after {timeout:g} s")
    return result


def get_callback_name(callback: object) -> str:
    return str(getattr(callback, "__name__", type(callback).__name__))

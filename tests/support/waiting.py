"""Waiting for a condition, so that no test depends on a fixed sleep."""

import inspect
import time

import anyio

POLL_INTERVAL = 0.01


async def wait_until(condition, timeout=20):
    """Return the first true result of `condition`, which may be sync or async."""
    with anyio.fail_after(timeout):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await anyio.sleep(POLL_INTERVAL)


def wait_until_sync(condition, timeout=20):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(POLL_INTERVAL)
    return result

"""Runs a non-async tool in a worker thread, with a blocking context."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, cast

import anyio.to_thread
from anyio.from_thread import BlockingPortal

from seamkit.blocking.context import SyncContext
from seamkit.capabilities.context import Context
from seamkit.capabilities.tools import ToolResult

_current_portal: ContextVar[BlockingPortal] = ContextVar("current_portal")


class _CurrentPortal:
    """Delegates to the active call's portal, because a job in `ctx.state` outlives its call."""

    def __init__(self, default_portal: BlockingPortal) -> None:
        self._default_portal = default_portal

    def __getattr__(self, name: str) -> Any:
        return getattr(_current_portal.get(self._default_portal), name)


async def run_tool_in_thread(
    function: Callable[..., Any], context: Context, arguments: Mapping[str, Any]
) -> object:
    """Call `function`. Cancellation abandons the thread, and cancels and disables its `ctx`."""
    portal = BlockingPortal()
    ctx: Context | SyncContext = context
    # An async function behind a non-async decorator still needs the async context.
    if not inspect.iscoroutinefunction(inspect.unwrap(function)):
        ctx = SyncContext(cast(BlockingPortal, _CurrentPortal(portal)), context)

    def call_function() -> object:
        _current_portal.set(portal)
        try:
            return function(ctx, **arguments)
        except SystemExit as error:  # It must end only this thread, not the event loop.
            return ToolResult(f"SystemExit: {error}", is_error=True)

    await portal.__aenter__()
    try:
        value = await anyio.to_thread.run_sync(call_function, abandon_on_cancel=True)
    finally:  # `async with` would wrap the tool's exception in an ExceptionGroup.
        await portal.stop(cancel_remaining=True)
        await portal.__aexit__(None, None, None)
    return await value if inspect.isawaitable(value) else value

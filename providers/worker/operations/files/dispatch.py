"""Choosing the process for a file operation.

The compartment's own process serves one call at a time, so it takes only small operations that
cannot block. The host repeats any other in an executor, which is a process of its own.
"""

from __future__ import annotations

from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.worker.calls import CallContext, handles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from seamkit.providers.portable.protocol.base import Operation, ReplyT, RequestT

    Handler = Callable[[CallContext, RequestT, bool], ReplyT]

MAX_INLINE_SIZE = 1 << 20
"""The size of the largest file that the compartment's own process reads or replaces."""


def require_executor(in_executor: bool) -> None:
    """Unless `in_executor`, make the host retry in an executor. Call it before any side effect."""
    if not in_executor:
        raise WorkerError(ErrorCode.NEEDS_EXECUTOR, "the operation must run in an executor")


def handles_both(
    inline_operation: Operation[RequestT, ReplyT], executor_operation: Operation[RequestT, ReplyT]
) -> Callable[[Handler[RequestT, ReplyT]], Handler[RequestT, ReplyT]]:
    """Register `handler(call, request, in_executor)` for an operation and its executor twin."""

    def register_handler(handler: Handler[RequestT, ReplyT]) -> Handler[RequestT, ReplyT]:
        handles(inline_operation)(lambda call, request: handler(call, request, False))
        handles(executor_operation)(lambda call, request: handler(call, request, True))
        return handler

    return register_handler

"""What both plugin protocols, RPC and MCP, need in order to exchange requests with a process."""

import itertools
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import anyio

type TaskFunction = Callable[[], Coroutine[Any, Any, object]]


class _PendingRequest:
    def __init__(self) -> None:
        self.completed = anyio.Event()
        self.result: Any = None
        self.error: Exception | None = None


class PendingRequests:
    """The requests that await a response, by request id. Any other response is ignored."""

    def __init__(self) -> None:
        self._request_ids = itertools.count(1)
        self._requests: dict[int, _PendingRequest] = {}
        self._close_error: Exception | None = None

    async def send_request(
        self,
        send: Callable[[int], Awaitable[object]],
        on_cancel: Callable[[int], object] | None = None,
    ) -> Any:
        """Call `send` with a new request id, and return the result or raise the error."""
        if self._close_error:
            raise self._close_error
        request_id = next(self._request_ids)
        request = self._requests[request_id] = _PendingRequest()
        try:
            await send(request_id)
            await request.completed.wait()
        except anyio.get_cancelled_exc_class():
            if on_cancel:
                on_cancel(request_id)
            raise
        finally:
            del self._requests[request_id]
        if request.error:
            raise request.error
        return request.result

    def set_result(self, request_id: int, result: object) -> None:
        self._complete_request(request_id, result, None)

    def set_error(self, request_id: int, error: Exception) -> None:
        self._complete_request(request_id, None, error)

    def close(self, error: Exception) -> None:
        """Fail every pending and future request with `error`."""
        self._close_error = error
        for request_id in self._requests:
            self.set_error(request_id, error)

    def _complete_request(self, request_id: int, result: object, error: Exception | None) -> None:
        request = self._requests.get(request_id)
        if request and not request.completed.is_set():
            request.result, request.error = result, error
            request.completed.set()


@dataclass(eq=False, repr=False)
class Transport:
    write: Callable[[bytes], Awaitable[None]]
    """Sends bytes to the other process."""
    start_task: Callable[[TaskFunction], object]
    """Starts a task that is cancelled when the connection ends."""
    pending_requests: PendingRequests = field(default_factory=PendingRequests)

"""One end of a connection on which both ends send requests."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from seamkit.capabilities.errors import SeamkitError
from seamkit.plugins.rpc.framing import MessageDecoder, encode_message
from seamkit.plugins.transport import Transport
from seamkit.providers.portable.protocol.frames import CALL, CANCEL, CHUNK_SIZE, ERROR, RESULT

MAX_CONCURRENT_REQUESTS = 256


class Peer:
    def __init__(
        self, transport: Transport, handle_request: Callable[[object], Awaitable[object]]
    ) -> None:
        self._transport, self._handle_request = transport, handle_request
        self._decoder = MessageDecoder()
        self._handler_scopes: dict[int, anyio.CancelScope] = {}
        self._send_buffer, self._send_lock = bytearray(), anyio.Lock(fast_acquire=True)

    async def send_request(self, request: object) -> Any:
        """Return the result of the other end's `handle_request`. Cancellation propagates to it."""
        return await self._transport.pending_requests.send_request(
            lambda request_id: self._send_message(CALL, request_id, request), self._cancel_request
        )

    def feed(self, data: bytes) -> None:
        """Process bytes from the other end. Raise `ValueError` on a protocol violation."""
        for kind, request_id, value in self._decoder.feed(data):
            if kind == RESULT:
                self._transport.pending_requests.set_result(request_id, value)
            elif kind == CALL and request_id not in self._handler_scopes:
                if len(self._handler_scopes) >= MAX_CONCURRENT_REQUESTS:
                    raise ValueError(f"over {MAX_CONCURRENT_REQUESTS} concurrent requests")
                self._handler_scopes[request_id] = anyio.CancelScope()
                self._transport.start_task(partial(self._serve_request, request_id, value))
            elif kind == ERROR and isinstance(value, SeamkitError):
                self._transport.pending_requests.set_error(request_id, value)
            elif kind == CANCEL:
                if scope := self._handler_scopes.get(request_id):
                    scope.cancel()
            else:
                raise ValueError(f"unexpected message of kind {kind} for request {request_id}")

    def _cancel_request(self, request_id: int) -> None:
        self._transport.start_task(partial(self._try_send_message, CANCEL, request_id, None))

    async def _serve_request(self, request_id: int, request: object) -> None:
        try:
            with self._handler_scopes[request_id] as scope:
                result = await self._handle_request(request)
            if not scope.cancelled_caught:
                await self._send_message(RESULT, request_id, result)
        except Exception as error:
            if not isinstance(error, SeamkitError):
                error = SeamkitError(f"{type(error).__name__}: {error}")
            await self._try_send_message(ERROR, request_id, error)
        finally:
            del self._handler_scopes[request_id]

    async def _try_send_message(self, kind: int, request_id: int, value: object) -> None:
        with suppress(SeamkitError):  # The other end has exited, which the read loop reports.
            await self._send_message(kind, request_id, value)

    async def _send_message(self, kind: int, request_id: int, value: object) -> None:
        """If this is cancelled, the next sender first writes the rest of the message.

        `write` is atomic under cancellation for up to CHUNK_SIZE bytes.
        """
        async with self._send_lock:
            self._send_buffer += encode_message(kind, request_id, value)
            while self._send_buffer:
                chunk = bytes(self._send_buffer[:CHUNK_SIZE])
                await self._transport.write(chunk)
                del self._send_buffer[: len(chunk)]

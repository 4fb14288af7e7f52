"""One call to the worker: its two flow-controlled streams, and its reply."""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Self

import anyio
import anyio.lowlevel

from seamkit.capabilities.errors import InvalidArgument, SeamkitError
from seamkit.providers.client.decoding import decode
from seamkit.providers.client.errors import NotStarted, decode_error
from seamkit.providers.client.multiplexer import Multiplexer
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.base import Operation
from seamkit.providers.portable.protocol.frames import CHUNK_COST, CHUNK_SIZE, Frame

MAX_ATTEMPTS = 5
CANCEL_TIMEOUT = 2.0


class Route(NamedTuple):
    """The address of a compartment."""

    multiplexer: Multiplexer
    compartment_id: int


class Reply[ReplyT = Any](NamedTuple):
    value: ReplyT
    data: bytes


type Reroute = Callable[[Route, NotStarted], Awaitable[Route]]


class Call[ReplyT = Any]:
    def __init__[RequestT](
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        data: bytes = b"",
        reroute: Reroute | None = None,
        pull_changes: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """After `NotStarted`, the call is retried on the route that `reroute` returns.

        `pull_changes` is awaited between the end of the operation and the delivery of its outcome.
        """
        self.is_done = False
        self.on_done: Callable[[], None] | None = None
        self._operation = operation
        self._reroute = reroute
        self._pull_changes = pull_changes
        """None once it has run."""
        self._route: Route | None = None
        self._id = self._attempt_count = self._unacknowledged_size = self._receive_credit = 0
        self._send_credit = self._window = frames.WINDOW
        self._replay_frames: list[tuple[int, object, bytes | memoryview]] | None = [
            (frames.CALL, [operation.name, request], data)
        ]
        """The kind, value and data of each frame sent, until the call is known to have started."""
        self._chunks: deque[tuple[int, bytes]] = deque()
        self._reply_value: Any = None
        self._reply_data = b""
        self._error: SeamkitError | None = None
        self._update_event: anyio.Event | None = None

    def start(self, route: Route) -> Self:
        multiplexer = route.multiplexer
        self._route = route
        if multiplexer.link_error:
            raise multiplexer.link_error
        self._attempt_count += 1
        self._id = multiplexer.register(self)
        self._send_credit += multiplexer.window - self._window
        self._window, self._receive_credit = multiplexer.window, frames.WINDOW
        try:
            for kind, value, data in self._replay_frames or ():
                self._transmit_frame(kind, value, data)
        except (TypeError, ValueError) as error:
            del multiplexer.receivers[self._id]
            raise InvalidArgument(str(error)) from None
        return self

    async def send(self, data: bytes | memoryview) -> None:
        """Stream `data` to the operation. If the operation has failed, raise its error."""
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_SIZE):
            while self._send_credit <= 0 and not self.is_done:
                await self._wait_for_update()
            if self._route:
                await self._route.multiplexer.wait_for_capacity()
            if self._error:
                raise self._error
            if self.is_done:
                await anyio.lowlevel.checkpoint()  # Or a loop of sends could not be cancelled.
                return
            chunk = view[start : start + CHUNK_SIZE]
            self._send_credit -= len(chunk) + CHUNK_COST
            is_started = self._replay_frames is None
            self._send_frame(frames.DATA, None, chunk if is_started else bytes(chunk))

    def end_input(self) -> None:
        """Signal the end of the input stream."""
        self._send_frame(frames.END)

    def send_control(self, message: Mapping[str, object]) -> None:
        self._send_frame(frames.CONTROL, message)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, bytes]:
        """Return the stream id and the bytes of the next chunk of output."""
        while not self._chunks:
            if self.is_done:
                await self._raise_if_failed()
                raise StopAsyncIteration
            await self._wait_for_update()
        stream_id, chunk = self._chunks.popleft()
        self._unacknowledged_size += len(chunk) + CHUNK_COST
        if self._unacknowledged_size >= CHUNK_SIZE:
            credit = self._window - self._receive_credit - self._get_buffered_size()
            self._receive_credit += credit
            self._unacknowledged_size = 0
            self._send_frame(frames.CREDIT, credit)
        return stream_id, chunk

    async def wait_for_result(self) -> Reply[ReplyT]:
        while not self.is_done:
            await self._wait_for_update()
        await self._raise_if_failed()
        return Reply(decode(self._operation.reply_type, self._reply_value), self._reply_data)

    async def aclose(self) -> None:
        """Cancel the operation unless it has ended, and wait `CANCEL_TIMEOUT` for its cleanup."""
        if not self.is_done:
            self._send_frame(frames.CANCEL)
            self._reroute = None
            with anyio.move_on_after(CANCEL_TIMEOUT, shield=True):
                while not self.is_done:
                    await self._wait_for_update()
        if self._pull_changes:
            # An error must not replace a cancellation. The next call reports it.
            with anyio.CancelScope(shield=True), contextlib.suppress(SeamkitError):
                await self._raise_if_failed()

    def deliver(self, frame: Frame) -> None:
        if frame.kind == frames.ERROR:
            self._retry_or_fail(decode_error(frame.value))
            return
        self._replay_frames = None
        if frame.kind == frames.RESULT:
            self._reply_value, self._reply_data = frame.value, frame.data
            self._mark_done()
            return
        if frame.kind == frames.DATA and self._receive_credit > 0:
            self._chunks.append((frame.stream_id, data := frame.data))
            self._receive_credit -= len(data) + CHUNK_COST
        elif frame.kind == frames.CREDIT:
            self._send_credit = min(self._send_credit + decode(int, frame.value), self._window)
        else:
            raise frames.InvalidFrame(f"an unexpected frame of kind {frame.kind}")
        self._notify_waiters()

    def fail(self, error: SeamkitError) -> None:
        self._error = error
        self._mark_done()

    async def _raise_if_failed(self) -> None:
        """Pull the ended operation's changes. Then raise its error, or else that of the pull."""
        if self._error and self._route and self._route.multiplexer.link_error:
            self._pull_changes = None  # The next call reconnects, and then pulls.
        if self._pull_changes:
            try:
                await self._pull_changes()
            except SeamkitError as error:
                if self._error:
                    self._error.add_note(str(error))
                self._error = self._error or error
            self._pull_changes = None
        if self._error:
            raise self._error

    def _retry_or_fail(self, error: SeamkitError) -> None:
        can_retry = self._reroute and self._replay_frames and self._attempt_count < MAX_ATTEMPTS
        if can_retry and isinstance(error, NotStarted) and self._route:
            route, self._route = self._route, None
            route.multiplexer.tasks.spawn(self._retry, route, error)
        else:
            self.fail(error)

    async def _retry(self, route: Route, error: NotStarted) -> None:
        failure: SeamkitError = error
        try:
            if self._reroute:
                route = await self._reroute(route, error)
            if self._reroute:  # `aclose` clears it, and may have been called during the wait.
                self.start(route)
        except SeamkitError as retry_error:
            self._route, failure = None, retry_error
        finally:
            if not self._route:
                self.fail(failure)

    def _get_buffered_size(self) -> int:
        return sum(len(chunk) + CHUNK_COST for _, chunk in self._chunks)

    def _send_frame(self, kind: int, value: object = None, data: bytes | memoryview = b"") -> None:
        if self.is_done:
            return
        if self._replay_frames is not None:
            self._replay_frames.append((kind, value, data))
        self._transmit_frame(kind, value, data)

    def _transmit_frame(self, kind: int, value: object, data: bytes | memoryview) -> None:
        if route := self._route:
            flags = frames.REPORTS_CHANGES if kind == frames.CALL and self._pull_changes else 0
            frame = frames.encode(kind, self._id, value, data, flags, route.compartment_id)
            route.multiplexer.send(frame)

    def _mark_done(self) -> None:
        self.is_done, self._replay_frames = True, None
        self._notify_waiters()
        if self.on_done:
            self.on_done()

    def _notify_waiters(self) -> None:
        if self._update_event:
            self._update_event.set()
            self._update_event = None

    async def _wait_for_update(self) -> None:
        event = self._update_event = self._update_event or anyio.Event()
        # On asyncio, a task that is woken in every iteration of the loop would never be cancelled.
        await anyio.lowlevel.checkpoint_if_cancelled()
        await event.wait()


async def wait_for_reply[ReplyT](call: Call[ReplyT]) -> Reply[ReplyT]:
    """Return the reply of `call`. If the wait is cancelled, cancel the call too."""
    try:
        return await call.wait_for_result()
    except BaseException:
        await call.aclose()
        raise


async def call_supervisor[RequestT, ReplyT](
    multiplexer: Multiplexer, operation: Operation[RequestT, ReplyT], request: RequestT
) -> ReplyT:
    call = Call(operation, request).start(Route(multiplexer, frames.SUPERVISOR_ID))
    return (await wait_for_reply(call)).value

"""Multiplexes calls over one link. Nothing that the worker sends is trusted."""

import itertools
import time
from collections.abc import Callable
from typing import Protocol

import anyio

from seamkit.capabilities.errors import ConnectionLost, SeamkitError
from seamkit.capabilities.provider import Link
from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.client.tasks import BackgroundTasks
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.frames import Frame

HEARTBEAT_INTERVAL = 2.0
MAX_MISSED_HEARTBEATS = 6
"""A count rather than a duration, so that a blocked event loop does not drop the link."""

LINK_CLOSE_TIMEOUT = 10
MAX_CALL_ID = 0xFFFFFFFF
MAX_WINDOW = 16 << 20
MAX_BACKLOG = 2 * MAX_WINDOW
_ASSUMED_BYTES_PER_SECOND = 200 << 20

FRAME_DECODE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
"""What parsing a malformed frame can raise."""


class Receiver(Protocol):
    def deliver(self, frame: Frame) -> None: ...

    def fail(self, error: SeamkitError) -> None: ...


class Multiplexer:
    def __init__(
        self, link: Link, tasks: BackgroundTasks, on_notice: Callable[[object], None]
    ) -> None:
        self.link = link
        self.tasks = tasks
        self.link_error: SeamkitError | None = None
        """Why the link was dropped, or None while it is usable."""
        self.max_missed_heartbeats = MAX_MISSED_HEARTBEATS
        self.window = frames.WINDOW
        """The bandwidth-delay product. A larger window would delay small calls."""
        self.receivers: dict[int, Receiver] = {}
        """By call id."""
        self._on_notice = on_notice
        self._call_counter = itertools.count()
        self._send_queue: list[bytes] = []
        self._backlog_size = self._missed_heartbeat_count = 0
        self._drained_event = anyio.Event()
        self._min_round_trip_time = float("inf")
        self._last_call_id, self._last_call_time = 0, 0.0
        self._cancel_scope = anyio.CancelScope()
        tasks.spawn(self._run)

    def register(self, receiver: Receiver) -> int:
        """Return a new call id, whose frames are delivered to `receiver`."""
        call_id = next(self._call_counter) % MAX_CALL_ID + 1
        self.receivers[call_id] = receiver
        self._last_call_id, self._last_call_time = call_id, time.monotonic()
        return call_id

    def send(self, frame: bytes) -> None:
        """Send or queue `frame`. It never waits, so a cancellation cannot truncate a frame."""
        if self.link_error:
            return
        sent_size = 0 if self._send_queue else self.link.send_nowait(frame)
        if sent_size < len(frame):
            if not self._send_queue:
                self.tasks.spawn(self._flush_queue)
            self._send_queue.append(frame[sent_size:])
            self._backlog_size += len(frame) - sent_size

    async def wait_for_capacity(self) -> None:
        """Wait while more than `MAX_BACKLOG` bytes are queued, whatever credit the streams have."""
        while self._backlog_size > MAX_BACKLOG and not self.link_error:
            await self._drained_event.wait()

    def drop(self, error: SeamkitError) -> None:
        """Close the link, and fail every call on it with `error`."""
        self.link_error = self.link_error or error
        self._cancel_scope.cancel()
        self._send_queue.clear()
        self._drained_event.set()
        while self.receivers:
            self.receivers.popitem()[1].fail(self.link_error)

    async def _flush_queue(self) -> None:
        try:
            while frame_count := len(self._send_queue):
                size = self._backlog_size
                await self.link.send(b"".join(self._send_queue))
                del self._send_queue[:frame_count]
                self._backlog_size -= size
                self._drained_event.set()
                self._drained_event = anyio.Event()
        except OSError as error:
            self.drop(_create_link_error(str(error)))

    async def _run(self) -> None:
        try:
            with self._cancel_scope:
                async with anyio.create_task_group() as task_group:
                    task_group.start_soon(self._send_heartbeats)
                    self.drop(await self._receive_frames())
        finally:
            self.drop(_create_link_error("the sandbox was closed"))
            with anyio.move_on_after(LINK_CLOSE_TIMEOUT, shield=True):
                await self.link.aclose()

    async def _send_heartbeats(self) -> None:
        while self._missed_heartbeat_count < self.max_missed_heartbeats:
            await anyio.sleep(HEARTBEAT_INTERVAL)
            self._missed_heartbeat_count += 1
            self.send(frames.encode(frames.PING, 0, time.monotonic()))
        timeout = self.max_missed_heartbeats * HEARTBEAT_INTERVAL
        self.drop(_create_link_error(f"no answer for {timeout:.0f} s"))

    async def _receive_frames(self) -> SeamkitError:
        """Dispatch frames until the link fails, and return the error."""
        decoder = frames.Decoder()
        while data := await self.link.receive():
            self._missed_heartbeat_count = 0
            try:
                for frame in decoder.feed(data):
                    self._dispatch_frame(frame)
            except ProtocolError as error:
                return error
            except FRAME_DECODE_ERRORS as error:
                return ProtocolError(error, "a valid frame")
        return _create_link_error(await self.link.diagnose() if self.receivers else "")

    def _dispatch_frame(self, frame: Frame) -> None:
        if frame.kind == frames.PING:
            self._record_round_trip(decode(float, frame.value))
        elif frame.kind == frames.NOTICE:
            self._on_notice(frame.value)
        elif receiver := self.receivers.get(frame.call_id):
            if frame.call_id == self._last_call_id:
                self._record_round_trip(self._last_call_time)
            receiver.deliver(frame)
            if frame.kind in (frames.RESULT, frames.ERROR):
                del self.receivers[frame.call_id]
        elif not self.link_error:
            raise frames.InvalidFrame(f"a frame for call {frame.call_id}, which is not in progress")

    def _record_round_trip(self, send_time: float) -> None:
        """Size the window from the fastest response of any kind."""
        if (elapsed := time.monotonic() - send_time) < self._min_round_trip_time:
            self._min_round_trip_time = elapsed
            window = int(elapsed * _ASSUMED_BYTES_PER_SECOND)
            self.window = max(frames.WINDOW, min(window, MAX_WINDOW))


def _create_link_error(cause: str) -> ConnectionLost:
    return ConnectionLost(
        f"the link to the sandbox was lost ({cause.strip() or 'the worker ended'}). "
        "The call's outcome is unknown, and it will not be run again."
    )

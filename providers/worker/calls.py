"""The registry of operation handlers, and the `CallContext` through which they reach the host."""

from __future__ import annotations

import os
import select
import sys
from collections import deque

from seamkit.providers.portable.path_rules import PathRuleSet
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.base import Operation
from seamkit.providers.portable.protocol.errors import build_error_payload
from seamkit.providers.portable.protocol.frames import CHUNK_COST, CHUNK_SIZE, WINDOW, Frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from seamkit.providers.portable.protocol.base import ReplyT, RequestT

    Handler = Callable[["CallContext", RequestT], ReplyT]

READ_SIZE = CHUNK_SIZE + 64
"""Enough for a full chunk and its header."""

OPERATIONS: dict[str, Operation[Any, Any]] = {}
"""Every operation that a compartment handles, by name."""
_HANDLERS: dict[str, Handler[Any, Any]] = {}


def handles(
    operation: Operation[RequestT, ReplyT],
) -> Callable[[Handler[RequestT, ReplyT]], Handler[RequestT, ReplyT]]:
    """Register the decorated function as the handler of `operation`."""

    def register(handler: Handler[RequestT, ReplyT]) -> Handler[RequestT, ReplyT]:
        OPERATIONS[operation.name] = operation
        _HANDLERS[operation.name] = handler
        return handler

    return register


class Cancelled(BaseException):
    """The host cancelled the call."""


class CompartmentState:
    """What all the calls of one compartment share."""

    def __init__(self, workspace: str, rules: PathRuleSet, exempt_paths: set[str]) -> None:
        self.workspace = workspace
        self.rules = rules
        self.exempt_paths = exempt_paths


class SupervisorConnection:
    """A blocking connection from a compartment or an executor to the supervisor."""

    def __init__(self, fd: int, state: CompartmentState) -> None:
        self.fd = fd
        self.state = state
        self.frames: deque[Frame] = deque()
        self._decoder = frames.Decoder()
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)

    def is_readable(self) -> bool:
        return bool(self._poller.poll(0))

    def read_frames(self) -> None:
        """Read once into `frames`. Raise `SystemExit` if the supervisor closed the connection."""
        try:
            data = os.read(self.fd, READ_SIZE)
        except ConnectionError:
            data = b""
        if not data:
            sys.exit()
        for frame in self._decoder.feed(data):
            if frame.kind == frames.NOTICE:
                self.state.exempt_paths = set(frame.value)
            else:
                self.frames.append(frame)

    def write(self, data: bytes) -> None:
        remaining = memoryview(data)
        try:
            while remaining:
                remaining = remaining[os.write(self.fd, remaining) :]
        except ConnectionError:
            sys.exit()


class CallContext:
    """The worker's end of one call."""

    def __init__(self, connection: SupervisorConnection, frame: Frame) -> None:
        self.connection = connection
        self.id = frame.call_id
        self.workspace = connection.state.workspace
        self.data = frame.data
        """The raw bytes that came with the request."""
        self.reply_data = b""
        """The raw bytes to send with the reply."""
        self.flags = 0
        """Sent in the stream id of the last frame."""
        self.after_reply: Callable[[], None] | None = None
        """Called after the reply has been sent."""
        self.credit = WINDOW
        self.input_chunks: deque[bytes] = deque()
        self.has_input_ended = False
        self.control_messages: deque[Any] = deque()
        self._is_discarding_input = False
        self._unacknowledged_size = 0
        self._buffered_output = b""

    def is_read_denied(self, path: str) -> bool:
        """Return whether a rule denies reading `path`, which ends in "/" for a directory."""
        state = self.connection.state
        return state.rules.is_denied(path, writing=False, exempt_paths=state.exempt_paths)

    def send(self, data: bytes | memoryview, stream_id: int = 0, *, buffered: bool = False) -> None:
        """Stream `data` to the host, blocking while there is no credit.

        With `buffered`, a small chunk waits for the next frame, which saves the host a wake-up.
        """
        view = memoryview(data)
        for start in range(0, len(view), CHUNK_SIZE):
            while self.credit <= 0:
                self._write_frame(b"")
                self._wait_for_frames()
            chunk = view[start : start + CHUNK_SIZE]
            self.credit -= len(chunk) + CHUNK_COST
            frame = frames.encode(frames.DATA, self.id, None, chunk, stream_id)
            if buffered and len(frame) < CHUNK_SIZE:
                self._buffered_output += frame
            else:
                self._write_frame(frame)

    def receive(self) -> bytes:
        """Return the next chunk of input, or b"" at its end."""
        while not self.input_chunks and not self.has_input_ended:
            self._wait_for_frames()
        if not self.input_chunks:
            return b""
        chunk = self.input_chunks.popleft()
        self._unacknowledged_size += len(chunk) + CHUNK_COST
        if self._unacknowledged_size >= CHUNK_SIZE:
            self._write_frame(frames.encode(frames.CREDIT, self.id, self._unacknowledged_size))
            self._unacknowledged_size = 0
        return chunk

    def discard_input(self) -> None:
        """Discard all further input, so that a host that is still sending can read the reply."""
        self._is_discarding_input = True
        while self.input_chunks:
            self.receive()

    def poll_frames(self) -> None:
        """Process any frames that have arrived, without blocking. May raise `Cancelled`."""
        if self.connection.is_readable():
            self.connection.read_frames()
        self.process_frames()

    def process_frames(self) -> None:
        """Process the frames that have already been read. May raise `Cancelled`."""
        while self.connection.frames:
            frame = self.connection.frames.popleft()
            if frame.call_id != self.id:
                continue  # The host sent it before it received the reply to an earlier call.
            if frame.kind == frames.DATA:
                self.input_chunks.append(frame.data)
                if self._is_discarding_input:
                    self.receive()
            elif frame.kind == frames.END:
                self.has_input_ended = True
            elif frame.kind == frames.CREDIT:
                self.credit += frame.value
            elif frame.kind == frames.CONTROL:
                self.control_messages.append(frame.value)
            elif frame.kind == frames.CANCEL:
                raise Cancelled

    def run_handler(self, operation_name: str, request: object) -> None:
        """Call the operation's handler, and send its reply or its error."""
        try:
            reply = _HANDLERS[operation_name](self, request)
            last_frame = frames.encode(frames.RESULT, self.id, reply, self.reply_data, self.flags)
        except (Exception, Cancelled) as error:
            payload = build_error_payload(error)
            last_frame = frames.encode(frames.ERROR, self.id, payload, b"", self.flags)
        self._write_frame(last_frame)
        if self.after_reply:
            self.after_reply()

    def _wait_for_frames(self) -> None:
        if not self.connection.frames:
            self.connection.read_frames()
        self.process_frames()

    def _write_frame(self, frame: bytes) -> None:
        buffered_output, self._buffered_output = self._buffered_output, b""
        self.connection.write(buffered_output + frame)


def get_real_path(path: str) -> str:
    # Asking the kernel takes a fifth of the time that `realpath` does.
    try:
        fd = os.open(path, os.O_PATH)
        try:
            real_path = os.readlink(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)
        if real_path == path:
            return real_path
    except (OSError, AttributeError):  # The path does not exist, or this is not Linux.
        pass
    return os.path.realpath(path)

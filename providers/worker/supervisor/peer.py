"""A non-blocking connection from the supervisor to the host, a compartment or an executor."""

from __future__ import annotations

import itertools
import os
import selectors
from collections import deque

from seamkit.providers.portable.protocol.frames import Decoder, Frame
from seamkit.providers.worker.bootstrap import Base64Codec
from seamkit.providers.worker.calls import READ_SIZE

MAX_BUFFERS_PER_WRITE = 64


class Peer:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        read_fd: int,
        write_fd: int | None = None,
        codec: Base64Codec | None = None,
    ) -> None:
        self.is_closed = False
        self.decoder = Decoder()
        self._read_fd = read_fd
        self._write_fd = read_fd if write_fd is None else write_fd
        self._selector = selector
        self._codec = codec
        self._send_queue: deque[bytes | memoryview] = deque()
        self._is_waiting_to_write = False
        os.set_blocking(read_fd, False)
        os.set_blocking(self._write_fd, False)
        selector.register(read_fd, selectors.EVENT_READ, self)

    def read_frames(self) -> list[Frame]:
        """Read once, and return the complete frames. Raise `EOFError` at the end of the stream."""
        try:
            data = os.read(self._read_fd, READ_SIZE)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise EOFError
        return self.decoder.feed(self._codec.decode(data) if self._codec else data)

    def queue_frame(self, frame: bytes | memoryview) -> None:
        self._send_queue.append(self._codec.encode(frame) if self._codec else frame)

    def flush(self) -> None:
        """Write as much of the queue as fits, and have the selector report room for the rest."""
        queue = self._send_queue
        try:
            while queue and not self.is_closed:
                buffers = list(itertools.islice(queue, MAX_BUFFERS_PER_WRITE))
                sent_size = os.writev(self._write_fd, buffers)
                while queue and sent_size >= len(queue[0]):
                    sent_size -= len(queue.popleft())
                if sent_size:
                    queue[0] = memoryview(queue[0])[sent_size:]
        except BlockingIOError:
            pass
        except OSError:
            queue.clear()  # `read_frames` reports the end of the stream.
        if bool(queue) != self._is_waiting_to_write and not self.is_closed:
            self._set_waiting_to_write(bool(queue))

    def drain(self) -> None:
        """Block until the whole queue has been written."""
        os.set_blocking(self._write_fd, True)
        self.flush()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._selector.unregister(self._read_fd)
            os.close(self._read_fd)

    def _set_waiting_to_write(self, is_waiting: bool) -> None:
        self._is_waiting_to_write = is_waiting
        if self._write_fd == self._read_fd:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if is_waiting else 0)
            self._selector.modify(self._read_fd, events, self)
        elif is_waiting:
            self._selector.register(self._write_fd, selectors.EVENT_WRITE, self)
        else:
            self._selector.unregister(self._write_fd)

"""A non-blocking socket that works on asyncio and on trio."""

import os
import socket
import weakref

import anyio

READ_SIZE = 1 << 18

_close_on_fork_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_on_fork(raw: socket.socket) -> None:
    """Close `raw` in forked children. Otherwise its peer would not see this process exit."""
    _close_on_fork_sockets.add(raw)


def _close_sockets_in_child() -> None:
    for raw in list(_close_on_fork_sockets):
        if raw.fileno() >= 0:
            os.close(raw.detach())


os.register_at_fork(after_in_child=_close_sockets_in_child)


class Socket:
    def __init__(self, raw: socket.socket) -> None:
        raw.setblocking(False)
        close_on_fork(raw)
        self.raw = raw

    def send_nowait(self, data: bytes) -> int:
        try:
            return self.raw.send(data)
        except OSError:  # `send` gets the same error, and raises it.
            return 0

    async def send(self, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            try:
                remaining = remaining[self.raw.send(remaining) :]
            except BlockingIOError:
                try:
                    await anyio.wait_writable(self.raw)
                except anyio.ClosedResourceError:
                    raise BrokenPipeError from None

    async def receive(self) -> bytes:
        """Return the next bytes, or b"" at the end of the stream."""
        while self.raw.fileno() >= 0:
            try:
                await anyio.wait_readable(self.raw)
                return self.raw.recv(READ_SIZE)
            except BlockingIOError:
                continue
            except OSError, anyio.ClosedResourceError:
                break
        return b""

    def close(self) -> None:
        if self.raw.fileno() >= 0:
            anyio.notify_closing(self.raw)
            self.raw.close()

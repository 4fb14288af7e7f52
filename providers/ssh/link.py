"""Adapts paramiko's blocking channel to the `Link` protocol.

A switch to another thread costs about as much as a round trip on a fast network. So the event loop
calls paramiko itself whenever that cannot block, and uses a thread otherwise.
"""

import contextlib
import select
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import anyio
import paramiko

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.provider import Link, Place
from seamkit.providers.ssh.connection import Connection
from seamkit.providers.ssh.settings import SSHSettings
from seamkit.providers.transport.sockets import READ_SIZE

LOGIN_TIMEOUT = 90
STDERR_TAIL_SIZE = 4096
PACKET_SIZE = 32 << 10
MAX_NONBLOCKING_SEND_SIZE = 16 << 10
"""A writable socket accepts this many bytes without blocking."""
MAX_RECEIVE_SIZE = 1 << 20
"""On each read, paramiko moves the rest of its buffer, and the result is copied several times."""


async def open_link(settings: SSHSettings, command: str, place: Place) -> Link:
    connection = Connection()
    try:
        with anyio.move_on_after(LOGIN_TIMEOUT):
            channel = await _run_in_thread(lambda: connection.start_command(settings, command))
            identity = repr((connection.hop_identities, settings.python))
            return SSHLink(connection, channel, replace(place, identity=identity))
        raise ProviderError(
            f"Logging in to {settings.host} took over {LOGIN_TIMEOUT} s. "
            f"See where `ssh -v {settings.host}` stops."
        )
    except BaseException:
        connection.close()
        raise


class SSHLink:
    def __init__(self, connection: Connection, channel: paramiko.Channel, place: Place) -> None:
        self.place = place
        self._connection, self._channel = connection, channel
        self._transport = channel.get_transport()
        self._active_thread_count = 0
        self._stderr_tail = b""
        self._write_poller = select.poll()
        if isinstance(self._transport.sock, socket.socket):  # Behind a jump host, it is a channel.
            self._write_poller.register(self._transport.sock, select.POLLOUT)
        # `Channel.fileno` shares one flag between stdout and stderr, and can lose a wake-up.
        self._data_available = _SocketEvent()
        channel.in_buffer.set_event(self._data_available)  # type: ignore[arg-type]
        self._stderr_thread = threading.Thread(target=self._drain_stderr, daemon=True)
        self._stderr_thread.start()

    def send_nowait(self, data: bytes) -> int:
        if (
            len(data) <= MAX_NONBLOCKING_SEND_SIZE
            and self._channel.send_ready()
            and self._can_write()
        ):
            with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
                return self._channel.send(bytes(data))
        return 0

    async def send(self, data: bytes) -> None:
        if remaining := memoryview(data)[self.send_nowait(data) :]:
            try:
                await self._call_blocking(lambda: self._send_all(remaining))
            except (EOFError, paramiko.SSHException) as error:
                raise BrokenPipeError(str(error)) from error

    async def receive(self) -> bytes:
        try:
            await self._data_available.wait()
            # A read may send a window adjustment. An empty packet causes a spurious wake-up.
            if self._channel.recv_ready() and self._can_write():
                return self._channel.recv(MAX_RECEIVE_SIZE)
            return await self._call_blocking(lambda: self._channel.recv(MAX_RECEIVE_SIZE))
        except OSError, EOFError, paramiko.SSHException, anyio.ClosedResourceError:
            return b""

    async def diagnose(self) -> str:
        await _run_in_thread(lambda: self._stderr_thread.join(1))
        stderr = self._stderr_tail.decode(errors="replace").strip()
        exit_status = self._channel.exit_status
        if exit_status > 0:
            return f"{stderr} (exit code {exit_status})".strip()
        if exit_status < 0 and not self._transport.is_active():
            error = str(self._transport.get_exception() or "") or "the peer closed it"
            return f"{stderr}\nThe SSH connection broke: {error}".strip()
        return stderr

    async def aclose(self) -> None:
        self._connection.close()
        self._data_available.close()

    def _can_write(self) -> bool:
        """Return True if no thread is writing, no rekeying is active and the socket is writable."""
        return (
            not self._active_thread_count
            and self._transport.clear_to_send.is_set()
            and bool(self._write_poller.poll(0))
        )

    async def _call_blocking[T](self, function: Callable[[], T]) -> T:
        self._active_thread_count += 1
        result = await _run_in_thread(function)
        self._active_thread_count -= 1  # Skipped on cancellation: the thread may still be running.
        return result

    def _send_all(self, data: memoryview) -> None:
        """`Channel.sendall` copies the whole remainder for each packet."""
        while data:
            if not (sent_size := self._channel.send(bytes(data[:PACKET_SIZE]))):
                raise BrokenPipeError
            data = data[sent_size:]

    def _drain_stderr(self) -> None:
        """Unread stderr would exhaust the window that it shares with stdout."""
        with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
            while chunk := self._channel.recv_stderr(READ_SIZE):
                self._stderr_tail = (self._stderr_tail + chunk)[-STDERR_TAIL_SIZE:]
        self._channel.recv_exit_status()


class _SocketEvent:
    """An event that a thread sets and an event loop awaits. paramiko holds a lock around both
    `set` and `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._is_set = False

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            with contextlib.suppress(OSError):
                self._writer.send(b"!")

    def clear(self) -> None:
        if self._is_set:
            self._is_set = False
            self._reader.recv(1)

    async def wait(self) -> None:
        if self._reader.fileno() < 0:
            raise anyio.ClosedResourceError
        await anyio.wait_readable(self._reader)

    def close(self) -> None:
        if self._reader.fileno() >= 0:
            anyio.notify_closing(self._reader)
            self._reader.close()
            self._writer.close()


async def _run_in_thread[T](function: Callable[[], T]) -> T:
    """Use a separate limiter, so that stalled links cannot exhaust the shared thread pool."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)

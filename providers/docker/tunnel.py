"""Expose a blocking TLS connection or SSH channel as a plain socket."""

import select
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

CHUNK_SIZE = 1 << 16
POLL_TIMEOUT_MS = 200


def open_tunnel(stream: Any, cleanup: ExitStack) -> socket.socket:
    """Return a socket relayed to `stream`. When either ends, close the other, then `cleanup`."""
    stream.settimeout(None)
    remote = _ThreadSafeTlsSocket(stream) if isinstance(stream, ssl.SSLSocket) else stream
    caller_end, relay_end = socket.socketpair()

    def relay_incoming() -> None:
        _copy_stream(remote, relay_end)
        with suppress(OSError):
            relay_end.shutdown(socket.SHUT_RDWR)

    def relay_outgoing() -> None:
        with cleanup, relay_end:
            reader = threading.Thread(target=relay_incoming, daemon=True)
            reader.start()
            _copy_stream(relay_end, remote)
            with suppress(OSError, EOFError):
                remote.close()
            reader.join()

    threading.Thread(target=relay_outgoing, daemon=True).start()
    return caller_end


def _copy_stream(source: Any, sink: Any) -> None:
    with suppress(OSError, EOFError):
        while data := source.recv(CHUNK_SIZE):
            sink.sendall(data)


class _ThreadSafeTlsSocket:
    """OpenSSL lets only one thread at a time use a connection, so no call may block in it."""

    def __init__(self, tls_socket: ssl.SSLSocket) -> None:
        tls_socket.setblocking(False)
        self._socket = tls_socket
        self._lock = threading.Lock()
        self._is_closed = False

    def recv(self, size: int) -> bytes:
        return self._retry_until_ready(lambda: self._socket.recv(size))

    def sendall(self, data: bytes) -> None:
        while data:
            data = data[self._send(data) :]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, data: bytes) -> int:
        return self._retry_until_ready(lambda: self._socket.send(data))

    def _retry_until_ready[T](self, operation: Callable[[], T]) -> T:
        while True:
            with self._lock:
                if self._is_closed:
                    raise BrokenPipeError
                try:
                    return operation()
                except ssl.SSLWantReadError:
                    event = select.POLLIN
                except ssl.SSLWantWriteError:
                    event = select.POLLOUT
            poller = select.poll()
            poller.register(self._socket, event)
            poller.poll(POLL_TIMEOUT_MS)

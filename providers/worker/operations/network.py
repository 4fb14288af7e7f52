"""TCP connections on the sandbox's loopback interface, relayed to the host as calls."""

from __future__ import annotations

import contextlib
import errno
import select
import socket

from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE
from seamkit.providers.portable.protocol.messages.network import (
    ACCEPT,
    CONNECT,
    CONNECTED_STREAM,
    EOF_STREAM,
    PAYLOAD_STREAM,
    ConnectRequest,
)
from seamkit.providers.worker.calls import CallContext, handles

CONNECT_TIMEOUT = 10

_proxy_listeners: list[socket.socket] = []


def open_proxy_listener(port: int) -> None:
    """Listen on the compartment's proxy port. Its executors inherit the socket."""
    listener = socket.create_server(("127.0.0.1", port), backlog=512)
    listener.setblocking(False)
    _proxy_listeners.append(listener)


@handles(ACCEPT)
def accept_connection(call: CallContext, request: Empty) -> Empty:
    listener = _proxy_listeners[0]
    poller = select.poll()
    for fd in (call.connection.fd, listener.fileno()):
        poller.register(fd, select.POLLIN)
    connection = None
    while not connection:
        call.process_frames()
        poller.poll()
        call.poll_frames()
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, _ = listener.accept()
    with connection:
        _relay_connection(call, connection)
    return Empty()


@handles(CONNECT)
def connect_to_port(call: CallContext, request: ConnectRequest) -> Empty:
    port = request["port"]
    # A server that binds "localhost" may listen on either address.
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError), socket.socket(family) as connection:
            connection.settimeout(CONNECT_TIMEOUT)
            if connection.connect_ex((address, port)) == 0:
                _relay_connection(call, connection)
                return Empty()
    raise OSError(errno.ECONNREFUSED, f"Nothing listens on port {port} in the sandbox")


def _relay_connection(call: CallContext, connection: socket.socket) -> None:
    """Copy between `call` and `connection` until both directions have reached end of file."""
    connection.setblocking(False)
    call.send(b"\0", CONNECTED_STREAM)
    pending_data = memoryview(b"")
    is_read_open = is_write_open = True
    with contextlib.suppress(OSError):  # A reset closes both directions.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while is_read_open or is_write_open:
            call.poll_frames()
            if not pending_data and call.input_chunks:
                pending_data = memoryview(call.receive())
            if is_write_open and not pending_data and call.has_input_ended:
                is_write_open = False
                connection.shutdown(socket.SHUT_WR)
                continue
            can_read = is_read_open and call.credit > 0
            events = (select.POLLIN if can_read else 0) | (select.POLLOUT if pending_data else 0)
            poller = select.poll()
            poller.register(call.connection.fd, select.POLLIN)
            if events:
                poller.register(connection, events)
            poller.poll()
            if pending_data:
                with contextlib.suppress(BlockingIOError):
                    pending_data = pending_data[connection.send(pending_data) :]
            if can_read:
                with contextlib.suppress(BlockingIOError):
                    data = connection.recv(CHUNK_SIZE)
                    is_read_open = bool(data)
                    call.send(data or b"\0", PAYLOAD_STREAM if data else EOF_STREAM)

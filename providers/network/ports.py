"""Port forwarding from the host's loopback interface to servers in the sandbox."""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from anyio.abc import SocketListener, SocketStream

from seamkit.capabilities.errors import InvalidArgument, ProviderError, create_file_error
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.tasks import BackgroundTasks, run_shielded
from seamkit.providers.network.tunnel import CONNECTION_ERRORS, Tunnel, relay_streams
from seamkit.providers.portable.protocol.messages.network import CONNECT, ConnectRequest

logger = logging.getLogger("seamkit")


class _Forwarder(NamedTuple):
    listener: socket.socket
    tasks: BackgroundTasks


class Ports:
    def __init__(self, get_compartment: Callable[[], Compartment]) -> None:
        self.forwarded: dict[int, int] = {}
        """The host's port for each forwarded port of the sandbox."""
        self._get_compartment = get_compartment
        self._forwarders: dict[int, _Forwarder] = {}
        self._is_closed = False

    async def forward(self, port: int, host_port: int | None = None) -> int:
        """Make `port` of the sandbox reachable at 127.0.0.1 on the host, and return the port there.

        That is `host_port` (0 for any), or by default the same number if it is free. The server
        may start later.
        """
        if not (0 < port < 65536 and 0 <= (host_port or 0) < 65536):
            raise InvalidArgument(f"a port is a number from 1 to 65535: {port=}, {host_port=}")
        if self._is_closed:
            raise ProviderError("the sandbox is closed")
        if port in self.forwarded and host_port not in (None, 0, self.forwarded[port]):
            await self.close(port)
        if port not in self.forwarded:
            listener, tasks = _open_listener(port, host_port), BackgroundTasks()
            self._forwarders[port] = _Forwarder(listener, tasks)
            self.forwarded[port] = listener.getsockname()[1]
            tasks.spawn(self._accept_connections, listener, port)
        return self.forwarded[port]

    async def close(self, port: int) -> None:
        """Stop forwarding `port`, and close its connections."""
        if self.forwarded.pop(port, None):
            forwarder = self._forwarders.pop(port)
            with forwarder.listener:
                await run_shielded(forwarder.tasks.aclose)

    async def aclose(self) -> None:
        self._is_closed = True
        for port in list(self.forwarded):
            await self.close(port)

    async def _accept_connections(self, raw_listener: socket.socket, port: int) -> None:
        async def forward_connection(client: SocketStream) -> None:
            with suppress(*CONNECTION_ERRORS):
                async with client:
                    call = await self._get_compartment().start_call(
                        CONNECT, ConnectRequest(port=port)
                    )
                    async with await Tunnel.from_call(call) as server:
                        await relay_streams(client, server)
                        await server.drain()

        async with await SocketListener.from_socket(raw_listener) as listener:
            await listener.serve(forward_connection)


def _open_listener(port: int, host_port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port if host_port is None else host_port))
    except OSError as error:
        if host_port is not None:
            message = f"Cannot listen on port {host_port} of the host: {error.strerror}"
            raise create_file_error(error.errno, message) from None
    listener = socket.create_server(("127.0.0.1", 0))
    logger.warning("port %d is in use, so it is forwarded to %d", port, listener.getsockname()[1])
    return listener

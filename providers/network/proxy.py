"""A compartment's HTTP proxy. It listens in the sandbox, and connects from the host's process."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream

from seamkit.capabilities.errors import Denied, FileError, SeamkitError
from seamkit.capabilities.guards import Enforcer, HostRequest
from seamkit.providers.client.call import Call, Route
from seamkit.providers.client.errors import MasksMissing, NotStarted
from seamkit.providers.network.http import (
    CONNECT_RESPONSE,
    ConnectionCloseStream,
    HttpError,
    ProxyRequest,
    read_request,
)
from seamkit.providers.network.outbound import connect_to_host
from seamkit.providers.network.tunnel import CONNECTION_ERRORS, Tunnel, relay_streams
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages.network import ACCEPT, CONNECT, ConnectRequest

MAX_CONNECTIONS = 256
REQUEST_HEAD_TIMEOUT = 30
ACCEPT_RETRY_DELAY = 0.1
# Servers print 0.0.0.0 as their address, so clients connect to it.
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class HttpProxy:
    def __init__(
        self,
        port: int | None,
        allowed_hosts: Iterable[str],
        *,
        spawn: Callable[..., object],
        notify: Callable[[str], None],
    ) -> None:
        """`spawn` starts a background task. `notify` adds a notice to the next command's result."""
        self._port, self._spawn, self._notify = port, spawn, notify
        self._listed_hosts = {_strip_port(pattern) for pattern in allowed_hosts}
        self._enforcers_by_token: dict[bytes, Enforcer] = {}
        self._connection_slots = anyio.Semaphore(MAX_CONNECTIONS)

    def create_environment(self, enforcer: Enforcer) -> dict[str, str]:
        """Return the proxy variables for processes whose requests `enforcer` authorizes.

        All compartments share one loopback interface, so the URL contains a new secret token.
        """
        token = os.urandom(16).hex()
        self._enforcers_by_token[token.encode()] = enforcer
        url = f"http://seamkit:{token}@127.0.0.1:{self._port}"
        no_proxy = ",".join(host for host in LOOPBACK_HOSTS if host not in self._listed_hosts)
        lowercase_env = {"http_proxy": url, "https_proxy": url, "no_proxy": no_proxy}
        uppercase_env = {name.upper(): value for name, value in lowercase_env.items()}
        return {**lowercase_env, **uppercase_env, "NODE_USE_ENV_PROXY": "1"}

    def start_accepting(self, route: Route) -> None:
        """Serve connections in the background until the compartment at `route` exits."""
        self._spawn(self._accept_connections, route)

    async def _accept_connections(self, route: Route) -> None:
        while not route.multiplexer.link_error:
            await self._connection_slots.acquire()
            try:
                client = await Tunnel.from_call(Call(ACCEPT, Empty()).start(route))
            except SeamkitError as error:
                self._connection_slots.release()
                if isinstance(error, NotStarted) and not isinstance(error, MasksMissing):
                    return
                await anyio.sleep(ACCEPT_RETRY_DELAY)
            else:
                self._spawn(self._serve_connection, client, route)

    async def _serve_connection(self, client: Tunnel, route: Route) -> None:
        try:
            async with client:
                with suppress(*CONNECTION_ERRORS):
                    try:
                        await self._forward_request(client, route)
                    except HttpError as error:
                        await client.send(error.encode_response())
                await client.drain()
        finally:
            self._connection_slots.release()

    async def _forward_request(self, client: Tunnel, route: Route) -> None:
        with anyio.fail_after(REQUEST_HEAD_TIMEOUT):
            request = await read_request(client)
        enforcer = self._enforcers_by_token.get(request.token)
        if not enforcer:
            raise HttpError(407, "Proxy Authentication Required", "Use the proxy in $http_proxy.")
        async with await self._connect_to_server(enforcer, request, route) as server:
            if request.is_connect:
                await client.send(CONNECT_RESPONSE)
            if request.initial_data:
                await server.send(request.initial_data)
            await relay_streams(
                client, server if request.is_connect else ConnectionCloseStream(server)
            )

    async def _connect_to_server(
        self, enforcer: Enforcer, request: ProxyRequest, route: Route
    ) -> ByteStream:
        host, port = request.host, request.port
        host_request = HostRequest(enforcer.plugin, host, port)
        # If one loopback port of the host is allowed, the other ports still mean the sandbox.
        if host in LOOPBACK_HOSTS and not await enforcer.is_allowed(host_request):
            with suppress(FileError):
                return await Tunnel.from_call(Call(CONNECT, ConnectRequest(port=port)).start(route))
        try:
            async with enforcer.authorize_request(host_request) as outcome:
                return await connect_to_host(
                    enforcer, host, port, self._listed_hosts, approved=outcome.approved
                )
        except Denied as denial:
            self._notify(f"Denied: {denial}")  # Few clients print the body of a failed CONNECT.
            raise HttpError(403, f"Denied by {denial.rule}", f"Denied: {denial}") from None
        except (OSError, ValueError) as error:
            message = f"Cannot connect to {host}:{port}: {error}"
            raise HttpError(502, "Bad Gateway", message) from None


def _strip_port(pattern: str) -> str:
    return pattern[1:].partition("]")[0] if pattern.startswith("[") else pattern.partition(":")[0]

"""The streamable HTTP transport. It listens on loopback only, and requires a bearer token."""

import hmac
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.tools import Tools
from seamkit.consumers.mcp.server import MAX_MESSAGE_SIZE, create_server

ENDPOINT_PATH = "/mcp"


def create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InvalidArgument(
            f"cannot listen on port {port}: {error.strerror}. "
            "Choose another port, or 0 for any free port."
        ) from None
    # Accepted sockets inherit the option. asyncio sets it only on sockets that it created.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def serve_http(tools: Tools, listener: socket.socket, token: str) -> None:
    """Serve until cancelled. All clients share `tools`, and therefore one sandbox."""
    session_manager = StreamableHTTPSessionManager(
        create_server(tools), max_request_body_size=MAX_MESSAGE_SIZE
    )
    app = _AuthorizationMiddleware(session_manager.handle_request, listener.getsockname()[1], token)
    http_server = _HttpServer(
        uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, proxy_headers=False
        )
    )
    async with session_manager.run(), anyio.create_task_group() as task_group:
        task_group.start_soon(http_server.serve_shielded, listener)
        try:
            await anyio.sleep_forever()
        finally:
            http_server.force_shutdown()


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers: the owner of the sandbox handles signals."""
        yield

    async def serve_shielded(self, listener: socket.socket) -> None:
        with anyio.CancelScope(shield=True):
            await self.serve([listener])

    def force_shutdown(self) -> None:
        """Abort all connections. An event stream never ends, so waiting for clients would hang."""
        self.should_exit = True
        self.config.timeout_graceful_shutdown = 1
        for connection in tuple(self.server_state.connections):
            connection.transport.abort()


class _AuthorizationMiddleware:
    """Checks the Host, Origin and Authorization headers and the path of each request."""

    def __init__(self, app: ASGIApp, port: int, token: str) -> None:
        self._app = app
        self._token = token.encode()
        hostnames = ("127.0.0.1", "localhost")
        self._allowed_hosts = {*hostnames, *(f"{hostname}:{port}" for hostname in hostnames)}
        self._allowed_origins = {f"http://{hostname}:{port}" for hostname in hostnames}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._get_error_response(scope) or self._app
        await app(scope, receive, send)

    def _get_error_response(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if headers.get("host", "").lower() not in self._allowed_hosts:
            return PlainTextResponse(
                "Invalid Host header. Use the URL that the server printed.", 421
            )
        if not self._allowed_origins.issuperset(headers.getlist("origin")):
            return PlainTextResponse("Cross-origin requests are not allowed.", 403)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(token.encode(), self._token) or scheme.lower() != "bearer":
            message = "Send the server's token, as Authorization: Bearer TOKEN."
            return PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})
        if scope["path"].rstrip("/") != ENDPOINT_PATH:
            return PlainTextResponse(f"Unknown path. The MCP endpoint is {ENDPOINT_PATH}.", 404)
        return None

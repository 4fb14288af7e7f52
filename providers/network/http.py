"""The subset of HTTP that the proxy implements. Requests come from the sandbox: untrusted."""

import base64
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

import anyio
import h11
from anyio.abc import ByteReceiveStream, ByteStream

MAX_HEAD_SIZE = 1 << 16
MAX_HOSTNAME_LENGTH = 253
CONNECT_RESPONSE = b"HTTP/1.1 200 Connected\r\n\r\n"
_UNFORWARDED_HEADERS = frozenset(
    {b"host", b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection"}
)
_HEAD_END = re.compile(rb"\r?\n\r?\n")
_INTERIM_STATUS = re.compile(rb"HTTP/\S+ 1(?!01)")
_KEEP_ALIVE_HEADER = re.compile(
    rb"\r?\n(?:(?:proxy-)?connection|keep-alive):[^\r\n]*", re.IGNORECASE
)


class HttpError(Exception):
    """An error that the proxy sends to its client as a response."""

    def __init__(self, status: int, reason: str, body: str) -> None:
        self.status, self.reason, self.body = status, reason, body

    def encode_response(self) -> bytes:
        body = f"{self.body}\n".encode(errors="replace")
        headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Connection", "close"),
            ("Content-Length", str(len(body))),
        ]
        if self.status == 407:
            headers.append(("Proxy-Authenticate", 'Basic realm="seamkit"'))
        reason = self.reason.encode("unicode_escape")
        head = h11.Response(status_code=self.status, reason=reason, headers=headers)
        return h11.Connection(h11.SERVER).send(head) + body


@dataclass(frozen=True, slots=True)
class ProxyRequest:
    token: bytes
    host: str
    port: int
    is_connect: bool
    initial_data: bytes
    """The bytes to send to the server before relaying the rest of the connection."""


class ConnectionCloseStream(ByteStream):
    """Wraps a connection to a server, and sets `Connection: close` in its final response head.

    Otherwise the client would reuse the connection for its next request, to whichever host.
    """

    def __init__(self, server: ByteStream) -> None:
        self._server = server
        self._buffer = b""
        self._is_head_complete = False

    async def receive(self, max_bytes: int = MAX_HEAD_SIZE) -> bytes:
        if self._is_head_complete:
            return await self._server.receive(max_bytes)
        while not (separator := _HEAD_END.search(self._buffer)):
            if len(self._buffer) > MAX_HEAD_SIZE:
                raise anyio.BrokenResourceError
            self._buffer += await self._server.receive(max_bytes)
        head, remainder = self._buffer[: separator.start()], self._buffer[separator.end() :]
        if _INTERIM_STATUS.match(head):
            self._buffer = remainder
            return head + separator[0]
        self._buffer, self._is_head_complete = b"", True
        return _KEEP_ALIVE_HEADER.sub(b"", head) + b"\r\nConnection: close\r\n\r\n" + remainder

    async def send(self, item: bytes) -> None:
        await self._server.send(item)

    async def send_eof(self) -> None:
        await self._server.send_eof()

    async def aclose(self) -> None:
        await self._server.aclose()


async def read_request(client: ByteReceiveStream) -> ProxyRequest:
    """Raise `HttpError` unless `client` sends a CONNECT or a request for an http:// URL."""
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_SIZE)
    try:
        while (request := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await client.receive())
        if not isinstance(request, h11.Request):
            raise ValueError("the connection closed before a request")
        return _parse_request(request, parser.trailing_data[0])
    except (h11.ProtocolError, ValueError, anyio.EndOfStream) as error:
        raise HttpError(400, "Bad Request", f"seamkit's proxy: {error!s:.200}") from None


def _parse_request(request: h11.Request, trailing_data: bytes) -> ProxyRequest:
    target, is_connect = request.target.decode("ascii"), request.method == b"CONNECT"
    url = urlsplit(f"//{target}" if is_connect else target)
    port = url.port if is_connect or url.port is not None else 80
    if not (url.hostname and port) or not (is_connect or url.scheme == "http"):
        raise ValueError("expected CONNECT host:port, or a request for an http:// URL")
    if len(url.hostname) > MAX_HOSTNAME_LENGTH:
        raise ValueError(f"the host name is longer than {MAX_HOSTNAME_LENGTH} characters")
    credentials = dict(request.headers).get(b"proxy-authorization", b"").partition(b" ")[2]
    token = base64.b64decode(credentials).partition(b":")[2]
    if is_connect:
        return ProxyRequest(token, url.hostname, port, is_connect, trailing_data)
    # One request per connection, since the next might be for another host.
    headers = [(b"Host", url.netloc.rpartition("@")[2].encode()), (b"Connection", b"close")]
    headers += [
        (name, value)
        for name, value in request.headers.raw_items()
        if name.lower() not in _UNFORWARDED_HEADERS
    ]
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    forwarded_request = h11.Request(method=request.method, target=path, headers=headers)
    head = h11.Connection(h11.CLIENT).send(forwarded_request)
    return ProxyRequest(token, url.hostname, port, is_connect, head + trailing_data)

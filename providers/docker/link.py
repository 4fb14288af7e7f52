"""A link over an attached container, whose stdout and stderr share one stream."""

import socket
import struct

import anyio

from seamkit.capabilities.provider import Place
from seamkit.providers.docker.direct_socket import DirectSocket
from seamkit.providers.transport.sockets import Socket

FRAME_HEADER = struct.Struct(">BxxxI")
STDOUT_STREAM_ID = 1
MAX_STDERR_SIZE = 4096
STDERR_TIMEOUT = 1.0


class Demultiplexer:
    """Splits Docker's attach stream into stdout and stderr."""

    def __init__(self) -> None:
        self._partial_header = b""
        self._stream_id = self._remaining_size = 0
        self._stderr = b""

    @property
    def stderr(self) -> str:
        """The last `MAX_STDERR_SIZE` bytes of stderr, decoded."""
        return self._stderr.decode(errors="replace").strip()

    def feed(self, data: bytes) -> bytes:
        """Return the stdout in `data`, which may end anywhere in a frame."""
        buffer = memoryview(self._partial_header + data)
        stdout = []
        while len(buffer) >= (1 if self._remaining_size else FRAME_HEADER.size):
            if not self._remaining_size:
                self._stream_id, self._remaining_size = FRAME_HEADER.unpack_from(buffer)
                buffer = buffer[FRAME_HEADER.size :]
            payload, buffer = buffer[: self._remaining_size], buffer[self._remaining_size :]
            self._remaining_size -= len(payload)
            if self._stream_id == STDOUT_STREAM_ID:
                stdout.append(payload)
            else:
                self._stderr = (self._stderr + payload)[-MAX_STDERR_SIZE:]
        self._partial_header = bytes(buffer)
        return b"".join(stdout)


class ContainerLink:
    def __init__(
        self, attach_socket: socket.socket, direct_socket: DirectSocket, place: Place
    ) -> None:
        self.place = place
        self._stream = self._attach_stream = Socket(attach_socket)
        self._direct_socket = direct_socket
        self._demultiplexer = Demultiplexer()

    def send_nowait(self, data: bytes) -> int:
        return self._stream.send_nowait(data)

    async def send(self, data: bytes) -> None:
        await self._stream.send(data)

    async def receive(self) -> bytes:
        if self._stream is not self._attach_stream:
            return await self._stream.receive()
        stdout = await self._receive_stdout()
        if connection := self._direct_socket.accept_connection():
            self._stream = Socket(connection)
        return stdout

    async def diagnose(self) -> str:
        if self._stream is not self._attach_stream:
            with anyio.move_on_after(STDERR_TIMEOUT):
                await self._receive_stdout()
        memory_hint = ", perhaps at policy.limits.memory" if "memory" in self.place.enforces else ""
        default_reason = f"the container stopped{memory_hint}, or the daemon dropped the connection"
        return self._demultiplexer.stderr or default_reason

    async def aclose(self) -> None:
        self._direct_socket.close()
        self._stream.close()
        self._attach_stream.close()

    def discard(self) -> None:
        """Close a link that was never used, from any thread."""
        self._direct_socket.close()
        self._attach_stream.raw.close()

    async def _receive_stdout(self) -> bytes:
        while data := await self._attach_stream.receive():
            if stdout := self._demultiplexer.feed(data):
                return stdout
        return b""

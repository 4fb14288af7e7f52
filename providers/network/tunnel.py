"""A TCP connection in the sandbox, as a byte stream on the host."""

from contextlib import suppress
from typing import Self

import anyio
from anyio.abc import ByteStream

from seamkit.capabilities.errors import SeamkitError
from seamkit.providers.client.call import Call
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE
from seamkit.providers.portable.protocol.messages.network import EOF_STREAM, PAYLOAD_STREAM

CONNECTION_ERRORS = (SeamkitError, OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)
DRAIN_TIMEOUT = 30


class Tunnel(ByteStream):
    def __init__(self, call: Call[Empty]) -> None:
        self._call = call

    @classmethod
    async def from_call(cls, call: Call[Empty]) -> Self:
        """Wait until the `ACCEPT` or `CONNECT` call has a connection."""
        try:
            await anext(call, None)
        except BaseException:
            await call.aclose()
            raise
        return cls(call)

    async def receive(self, max_bytes: int = CHUNK_SIZE) -> bytes:
        stream_id, data = await anext(self._call, (EOF_STREAM, b""))
        if stream_id != PAYLOAD_STREAM:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        if self._call.is_done:
            raise anyio.BrokenResourceError
        await self._call.send(item)

    async def send_eof(self) -> None:
        self._call.end_input()

    async def drain(self) -> None:
        """Send EOF, and wait until the sent data is delivered. `aclose` alone would discard it."""
        self._call.end_input()
        with anyio.move_on_after(DRAIN_TIMEOUT), suppress(SeamkitError):
            async for _ in self._call:
                pass

    async def aclose(self) -> None:
        await self._call.aclose()


async def relay_streams(client: ByteStream, server: ByteStream) -> None:
    """Copy in both directions until both reach end of stream, or either fails."""

    async def copy_stream(source: ByteStream, destination: ByteStream) -> None:
        try:
            with suppress(anyio.EndOfStream):
                while True:
                    await destination.send(await source.receive(CHUNK_SIZE))
            await destination.send_eof()
        except CONNECTION_ERRORS:
            task_group.cancel_scope.cancel()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(copy_stream, client, server)
        task_group.start_soon(copy_stream, server, client)

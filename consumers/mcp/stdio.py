"""The stdio transport.

The SDK reads stdin in a thread that cannot be interrupted, so a signal could not stop the server.
This module gives the SDK a stream that waits on the event loop instead.
"""

import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import anyio
from mcp.server.stdio import stdio_server

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.tools import Tools
from seamkit.consumers.mcp.server import MAX_MESSAGE_SIZE, create_server

_READ_SIZE = 1 << 16
_STDIN_FD, _STDOUT_FD, _STDERR_FD = 0, 1, 2


class LineStream:
    """The part of the async text file interface that the SDK uses, on non-blocking descriptors.

    Lines are not parsed here: the SDK parses them, and replies to invalid JSON with an error.
    """

    def __init__(self, input_fd: int, output_fd: int) -> None:
        self._input_fd = input_fd
        self._output_fd = output_fd

    async def __aiter__(self) -> AsyncIterator[str]:
        buffer = bytearray()
        while chunk := await self._read_chunk():
            *line_tails, remainder = chunk.split(b"\n")
            for line_tail in line_tails:
                # The SDK rejects surrogates, but would let U+FFFD be written to a file.
                yield (buffer + line_tail).decode(errors="surrogateescape")
                buffer.clear()
            buffer += remainder
            if len(buffer) > MAX_MESSAGE_SIZE:
                raise InvalidArgument(
                    f"the client sent a message over {MAX_MESSAGE_SIZE >> 20} MiB"
                )

    async def _read_chunk(self) -> bytes:
        while True:
            try:
                return os.read(self._input_fd, _READ_SIZE)
            except BlockingIOError:
                await anyio.wait_readable(self._input_fd)
            except ConnectionResetError:
                return b""

    async def write(self, text: str) -> None:
        remaining = memoryview(text.encode())
        while remaining:
            try:
                remaining = remaining[os.write(self._output_fd, remaining) :]
            except BlockingIOError:
                await anyio.wait_writable(self._output_fd)

    async def flush(self) -> None:
        pass


@contextmanager
def reserve_standard_streams() -> Iterator[LineStream]:
    """Reserve stdin and stdout for the protocol. A plugin's output is redirected to stderr."""
    with (
        open(os.devnull) as null_file,
        _redirect_fd(_STDIN_FD, null_file.fileno()) as input_fd,
        _redirect_fd(_STDOUT_FD, _STDERR_FD) as output_fd,
    ):
        try:
            yield LineStream(input_fd, output_fd)
        finally:
            sys.stdout.flush()


@contextmanager
def _redirect_fd(fd: int, replacement_fd: int) -> Iterator[int]:
    """Point `fd` at `replacement_fd`, and yield a non-blocking duplicate of the original."""
    with ExitStack() as cleanup:
        original_fd = os.dup(fd)
        cleanup.callback(os.close, original_fd)
        cleanup.callback(os.dup2, original_fd, fd)
        cleanup.callback(os.set_blocking, original_fd, os.get_blocking(original_fd))
        os.set_blocking(original_fd, False)
        os.dup2(replacement_fd, fd)
        yield original_fd


async def serve_stdio(tools: Tools, stream: LineStream) -> None:
    """Serve until the client closes `stream` or exits, then cancel the calls in progress."""
    server = create_server(tools)
    async with stdio_server(cast(Any, stream), cast(Any, stream)) as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())

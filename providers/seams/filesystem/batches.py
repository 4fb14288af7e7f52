"""Receiving a result that the worker streams as JSON Lines, one batch message per line."""

from collections.abc import AsyncGenerator, AsyncIterator, Sized
from contextlib import aclosing, asynccontextmanager

import anyio.lowlevel

from seamkit.providers.client.call import Call
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.portable.json_lines import InvalidLine, LineDecoder
from seamkit.providers.portable.protocol.base import Empty, Operation

MAX_BATCH_BYTES = 16 << 20


@asynccontextmanager
async def stream_batches[RequestT, BatchT](
    compartment: Compartment,
    operation: Operation[RequestT, Empty],
    request: RequestT,
    batch_type: type[BatchT],
) -> AsyncIterator[AsyncIterator[BatchT]]:
    """Start `operation`, and yield an iterator over its batches. Leaving early cancels it."""
    async with (
        compartment.stream(operation, request) as call,
        aclosing(_decode_batches(call, batch_type)) as batches,
    ):
        yield batches


def require_equal_lengths(*columns: Sized) -> None:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise ProtocolError(lengths, "columns of equal length")


async def _decode_batches[BatchT](
    call: Call[Empty], batch_type: type[BatchT]
) -> AsyncGenerator[BatchT]:
    decoder = LineDecoder(MAX_BATCH_BYTES)
    try:
        async for _, chunk in call:
            for value in decoder.feed(chunk):
                yield decode(batch_type, value)
                await anyio.lowlevel.checkpoint()  # A long result must not starve other calls.
        decoder.finish()
    except InvalidLine as error:
        raise ProtocolError(str(error), f"one {batch_type.__name__} per line") from None

"""Blocking I/O on the host: it runs in threads, and raises seamkit's errors."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self

import anyio

from seamkit.capabilities.errors import ProviderError, SeamkitError, create_file_error
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.portable.archive.records import InvalidArchive
from seamkit.providers.portable.protocol.base import Operation
from seamkit.providers.workspace.progress import ProgressBar

MAX_DIRECT_ITEM_COUNT = 32


@contextmanager
def translate_host_errors() -> Iterator[None]:
    """Translate `OSError` and `InvalidArchive` into seamkit's errors."""
    try:
        yield
    except InvalidArchive as error:
        raise ProviderError(f"the sandbox sent an invalid archive: {error}") from None
    except SeamkitError:
        raise
    except OSError as error:
        raise create_file_error(
            error.errno, f"{error.strerror} (on the host)", error.filename
        ) from error


async def run_host_io[T](function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a thread, and translate its errors."""
    with translate_host_errors():
        return await anyio.to_thread.run_sync(function, *args)


async def run_scaled_io[T](item_count: int, function: Callable[..., T], *args: Any) -> T:
    """Like `run_host_io`, but call `function` directly if it handles only a few items.

    `function` may do no more than a few system calls an item, which cost less than a thread switch.
    """
    if item_count > MAX_DIRECT_ITEM_COUNT:
        return await run_host_io(function, *args)
    with translate_host_errors():
        return function(*args)


class BlockingCallRunner:
    """Runs blocking calls in threads one at a time, and `cleanup` last, even on cancellation."""

    def __init__(self, cleanup: Callable[[], object]) -> None:
        self._cleanup = cleanup
        self._lock = threading.Lock()  # Native asyncio cancellation does not wait for a thread.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.run(self._cleanup)

    async def run[T](self, function: Callable[..., T], *args: Any) -> T:
        def call_with_lock() -> T:
            with self._lock:
                return function(*args)

        return await run_host_io(call_with_lock)


class _ThreadedChunkIterator:
    def __init__(self, runner: BlockingCallRunner, chunks: Iterator[bytes]) -> None:
        self._runner = runner
        self._chunks = chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if chunk := await self._runner.run(lambda: next(self._chunks, b"")):
            return chunk
        raise StopAsyncIteration


@asynccontextmanager
async def iterate_in_thread(chunks: Generator[bytes]) -> AsyncIterator[AsyncIterator[bytes]]:
    """Provide an async iterator over a blocking generator, and close the generator on exit."""
    async with BlockingCallRunner(chunks.close) as runner:
        yield _ThreadedChunkIterator(runner, chunks)


async def send_stream[RequestT](
    compartment: Compartment,
    operation: Operation[RequestT, Any],
    request: RequestT,
    source: Generator[bytes],
    label: str = "Uploading",
) -> None:
    """Call `operation` with the chunks of the blocking generator `source` as its input."""
    async with iterate_in_thread(source) as chunks, compartment.stream(operation, request) as call:
        with ProgressBar(label) as progress:
            async for chunk in chunks:
                await call.send(chunk)
                progress.advance(len(chunk))
        call.end_input()
        await call.wait_for_result()


async def run_concurrently[FirstT, SecondT](
    first: Callable[[], Awaitable[FirstT]], second: Callable[[], Awaitable[SecondT]]
) -> tuple[FirstT, SecondT]:
    """Return both results. The first error cancels the other function, and is raised unwrapped."""
    results: list[Any] = [None, None]

    async def store_result(index: int, function: Callable[[], Awaitable[object]]) -> None:
        results[index] = await function()

    try:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(store_result, 0, first)
            task_group.start_soon(store_result, 1, second)
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__
    return results[0], results[1]

"""Reading, writing and editing the content of a file."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Self

from seamkit.capabilities.errors import Denied, FileError, InvalidArgument
from seamkit.capabilities.fs import EditResult, ExpectedVersion, Page, WriteResult
from seamkit.providers.client.call import Call
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.client.errors import NeedsExecutor
from seamkit.providers.portable.protocol.base import Empty, Operation
from seamkit.providers.portable.protocol.frames import MAX_DATA_SIZE
from seamkit.providers.portable.protocol.messages.files import (
    EDIT,
    EDIT_IN_EXECUTOR,
    READ,
    READ_LINES,
    READ_LINES_IN_EXECUTOR,
    READ_STREAM,
    WRITE,
    WRITE_IN_EXECUTOR,
    EditRequest,
    PathRequest,
    ReadLinesRequest,
    WriteRequest,
)
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath
from seamkit.providers.seams.filesystem.authorization import PathAuthorizer
from seamkit.providers.seams.preallocated_buffer import PreallocatedBuffer

type ByteChunks = AsyncIterable[bytes] | Iterable[bytes]

MAX_READ_SIZE = 2 << 30


async def read_file(authorizer: PathAuthorizer, path: AuthorizedPath) -> bytes:
    request = PathRequest(path=path)
    reply = await authorizer.compartment.call(READ, request)
    if reply.value["has_content"]:
        return reply.data
    _check_read_size(path, reply.value["size"])
    content = PreallocatedBuffer(reply.value["size"])
    async with authorizer.compartment.stream(READ_STREAM, request) as call:
        async for _, chunk in call:
            content.write(chunk)
            _check_read_size(path, content.size)
    return content.getvalue()


async def read_lines(
    authorizer: PathAuthorizer, path: AuthorizedPath, start: int, count: int, max_bytes: int
) -> Page:
    request = ReadLinesRequest(path=path, start=start, count=count, max_bytes=max_bytes)
    try:
        reply, data = await authorizer.compartment.call(READ_LINES, request)
    except NeedsExecutor:
        reply, data = await authorizer.compartment.call(READ_LINES_IN_EXECUTOR, request)
    return Page(path["authorized"], data, reply["total_lines"], reply["size"], reply["version"])


async def open_read_stream(
    authorizer: PathAuthorizer, path: AuthorizedPath, stack: AsyncExitStack
) -> AsyncIterator[bytes]:
    """Return the file's chunks. Closing `stack` ends the stream.

    This waits for the first chunk, so that a redirect or an error is raised during authorization.
    """
    stream = authorizer.compartment.stream(READ_STREAM, PathRequest(path=path))
    call = await stack.enter_async_context(stream)
    return _ChunkIterator(await anext(call, None), call)


async def write_file(
    authorizer: PathAuthorizer, path: AuthorizedPath, data: bytes, expect: ExpectedVersion
) -> WriteResult:
    expected_version = expect.get(path["authorized"]) if isinstance(expect, Mapping) else expect
    if redacted_secrets := authorizer.enforcer.redactor.find_redacted_secrets(data):
        await _deny_overwriting_secrets(authorizer, path, redacted_secrets)
    request = WriteRequest(path=path, expected_version=expected_version)
    reply = await _send_input(authorizer.compartment, WRITE, WRITE_IN_EXECUTOR, request, data)
    return WriteResult(path["authorized"], reply["version"])


async def write_stream(
    authorizer: PathAuthorizer, path: AuthorizedPath, chunks: ByteChunks
) -> WriteResult:
    request = WriteRequest(path=path, expected_version=None)
    reply = await _stream_input(authorizer.compartment, WRITE_IN_EXECUTOR, request, chunks)
    return WriteResult(path["authorized"], reply["version"])


async def edit_file(
    authorizer: PathAuthorizer, path: AuthorizedPath, old: bytes, new: bytes, replace_all: bool
) -> EditResult:
    # Whether `old` matches reveals content.
    await authorizer.authorize_path("read", path["authorized"])
    request = EditRequest(path=path, old_length=len(old), replace_all=replace_all)
    reply = await _send_input(authorizer.compartment, EDIT, EDIT_IN_EXECUTOR, request, old + new)
    return EditResult(
        path["authorized"], reply["replacement_count"], reply["previous_version"], reply["version"]
    )


def coerce_bytes(data: object) -> bytes:
    """Return `data` as `bytes`. A mutable buffer is copied, so that the caller can reuse it."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidArgument(f"expected bytes, not {type(data).__name__}")
    return bytes(data)


async def _send_input[RequestT, ReplyT](
    compartment: Compartment,
    inline_operation: Operation[RequestT, ReplyT],
    executor_operation: Operation[RequestT, ReplyT],
    request: RequestT,
    data: bytes,
) -> ReplyT:
    """Send `data` in one round trip if possible, and otherwise stream it to an executor."""
    if len(data) <= MAX_DATA_SIZE:
        with suppress(NeedsExecutor):
            return (await compartment.call(inline_operation, request, data)).value
    return await _stream_input(compartment, executor_operation, request, [data])


async def _stream_input[RequestT, ReplyT](
    compartment: Compartment,
    operation: Operation[RequestT, ReplyT],
    request: RequestT,
    chunks: ByteChunks,
) -> ReplyT:
    async with compartment.stream(operation, request) as call:
        # `chunks` can be iterated only once, so wait until a redirect is no longer possible.
        if await anext(call, None) is None:
            raise ProtocolError((await call.wait_for_result()).value, "a request for the input")
        if isinstance(chunks, AsyncIterable):
            async for chunk in chunks:
                await call.send(coerce_bytes(chunk))
        else:
            for chunk in chunks:
                await call.send(coerce_bytes(chunk))
        call.end_input()
        return (await call.wait_for_result()).value


async def _deny_overwriting_secrets(
    authorizer: PathAuthorizer, path: AuthorizedPath, secrets: list[bytes]
) -> None:
    """A model that writes back redacted text would replace each secret with its placeholder."""
    try:
        current_content = await read_file(authorizer, path)
    except FileError:
        return
    if any(secret in current_content for secret in secrets):
        raise Denied(
            f"write {path['authorized']} (it holds a secret, which [redacted ...] would replace). "
            "Edit only the part that must change."
        )


def _check_read_size(path: AuthorizedPath, size: int) -> None:
    if size > MAX_READ_SIZE:
        raise InvalidArgument(
            f"{path['authorized']} exceeds the limit of {MAX_READ_SIZE >> 30} GiB for a single "
            "read. Use read_stream."
        )


class _ChunkIterator:
    """Not an async generator, which a reader that stops early would leave unfinalized."""

    def __init__(self, first_item: tuple[int, bytes] | None, call: Call[Empty]) -> None:
        self._first_item, self._call = first_item, call

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        first_item, self._first_item = self._first_item, None
        _, chunk = first_item or await anext(self._call)
        return chunk

"""The handlers that change the content of one file."""

from __future__ import annotations

import errno
import os
import time
from contextlib import suppress

from seamkit.providers.portable.fs.atomic import AtomicWriter
from seamkit.providers.portable.fs.regular_files import (
    READ_CHUNK_SIZE,
    ContentVersion,
    create_os_error,
    read_chunks,
)
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.files import (
    EDIT,
    EDIT_IN_EXECUTOR,
    WRITE,
    WRITE_IN_EXECUTOR,
    EditReply,
    EditRequest,
    WriteReply,
    WriteRequest,
)
from seamkit.providers.worker.calls import CallContext
from seamkit.providers.worker.operations.files.dispatch import (
    MAX_INLINE_SIZE,
    handles_both,
    require_executor,
)
from seamkit.providers.worker.operations.files.editing import TextReplacement
from seamkit.providers.worker.operations.files.locking import open_and_lock, open_for_update
from seamkit.providers.worker.operations.files.resolution import resolve_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

MAX_EDIT_FILE_SIZE = 256 << 20
_MAX_INLINE_MATCHES = 1000
_MAX_INLINE_MISMATCH_SIZE = 64 << 10
"""Explaining a mismatch in a larger file is too slow for the compartment's own process."""


@handles_both(WRITE, WRITE_IN_EXECUTOR)
def write_content(call: CallContext, request: WriteRequest, in_executor: bool) -> WriteReply:
    real_path = resolve_path(request["path"])
    if request["path"]["requested"].endswith(("/", "/.")):
        raise create_os_error(errno.EISDIR, request["path"]["requested"])
    expected_version = request["expected_version"]
    flags = os.O_WRONLY if expected_version is None else os.O_RDWR
    with suppress(FileNotFoundError):
        if in_executor:
            os.close(open_for_update(real_path, flags))  # Fail before the host sends the content.
        elif os.lstat(real_path).st_size > MAX_INLINE_SIZE:  # Freeing a large file is slow too.
            require_executor(in_executor)
    with AtomicWriter(real_path) as writer:
        version = _write_chunks(writer, _receive_input(call, in_executor))
        try:
            fd = open_and_lock(real_path, flags, _make_backoff(call, in_executor))
        except FileNotFoundError:  # A new file has no lock and no version.
            _commit_write(call, writer, in_executor)
            return WriteReply(version=version)
        try:
            if expected_version is not None and _read_version(fd) != expected_version:
                raise WorkerError(
                    ErrorCode.FILE_CHANGED,
                    f"{_format_path(call, real_path)} has changed since it was read.",
                )
            _commit_write(call, writer, in_executor)
        finally:
            os.close(fd)
    return WriteReply(version=version)


@handles_both(EDIT, EDIT_IN_EXECUTOR)
def edit_content(call: CallContext, request: EditRequest, in_executor: bool) -> EditReply:
    real_path = resolve_path(request["path"])
    input_data = b"".join(_receive_input(call, in_executor))
    old, new = input_data[: request["old_length"]], input_data[request["old_length"] :]
    fd = open_and_lock(real_path, os.O_RDWR, _make_backoff(call, in_executor))
    try:
        size = os.fstat(fd).st_size
        _check_edit_size(real_path, size, in_executor)
        content = _read_all(fd)
        replacement = TextReplacement(content, old, new)
        match_count = replacement.match_count
        if request["replace_all"]:
            _check_edit_size(real_path, size + match_count * (len(new) - len(old)), in_executor)
        is_large_mismatch = not match_count and size > _MAX_INLINE_MISMATCH_SIZE
        if is_large_mismatch or match_count > _MAX_INLINE_MATCHES:
            require_executor(in_executor)
        replacement.require_match(_format_path(call, real_path), request["replace_all"])
        with AtomicWriter(real_path) as writer:
            version = _write_chunks(writer, _coalesce_segments(replacement.iterate_segments()))
            _commit_write(call, writer, in_executor)
    finally:
        os.close(fd)
    return EditReply(
        replacement_count=match_count,
        previous_version=str(ContentVersion([content])),
        version=version,
    )


def _receive_input(call: CallContext, in_executor: bool) -> Iterable[bytes]:
    if not in_executor:
        return [call.data]
    # The host cannot replay a stream after a redirect, so it waits for this byte before sending.
    call.send(b".")
    return iter(call.receive, b"")


def _make_backoff(call: CallContext, in_executor: bool) -> Callable[[], None]:
    """Return the function that waits between attempts to lock a file."""
    start_time = time.monotonic()

    def wait_before_retry() -> None:
        require_executor(in_executor)
        call.poll_frames()
        # The delay grows, or many waiters would take the CPU from the lock's holder.
        time.sleep(min(0.002 + (time.monotonic() - start_time) / 4, 0.25))

    return wait_before_retry


def _write_chunks(writer: AtomicWriter, chunks: Iterable[bytes | memoryview]) -> str:
    """Write `chunks`, and return the version of their content."""
    version = ContentVersion()
    for chunk in chunks:
        version.update(chunk)
        writer.write(chunk)
    return str(version)


def _commit_write(call: CallContext, writer: AtomicWriter, in_executor: bool) -> None:
    if in_executor:
        call.poll_frames()
    writer.commit()
    call.after_reply = writer.defer_replaced_file_close()


def _coalesce_segments(segments: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Join small segments, so that a million replacements are not a million system calls."""
    buffer = bytearray()
    for segment in segments:
        if len(buffer) + len(segment) < READ_CHUNK_SIZE:
            buffer += segment
        else:
            yield bytes(buffer)
            yield segment
            buffer.clear()
    yield bytes(buffer)


def _read_version(fd: int) -> str:
    return str(ContentVersion(read_chunks(fd)))


def _read_all(fd: int) -> bytes:
    with open(fd, "rb", buffering=0, closefd=False) as file:
        return file.read()


def _check_edit_size(real_path: str, size: int, in_executor: bool) -> None:
    if size > MAX_EDIT_FILE_SIZE:
        raise WorkerError(
            ErrorCode.INVALID_ARGUMENT,
            f"edit is limited to files of {MAX_EDIT_FILE_SIZE >> 20} MiB before and after the "
            f"change, and {real_path} is or would be {size >> 20} MiB. Use a stream or a command.",
        )
    if size > MAX_INLINE_SIZE:
        require_executor(in_executor)


def _format_path(call: CallContext, real_path: str) -> str:
    """Return `real_path` for a message: relative to the workspace, if it is inside."""
    prefix = call.workspace + "/"
    return real_path[len(prefix) :] if real_path.startswith(prefix) else real_path

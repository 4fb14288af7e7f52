"""The handlers that read a file's content."""

from __future__ import annotations

import errno
import os
from contextlib import contextmanager

from seamkit.providers.portable.fs.regular_files import (
    ContentVersion,
    create_os_error,
    open_regular,
    read_chunks,
)
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages.files import (
    READ,
    READ_LINES,
    READ_LINES_IN_EXECUTOR,
    READ_STREAM,
    PathRequest,
    ReadLinesReply,
    ReadLinesRequest,
    ReadReply,
)
from seamkit.providers.worker.calls import CallContext, handles
from seamkit.providers.worker.operations.files.dispatch import (
    MAX_INLINE_SIZE,
    handles_both,
    require_executor,
)
from seamkit.providers.worker.operations.files.resolution import resolve_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


@handles(READ)
def read_small_file(call: CallContext, request: PathRequest) -> ReadReply:
    with _open_for_reading(resolve_path(request["path"])) as (fd, size):
        if size > MAX_INLINE_SIZE:
            return ReadReply(size=size, has_content=False)
        # A file in /proc reports a size of 0, so read until the end of the file.
        content = b""
        for chunk in read_chunks(fd):
            content += chunk
            if len(content) > MAX_INLINE_SIZE:
                return ReadReply(size=len(content), has_content=False)
    call.reply_data = content
    return ReadReply(size=len(content), has_content=True)


@handles(READ_STREAM)
def stream_file(call: CallContext, request: PathRequest) -> Empty:
    with _open_for_reading(resolve_path(request["path"])) as (fd, _):
        for chunk in read_chunks(fd):
            call.send(chunk)
    return Empty()


@handles_both(READ_LINES, READ_LINES_IN_EXECUTOR)
def read_lines(call: CallContext, request: ReadLinesRequest, in_executor: bool) -> ReadLinesReply:
    max_bytes = request["max_bytes"]
    version, page, line_count = ContentVersion(), b"", 0
    chunk = b"\n"  # An empty file has no unterminated last line.
    with _open_for_reading(resolve_path(request["path"])) as (fd, size):
        for chunk in read_chunks(fd):
            version.update(chunk)
            if max(size, version.size) > MAX_INLINE_SIZE:
                require_executor(in_executor)
            if in_executor:
                call.poll_frames()
            # The indexes of the requested lines, relative to this chunk.
            start_index = request["start"] - 1 - line_count
            end_index = start_index + request["count"]
            newline_count = chunk.count(b"\n")
            if start_index <= newline_count and end_index > 0 and len(page) < max_bytes:
                page += chunk[_find_line(chunk, start_index) : _find_line(chunk, end_index)]
            line_count += newline_count
    if not chunk.endswith(b"\n"):
        line_count += 1
    call.reply_data = page[:max_bytes]
    return ReadLinesReply(total_lines=line_count, size=version.size, version=str(version))


def _find_line(chunk: bytes, line_index: int) -> int:
    """Return the offset that follows `line_index` newlines, or the length of `chunk`."""
    if line_index <= 0:
        return 0
    parts = chunk.split(b"\n", min(line_index, len(chunk)))
    return len(chunk) - len(parts[-1]) if len(parts) > line_index else len(chunk)


@contextmanager
def _open_for_reading(real_path: str) -> Iterator[tuple[int, int]]:
    """Yield a descriptor of the regular file, and its size."""
    # The kernel lets a process read its own /proc entries, and this process's memory and
    # environment hold data that commands must not see.
    if real_path.startswith("/proc/") and real_path.split("/")[2] == os.readlink("/proc/self"):
        raise create_os_error(errno.EACCES, real_path)
    fd, status = open_regular(real_path)
    try:
        yield fd, status.st_size
    finally:
        os.close(fd)

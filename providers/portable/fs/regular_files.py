"""Opening, reading and writing regular files without blocking on other file types."""

from __future__ import annotations

import errno
import os
import stat
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

READ_CHUNK_SIZE = 1 << 18
SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
"""Open flags for a path that can be replaced by a symlink, a FIFO or a terminal at any time."""
UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")


def create_os_error(error_number: int, path: str) -> OSError:
    """Return the exception that a system call on `path` would raise for `error_number`."""
    return OSError(error_number, os.strerror(error_number), path)


def require_regular(status: os.stat_result, path: str) -> None:
    """Raise `OSError` unless `status` is that of a regular file."""
    if stat.S_ISDIR(status.st_mode):
        raise create_os_error(errno.EISDIR, path)
    if stat.S_ISLNK(status.st_mode):  # A real path ends in a symlink only if that is a loop.
        raise create_os_error(errno.ELOOP, path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file, but a pipe, socket or device", path)


def open_regular(path: str, flags: int = os.O_RDONLY) -> tuple[int, os.stat_result]:
    """Return a descriptor and the status of the regular file at the real `path`."""
    require_regular(os.lstat(path), path)  # Opening a FIFO or a device has side effects.
    return verify_regular_fd(os.open(path, flags | SAFE_OPEN_FLAGS), path)


def verify_regular_fd(fd: int, path: str) -> tuple[int, os.stat_result]:
    """Return `fd` and its status. If it is not a regular file, close it and raise `OSError`."""
    try:
        status = os.fstat(fd)
        require_regular(status, path)
    except BaseException:
        os.close(fd)
        raise
    return fd, status


def read_chunks(fd: int) -> Iterator[bytes]:
    """Yield the content of the file, from offset 0."""
    offset = 0
    while chunk := os.pread(fd, READ_CHUNK_SIZE, offset):
        offset += len(chunk)
        yield chunk


def write_all(fd: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


class ContentVersion:
    """The size and CRC-32 of a file's content. `str()` returns the version string.

    A modification time would miss two changes within one clock tick, and would change on `touch`.
    """

    def __init__(self, chunks: Iterable[bytes] = ()) -> None:
        self.size = self._checksum = 0
        for chunk in chunks:
            self.update(chunk)

    def update(self, chunk: bytes | memoryview) -> None:
        self.size += len(chunk)
        self._checksum = zlib.crc32(chunk, self._checksum)

    def __str__(self) -> str:
        return f"{self.size}-{self._checksum:08x}"

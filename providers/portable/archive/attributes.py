"""Setting what sync carries besides versions: the mtime of a file, and the mode of a directory."""

from __future__ import annotations

import os
from contextlib import suppress

from seamkit.providers.portable.archive.content_versions import (
    DIRECTORY_VERSION,
    MAX_FILE_SIZE,
    compute_digest,
    make_file_version,
)
from seamkit.providers.portable.fs.regular_files import read_chunks
from seamkit.providers.portable.fs.reserved_owner import get_original_mode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from seamkit.providers.portable.archive.root_directory import RootDirectory

    AttributeUpdate = tuple[str, str, int]
    """`(path, expected_version, attribute)`"""

_SPECIAL_MODE_BITS = 0o7000


def set_attributes(root: RootDirectory, updates: Iterable[AttributeUpdate]) -> None:
    """Apply each update whose path has the expected version and can be changed."""
    for path, expected_version, attribute in updates:
        with suppress(OSError, OverflowError):
            if expected_version == DIRECTORY_VERSION:
                _set_directory_mode(root, path, attribute)
            else:
                _set_mtime(root, path, expected_version, attribute)


def _set_directory_mode(root: RootDirectory, path: str, mode: int) -> None:
    current_mode = get_original_mode(os.fstat(root.get_directory_fd(path)))
    if current_mode & 0o077 != mode & 0o077:
        root.set_directory_mode(path, current_mode & (_SPECIAL_MODE_BITS | 0o700) | mode & 0o077)


def _set_mtime(root: RootDirectory, path: str, expected_version: str, mtime_ns: int) -> None:
    fd, status = root.open_file(path)
    try:
        if status.st_mtime_ns == mtime_ns or status.st_size > MAX_FILE_SIZE:
            return
        if (
            make_file_version(get_original_mode(status), compute_digest(read_chunks(fd)))
            == expected_version
        ):
            os.utime(fd, ns=(status.st_atime_ns, mtime_ns))
    finally:
        os.close(fd)

"""Versions: strings that identify the type, mode and content of a path.

A version is one of the three constants below, "link:<sha1 of the target>", or
"<octal mode>:<sha1 of the content>". The sync journal and checkpoints store these strings.
"""

from __future__ import annotations

import os
import stat
from functools import lru_cache

from seamkit.providers.portable.fs.regular_files import read_chunks
from seamkit.providers.portable.fs.reserved_owner import get_original_mode
from seamkit.providers.portable.git.index import sha1

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from seamkit.providers.portable.archive.root_directory import RootDirectory

ABSENT_VERSION = ""
DIRECTORY_VERSION = "directory"
UNKNOWN_VERSION = "unknown"
"""The path is unreadable, excluded, or of a type that is not copied. It never counts as deleted."""

MAX_FILE_SIZE = 4 << 30
"""A larger file is never read, and has `UNKNOWN_VERSION`."""

SYMLINK_PREFIX = "link:"
VERSION_PATTERN = r"|directory|unknown|(?:link|[0-7]{3}):[0-9a-f]{40}"


def create_hasher() -> Any:
    return _load_sha1()()


@lru_cache(maxsize=1)
def _load_sha1() -> Callable[[], Any]:
    """Prefer OpenSSL's SHA-1. It is much faster, but is slow to load and may be unreadable."""
    try:
        from _hashlib import openssl_sha1

        openssl_sha1()
    except (ImportError, OSError, ValueError):
        return sha1  # type: ignore[no-any-return]
    return openssl_sha1


def compute_digest(chunks: Iterable[bytes]) -> str:
    hasher = create_hasher()
    for chunk in chunks:
        hasher.update(chunk)
    return str(hasher.hexdigest())


def make_file_version(mode: int, digest: str) -> str:
    return f"{mode & 0o777:03o}:{digest}"


def make_symlink_version(target: bytes) -> str:
    return SYMLINK_PREFIX + compute_digest([target])


def is_symlink_version(version: str) -> bool:
    return version.startswith(SYMLINK_PREFIX)


def get_digest(version: str) -> str:
    """Return the digest in the version of a file or a symlink, and "" for any other version."""
    return version.partition(":")[2]


def read_version(root: RootDirectory, path: str) -> str:
    """Return the current version of `path`. This reads a file's whole content."""
    try:
        status = root.lstat(path)
        if status is None:
            return ABSENT_VERSION
        if stat.S_ISDIR(status.st_mode):
            return DIRECTORY_VERSION
        if stat.S_ISLNK(status.st_mode):
            return make_symlink_version(root.read_symlink(path))
        return _read_file_version(root, path) if stat.S_ISREG(status.st_mode) else UNKNOWN_VERSION
    except OSError:
        return UNKNOWN_VERSION


def _read_file_version(root: RootDirectory, path: str) -> str:
    fd, status = root.open_file(path)
    try:
        if status.st_size > MAX_FILE_SIZE:
            return UNKNOWN_VERSION
        return make_file_version(get_original_mode(status), compute_digest(read_chunks(fd)))
    finally:
        os.close(fd)

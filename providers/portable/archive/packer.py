"""Encoding the members of a directory as archive records."""

from __future__ import annotations

import errno
import os
import stat

from seamkit.providers.portable.archive.content_versions import (
    DIRECTORY_VERSION,
    MAX_FILE_SIZE,
    create_hasher,
    make_file_version,
    make_symlink_version,
)
from seamkit.providers.portable.archive.records import (
    DIRECTORY,
    FILE,
    MORE,
    SYMLINK,
    encode_record,
    is_within_limits,
)
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.archive.stat_signatures import (
    UNREAD_FILE_VERSION,
    get_unread_version,
    is_racy,
    matches_status,
)
from seamkit.providers.portable.fs.nofollow import PATH_MISSING_ERRNOS
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE, create_os_error
from seamkit.providers.portable.fs.reserved_owner import get_original_mode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

_OMITTED_ERRNOS = (*PATH_MISSING_ERRNOS, errno.EACCES, errno.EPERM, errno.EISDIR, errno.EINVAL)
"""The errors for a path that is missing, is unreadable, or has changed its type."""


def pack_members(directory: str, members: Iterable[tuple[str, str]]) -> Iterator[bytes]:
    """Yield the records of `members`: pairs of a path in `directory` and a path in the archive.

    A member that no longer exists, or that is a pipe, socket or device, is omitted.
    """
    with RootDirectory(directory) as root:
        for path, archive_path in members:
            try:
                yield from _pack_member(root, path, archive_path)
            except OSError as error:
                if error.errno not in PATH_MISSING_ERRNOS:
                    absolute_path = root.get_absolute_path(path)
                    raise OSError(error.errno, error.strerror, absolute_path) from None


def pack_paths(root: RootDirectory, paths: Iterable[str]) -> Iterator[bytes]:
    """Yield the records of those of `paths` that are readable and within `MAX_FILE_SIZE`."""
    for path in paths:
        try:
            status = root.lstat(path)
            if status and status.st_size <= MAX_FILE_SIZE:
                yield from _pack_member(root, path, path)
        except OSError as error:
            if error.errno not in _OMITTED_ERRNOS:
                raise OSError(error.errno, error.strerror, root.get_absolute_path(path)) from None


def pack_unchanged_paths(
    directory: str,
    signatures: Mapping[str, str],
    is_content_allowed: Callable[[str, bytes], bool],
    versions: dict[str, str] | None = None,
) -> Iterator[bytes]:
    """Yield the records of each path that keeps its stat signature until it has been read.

    A file that changes between two of its records is left incomplete, so the receiver drops it.
    A racy signature does not show that a file is unchanged since the rules were applied to it, so
    such a file is omitted unless `is_content_allowed` accepts its path and its first chunk.
    If `versions` is given, the version of each complete member is added to it.
    """
    with RootDirectory(directory) as root:
        for path, signature in signatures.items():
            try:
                if get_unread_version(signature) == UNREAD_FILE_VERSION:
                    yield from _pack_unchanged_file(
                        root, path, signature, is_content_allowed, versions
                    )
                else:
                    yield from _pack_unchanged_entry(root, path, signature, versions)
            except OSError as error:
                if error.errno not in _OMITTED_ERRNOS:
                    absolute_path = root.get_absolute_path(path)
                    raise OSError(error.errno, error.strerror, absolute_path) from None


def encode_file(fd: int, archive_path: str, mode: int, mtime_ns: int, size: int) -> Iterator[bytes]:
    """Yield the records of an open file. Reads at most `size` bytes, even if the file grows."""
    body = os.read(fd, min(size, READ_CHUNK_SIZE))
    yield encode_record(FILE, archive_path, mode & 0o777, mtime_ns, size, body)
    remaining_size = size - len(body)
    while remaining_size and (body := os.read(fd, min(remaining_size, READ_CHUNK_SIZE))):
        yield encode_record(MORE, body=body)
        remaining_size -= len(body)


def _pack_member(root: RootDirectory, path: str, archive_path: str) -> Iterable[bytes]:
    if not is_within_limits(archive_path):
        raise create_os_error(errno.ENAMETOOLONG, path)
    status = root.lstat(path)
    if status is None:
        return ()
    if stat.S_ISREG(status.st_mode):
        return _pack_file(root, path, archive_path)
    if stat.S_ISDIR(status.st_mode):
        return [encode_record(DIRECTORY, archive_path, get_original_mode(status) & 0o777)]
    if stat.S_ISLNK(status.st_mode):
        return [encode_record(SYMLINK, archive_path, body=root.read_symlink(path))]
    return ()


def _pack_file(root: RootDirectory, path: str, archive_path: str) -> Iterator[bytes]:
    fd, status = root.open_file(path)
    try:
        yield from encode_file(
            fd, archive_path, get_original_mode(status), status.st_mtime_ns, status.st_size
        )
    finally:
        os.close(fd)


def _pack_unchanged_file(
    root: RootDirectory,
    path: str,
    signature: str,
    is_content_allowed: Callable[[str, bytes], bool],
    versions: dict[str, str] | None,
) -> Iterator[bytes]:
    fd, status = root.open_file(path)
    try:
        hasher = create_hasher()
        remaining_size = size = status.st_size
        while True:
            body = os.read(fd, min(remaining_size, READ_CHUNK_SIZE))
            if not matches_status(signature, os.fstat(fd)) or (remaining_size and not body):
                return
            if versions is not None:
                hasher.update(body)
            if remaining_size == size:
                if is_racy(signature) and not is_content_allowed(path, body):
                    return
                yield encode_record(
                    FILE, path, get_original_mode(status) & 0o777, status.st_mtime_ns, size, body
                )
            else:
                yield encode_record(MORE, body=body)
            remaining_size -= len(body)
            if not remaining_size:
                break
        if versions is not None:
            versions[path] = make_file_version(get_original_mode(status), hasher.hexdigest())
    finally:
        os.close(fd)


def _pack_unchanged_entry(
    root: RootDirectory, path: str, signature: str, versions: dict[str, str] | None
) -> Iterator[bytes]:
    """Pack a directory or a symlink."""
    status = root.lstat(path)
    if status and stat.S_ISDIR(status.st_mode):
        version = DIRECTORY_VERSION
        if get_unread_version(signature) != version:
            return
        yield encode_record(DIRECTORY, path, get_original_mode(status) & 0o777)
    elif status and matches_status(signature, status):
        target = root.read_symlink(path)
        version = make_symlink_version(target)
        yield encode_record(SYMLINK, path, body=target)
    else:
        return
    if versions is not None:
        versions[path] = version

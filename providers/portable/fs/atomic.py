"""Atomic file writes: a reader, a failure or a kill sees either the old content or the new.

with AtomicWriter(real_path) as writer:
    writer.write(data)
    writer.commit()
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from seamkit.providers.portable.fs.regular_files import create_os_error, open_regular, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

_UNWRITABLE_DIRECTORY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
_CANNOT_REPLACE_ERRNOS = (*_UNWRITABLE_DIRECTORY_ERRNOS, errno.EBUSY, errno.EXDEV, errno.EINVAL)


def write_file(path: str, chunks: Iterable[bytes], mode: int | None = None) -> None:
    with AtomicWriter(path) as writer:
        for chunk in chunks:
            writer.write(chunk)
        writer.commit(mode)


def make_directories(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except RecursionError:
        raise create_os_error(errno.ENAMETOOLONG, path) from None


def generate_temporary_path(directory: str) -> str:
    return os.path.join(directory, f".seamkit-{os.urandom(8).hex()}")


class AtomicWriter:
    """Collects the new content of the file at the real `path` in a temporary file.

    The temporary file is removed unless it is committed. Where the system supports `O_TMPFILE`
    it has no name, so that even SIGKILL leaves nothing behind.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._directory = os.path.dirname(path)
        self._temporary_path: str | None = None
        self._owned_fds: list[int] = []
        self._can_rename = True
        self._replaced_fd: int | None = None

    def __enter__(self) -> AtomicWriter:
        try:
            self._fd = self._create_file_and_parents()
        except OSError as error:
            if error.errno not in _UNWRITABLE_DIRECTORY_ERRNOS or not os.path.lexists(self._path):
                raise OSError(error.errno, error.strerror, self._path) from None
            # The policy grants the file but not its directory, or the directory is read-only.
            self._can_rename = False
            self._fd = self._close_on_exit(_create_spool_file())
        return self

    def __exit__(self, *_: object) -> None:
        if self._temporary_path:
            with suppress(OSError):
                os.unlink(self._temporary_path)
        for fd in self._owned_fds:
            os.close(fd)

    def write(self, data: bytes | memoryview) -> None:
        try:
            write_all(self._fd, data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def commit(self, mode: int | None = None) -> None:
        """Replace the file's content. It keeps its owner, and its mode unless `mode` is given."""
        try:
            self._replace_or_overwrite(mode)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None

    def defer_replaced_file_close(self) -> Callable[[], None] | None:
        """Return a callback that closes the replaced file, if there is one, in place of `__exit__`.

        That last close frees the file's blocks, which takes as long as the write did.
        """
        replaced_fd, self._replaced_fd = self._replaced_fd, None
        if replaced_fd is None:
            return None
        self._owned_fds.remove(replaced_fd)
        return lambda: os.close(replaced_fd)

    def _replace_or_overwrite(self, mode: int | None) -> None:
        try:
            # A rename ignores the file's own permissions, so check them by opening it.
            target_fd, old_status = open_regular(self._path, os.O_WRONLY)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ETXTBSY):
                raise
            self._replace_file(os.lstat(self._path) if error.errno == errno.ETXTBSY else None, mode)
            return
        self._close_on_exit(target_fd)
        if self._can_rename and old_status.st_nlink == 1:
            try:
                self._replace_file(old_status, mode)
                self._replaced_fd = target_fd
                return
            except OSError as error:
                if error.errno not in _CANNOT_REPLACE_ERRNOS:
                    raise
        _overwrite_in_place(target_fd, old_status.st_size, self._fd)
        if mode is not None and mode != stat.S_IMODE(old_status.st_mode):
            os.fchmod(target_fd, mode)

    def _replace_file(self, old_status: os.stat_result | None, mode: int | None) -> None:
        self._copy_metadata(old_status, mode)
        if self._temporary_path is None and not self._link_unnamed_file():
            unnamed_fd, self._fd = self._fd, self._create_named_file()
            _copy_range(unnamed_fd, self._fd, 0, os.fstat(unnamed_fd).st_size)
            self._copy_metadata(old_status, mode)
        assert self._temporary_path
        os.close(os.dup(self._fd))  # A network file system reports ENOSPC only on close.
        os.rename(self._temporary_path, self._path)
        self._temporary_path = None

    def _copy_metadata(self, old_status: os.stat_result | None, mode: int | None) -> None:
        """Give the temporary file the old file's owner, attributes and, without `mode`, mode."""
        if old_status:
            new_status = os.fstat(self._fd)
            if (new_status.st_uid, new_status.st_gid) != (old_status.st_uid, old_status.st_gid):
                os.fchown(self._fd, old_status.st_uid, old_status.st_gid)
            _copy_extended_attributes(self._path, self._fd)
            if mode is None and new_status.st_mode != old_status.st_mode:
                mode = stat.S_IMODE(old_status.st_mode)
        if mode is not None:
            os.fchmod(self._fd, mode)

    def _link_unnamed_file(self) -> bool:
        """Give the `O_TMPFILE` file a name. Return False without /proc or hard link support."""
        path = generate_temporary_path(self._directory)
        try:
            # The kernel ignores `src_dir_fd`, but without it `os.link` does not follow symlinks.
            os.link(f"/proc/self/fd/{self._fd}", path, src_dir_fd=self._fd, follow_symlinks=True)
        except OSError:
            return False
        self._temporary_path = path
        return True

    def _create_file_and_parents(self) -> int:
        try:
            return self._create_file()
        except FileNotFoundError:
            make_directories(self._directory)
            return self._create_file()

    def _create_file(self) -> int:
        try:
            return self._close_on_exit(os.open(self._directory, os.O_TMPFILE | os.O_RDWR, 0o666))
        except (AttributeError, OSError):  # O_TMPFILE needs Linux and file system support.
            return self._create_named_file()

    def _create_named_file(self) -> int:
        path = generate_temporary_path(self._directory)
        # The existing file may be private, so other users must not read its replacement.
        mode = 0o600 if os.path.lexists(self._path) else 0o666
        fd = self._close_on_exit(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode))
        self._temporary_path = path
        return fd

    def _close_on_exit(self, fd: int) -> int:
        self._owned_fds.append(fd)
        return fd


def _create_spool_file() -> int:
    """Return an unnamed file in the temporary directory, or in memory if that is unwritable."""
    path = generate_temporary_path(os.environ.get("TMPDIR", "/tmp"))
    try:
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    except OSError:
        if not hasattr(os, "memfd_create"):
            raise
        return os.memfd_create("spool")
    os.unlink(path)
    return fd


def _copy_extended_attributes(source_path: str, target_fd: int) -> None:
    """Copy the attributes, which include ACLs. Skip those that need privileges to set."""
    with suppress(AttributeError, OSError):
        for name in os.listxattr(source_path):
            with suppress(OSError):
                os.setxattr(target_fd, name, os.getxattr(source_path, name))


def _overwrite_in_place(target_fd: int, old_size: int, source_fd: int) -> None:
    """Write the bytes past `old_size` first, so that a full disk leaves the old content intact."""
    new_size = os.fstat(source_fd).st_size
    try:
        _copy_range(source_fd, target_fd, old_size, new_size)
    except OSError:
        os.ftruncate(target_fd, old_size)
        raise
    _copy_range(source_fd, target_fd, 0, min(old_size, new_size))
    os.ftruncate(target_fd, new_size)


def _copy_range(source_fd: int, target_fd: int, start: int, end: int) -> None:
    while start < end:
        start += os.pwrite(target_fd, os.pread(source_fd, min(end - start, 1 << 20), start), start)

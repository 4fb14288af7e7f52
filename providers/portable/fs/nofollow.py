"""Access to paths that the sandbox controls, by a process that the sandbox does not confine.

A sandboxed process can replace any component of such a path with a symlink at any time, so these
functions follow none.
"""

from __future__ import annotations

import errno
import os
import stat

PATH_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
"""The errors for a path that does not exist, or has a file or a symlink as a parent."""

DEFAULT_MAX_SIZE = 1 << 20
_PATH_FLAGS = getattr(os, "O_PATH", os.O_RDONLY | os.O_NONBLOCK) | os.O_NOFOLLOW


def open_component(name: str, dir_fd: int | None, *, require_directory: bool = False) -> int:
    """Return an `O_PATH` descriptor of `name` in `dir_fd`. If it is a symlink, do not follow it."""
    flags = _PATH_FLAGS | os.O_DIRECTORY if require_directory else _PATH_FLAGS
    return os.open(name, flags, dir_fd=dir_fd)


def open_nofollow(path: str, *, allow_final_symlink: bool = False) -> int:
    """Return an `O_PATH` descriptor of the absolute `path`. The caller closes it.

    Raises:
        OSError: with `ELOOP` if a component is a symlink. With `allow_final_symlink` the last
            component may be one, and the descriptor refers to the symlink itself.
    """
    fd = open_component("/", None)
    try:
        for name in filter(None, path.split("/")):
            try:
                child_fd = os.open(name, _PATH_FLAGS, dir_fd=fd)
            except NotADirectoryError:
                _reject_symlink(fd)
                raise
            os.close(fd)
            fd = child_fd
        if not allow_final_symlink:
            _reject_symlink(fd)
    except OSError as error:
        os.close(fd)
        raise OSError(error.errno, error.strerror, path) from None
    return fd


def _reject_symlink(fd: int) -> None:
    if stat.S_ISLNK(os.fstat(fd).st_mode):
        raise OSError(errno.ELOOP, "Leads through a symbolic link")


class PathHandle:
    """A context manager around `open_nofollow`. The last component may be a symlink."""

    def __init__(self, path: str) -> None:
        self.fd = open_nofollow(path, allow_final_symlink=True)

    @property
    def proc_path(self) -> str:
        """A path that refers to the opened file even after a rename."""
        return f"/proc/self/fd/{self.fd}"

    def __enter__(self) -> PathHandle:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)


def read_file(
    path: str, max_size: int = DEFAULT_MAX_SIZE, dir_fd: int | None = None
) -> bytes | None:
    """Return the content of a readable regular file of at most `max_size` bytes, or else None.

    Other file types are not opened, so that a FIFO cannot block the caller.
    """
    try:
        if not stat.S_ISREG(os.lstat(path, dir_fd=dir_fd).st_mode):
            return None
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd)
        try:
            size = os.fstat(fd).st_size
            return os.read(fd, size) if size <= max_size else None
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return None


def list_names(directory: str) -> list[str]:
    """Return the sorted names in `directory`, or an empty list if it cannot be read."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []

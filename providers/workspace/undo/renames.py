"""Renames that never overwrite their destination. Paths are relative to `root`."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
lazy import ctypes

from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.fs.regular_files import create_os_error

_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class _RenameFunction(NamedTuple):
    call: Callable[[int, bytes, int, bytes, int], int]
    no_replace_flag: int
    exchange_flag: int


def exchange_paths(root: RootDirectory, first: str, second: str) -> bool:
    """Exchange two paths atomically. Return False if the file system does not support that."""
    function = _load_rename_function()
    return function is not None and _try_rename(
        function, root, first, second, function.exchange_flag
    )


def rename_without_replacing(root: RootDirectory, source: str, destination: str) -> None:
    """Rename `source`. Raise `FileExistsError` if `destination` exists."""
    function = _load_rename_function()
    if function and _try_rename(function, root, source, destination, function.no_replace_flag):
        return
    with _resolve_parents(root, source, destination) as (source_fd, name, parent_fd, new_name):
        try:
            os.link(
                name, new_name, src_dir_fd=source_fd, dst_dir_fd=parent_fd, follow_symlinks=False
            )
        except OSError:  # `source` is a directory, or the file system has no hard links.
            if root.lstat(destination):
                raise create_os_error(errno.EEXIST, destination) from None
            root.rename(source, destination)
        else:
            os.unlink(name, dir_fd=source_fd)


def _try_rename(
    function: _RenameFunction, root: RootDirectory, source: str, destination: str, flag: int
) -> bool:
    with _resolve_parents(root, source, destination) as (source_fd, name, parent_fd, new_name):
        if function.call(source_fd, os.fsencode(name), parent_fd, os.fsencode(new_name), flag) == 0:
            return True
        error_number = ctypes.get_errno()
    if error_number in _UNSUPPORTED_ERRNOS:
        return False
    raise create_os_error(error_number, destination)


@contextmanager
def _resolve_parents(
    root: RootDirectory, source: str, destination: str
) -> Iterator[tuple[int, str, int, str]]:
    """Provide the parent's descriptor and the name of `source`, and then of `destination`."""
    parent_fd, name = root.resolve_parent(source)
    source_parent_fd = os.dup(parent_fd)
    try:
        yield source_parent_fd, name, *root.resolve_parent(destination)
    finally:
        os.close(source_parent_fd)


@cache
def _load_rename_function() -> _RenameFunction | None:
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):  # Linux
        return _RenameFunction(libc.renameat2, no_replace_flag=1, exchange_flag=2)
    if hasattr(libc, "renameatx_np"):  # macOS
        return _RenameFunction(libc.renameatx_np, no_replace_flag=4, exchange_flag=2)
    return None

"""Removing a directory tree without following symlinks."""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def remove_tree(
    path: str,
    *,
    dir_fd: int | None = None,
    force: bool = False,
    check_cancelled: Callable[[], None] | None = None,
) -> None:
    """Remove the file, symlink or directory tree at `path`. A missing path is not an error.

    Args:
        dir_fd: the directory that a relative `path` starts at.
        force: make read-only directories writable, and skip what still cannot be removed.
        check_cancelled: called before each entry. It stops the removal by raising.

    Raises:
        OSError: without `force`, for the first entry that cannot be removed.
    """
    # An explicit stack, because a tree can be deeper than the recursion limit.
    stack = [_OpenDirectory("", dir_fd, [path])]
    try:
        while len(stack) > 1 or stack[0].remaining_names:
            if check_cancelled:
                check_cancelled()
            is_emptied = not stack[-1].remaining_names
            name = stack.pop().close() if is_emptied else stack[-1].remaining_names.pop()
            parent_fd = stack[-1].fd
            try:
                if is_emptied:
                    os.rmdir(name, dir_fd=parent_fd)
                elif stat.S_ISDIR(os.lstat(name, dir_fd=parent_fd).st_mode):
                    stack.append(_open_directory(name, parent_fd, force))
                else:
                    os.unlink(name, dir_fd=parent_fd)
            except FileNotFoundError:
                pass
            except OSError as error:
                if not force:
                    failed_path = os.path.join(*(directory.name for directory in stack), name)
                    raise OSError(error.errno, error.strerror, failed_path) from None
    finally:
        for directory in stack[1:]:
            directory.close()


class _OpenDirectory:
    def __init__(self, name: str, fd: int | None, remaining_names: list[str]) -> None:
        self.name, self.fd, self.remaining_names = name, fd, remaining_names

    def close(self) -> str:
        """Close the descriptor, and return the directory's name."""
        if self.fd is not None:
            os.close(self.fd)
        return self.name


def _open_directory(name: str, parent_fd: int | None, force: bool) -> _OpenDirectory:
    # Root needs no permission, and chmod would follow a symlink that replaced the directory.
    if force and os.geteuid():
        os.chmod(name, 0o700, dir_fd=parent_fd)
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    try:
        return _OpenDirectory(name, fd, sorted(os.listdir(fd), reverse=True))
    except BaseException:
        os.close(fd)
        raise

"""Access to the paths below a directory that follows no symlink, even under concurrent changes."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from seamkit.providers.portable.fs.nofollow import PATH_MISSING_ERRNOS, open_component
from seamkit.providers.portable.fs.regular_files import SAFE_OPEN_FLAGS, verify_regular_fd
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.fs.reserved_owner import set_original_mode


class RootDirectory:
    """An open directory. Every `path` parameter is normalized and relative to it.

    The descriptors of the last path's parents stay open, so access to a sibling opens nothing.
    """

    def __init__(self, absolute_path: str) -> None:
        self._absolute_path = absolute_path
        self._fds = [open_component(absolute_path, None, require_directory=True)]
        self._open_components: list[str] = []
        self._open_path: str | None = ""  # None after a failure to open a component.

    def __enter__(self) -> RootDirectory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def get_absolute_path(self, path: str) -> str:
        return os.path.join(self._absolute_path, path) if path else self._absolute_path

    def get_directory_fd(self, path: str) -> int:
        """Return a descriptor that is valid until the next call of any method."""
        if path != self._open_path:
            components = path.split("/") if path else []
            self._open_path = None
            while self._open_components != components[: len(self._open_components)]:
                self._open_components.pop()
                os.close(self._fds.pop())
            for name in components[len(self._open_components) :]:
                self._fds.append(open_component(name, self._fds[-1], require_directory=True))
                self._open_components.append(name)
            self._open_path = path
        return self._fds[-1]

    def resolve_parent(self, path: str) -> tuple[int, str]:
        """Return the descriptor of the parent of `path`, and its last component."""
        parent, _, name = path.rpartition("/")
        return self.get_directory_fd(parent), name or "."

    def lstat(self, path: str) -> os.stat_result | None:
        """Return None if `path` does not exist, or if a parent is a file or a symlink."""
        try:
            parent_fd, name = self.resolve_parent(path)
            return os.lstat(name, dir_fd=parent_fd)
        except OSError as error:
            if error.errno not in PATH_MISSING_ERRNOS:
                raise
            return None

    def is_directory(self, path: str) -> bool:
        status = self.lstat(path)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def open_file(self, path: str) -> tuple[int, os.stat_result]:
        """Open a regular file for reading. The caller closes the descriptor."""
        parent_fd, name = self.resolve_parent(path)
        return verify_regular_fd(
            os.open(name, os.O_RDONLY | SAFE_OPEN_FLAGS, dir_fd=parent_fd), path
        )

    def read_symlink(self, path: str) -> bytes:
        parent_fd, name = self.resolve_parent(path)
        return os.fsencode(os.readlink(name, dir_fd=parent_fd))

    def list_directory(self, path: str) -> list[str]:
        fd = os.open(".", os.O_RDONLY, dir_fd=self.get_directory_fd(path))
        try:
            return os.listdir(fd)
        finally:
            os.close(fd)

    def set_directory_mode(self, path: str, mode: int) -> None:
        fd = os.open(".", os.O_RDONLY, dir_fd=self.get_directory_fd(path))
        try:
            set_mode(fd, mode)
        finally:
            os.close(fd)

    def rename(self, source: str, destination: str) -> None:
        parent_fd, name = self.resolve_parent(source)
        source_parent_fd = os.dup(parent_fd)
        try:
            parent_fd, new_name = self.resolve_parent(destination)
            os.rename(name, new_name, src_dir_fd=source_parent_fd, dst_dir_fd=parent_fd)
        finally:
            os.close(source_parent_fd)

    def remove_entry(self, path: str, *, is_directory: bool) -> None:
        """Remove a file, a symlink or an empty directory."""
        parent_fd, name = self.resolve_parent(path)
        (os.rmdir if is_directory else os.unlink)(name, dir_fd=parent_fd)

    def remove_tree(self, path: str) -> None:
        """Remove `path` and everything below it."""
        parent_fd, name = self.resolve_parent(path)
        remove_tree(name, dir_fd=parent_fd)


def set_mode(fd: int, mode: int) -> None:
    with suppress(PermissionError):  # Some file systems do not support modes.
        set_original_mode(fd, mode)


def list_path_prefixes(path: str) -> list[str]:
    """Return the parents of the relative `path`, topmost first, and then `path` itself."""
    components = path.split("/")
    return ["/".join(components[:count]) for count in range(1, len(components) + 1)]

"""Directories of the host that a container mounts.

The daemon follows symlinks as root, so each path in one is checked before it is bind-mounted.
"""

import os
import stat
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import NamedTuple


class EntryType(Enum):
    MISSING = auto()
    SYMLINK = auto()
    DIRECTORY = auto()
    FILE = auto()


class MountSource(NamedTuple):
    path: str
    is_directory: bool


class _StatSignature(NamedTuple):
    inode: int
    ctime_ns: int


class HostDirectory:
    """The directory `source` of the host, mounted at `target` in the container."""

    def __init__(self, target: str, source: str) -> None:
        self.target, self.source = target, source
        self._entry_types: dict[str, EntryType] = {}
        self._signatures = {source: _read_stat_signature(source)}

    def get_container_path(self, source_path: str) -> str:
        """Return the container's path for `source_path`, which must be within `source`."""
        return self.target + source_path[len(self.source) :]

    def find_source(self, container_path: str) -> MountSource | None:
        """Return the mount source, or None if the path is missing or has a symlink component."""
        suffix = ""
        entry_type = EntryType.DIRECTORY
        for name in PurePosixPath(container_path).relative_to(self.target).parts:
            if entry_type is not EntryType.DIRECTORY:
                return None
            suffix += f"/{name}"
            if suffix not in self._entry_types:
                self._entry_types[suffix] = self._read_entry_type(suffix)
            entry_type = self._entry_types[suffix]
        if entry_type in (EntryType.MISSING, EntryType.SYMLINK):
            return None
        return MountSource(self.source + suffix, entry_type is EntryType.DIRECTORY)

    def _read_entry_type(self, suffix: str) -> EntryType:
        """Return the type of `source + suffix`, without following a final symlink."""
        path = self.source + suffix
        self._signatures[path] = _read_stat_signature(path)
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            return EntryType.MISSING
        if stat.S_ISLNK(mode):
            return EntryType.SYMLINK
        return EntryType.DIRECTORY if stat.S_ISDIR(mode) else EntryType.FILE

    def find_replaced_path(self) -> str | None:
        """Return a path that another process or sandbox may have replaced since it was checked.

        A rename changes the ctime of both the entry and its parent, even if it is undone.
        """
        changed_paths = {
            path
            for path, signature in self._signatures.items()
            if _read_stat_signature(path) != signature
        }
        return next(
            (path for path in changed_paths if os.path.dirname(path) in changed_paths), None
        )


def _read_stat_signature(path: str) -> _StatSignature | None:
    try:
        path_stat = os.lstat(path)
    except OSError:
        return None
    return _StatSignature(path_stat.st_ino, path_stat.st_ctime_ns)

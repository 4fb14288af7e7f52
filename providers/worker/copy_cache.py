"""The copies that closed sandboxes left in the target, so that the next one transfers less.

An entry is a directory that is named after its key. It is stored and claimed by one `rename`, so
two sandboxes never share a copy. Nothing in it is trusted: the host resets it before use.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time

from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.protocol.messages.supervisor import (
    MAX_CACHE_AGE,
    CacheEntryMessage,
)
from seamkit.providers.worker import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

ENTRY_VERSION = 1
MAX_TOTAL_SIZE = 8 << 30
MAX_DISK_FRACTION = 0.1
"""The cache is also limited to this fraction of its file system."""

LARGE_TREE_ENTRY_COUNT = 500
LARGE_TREE_SIZE = 16 << 20
"""A tree below both limits is copied or removed within milliseconds, so it is not cached."""

_TRASH_PREFIX = "trash-"


class CopyCache:
    def __init__(self, path: str) -> None:
        self.path = path

    def claim_copy(self, key: str, copy_path: str, state_path: str) -> str | None:
        """Replace the empty directory `copy_path` with the cached copy, and return its id."""
        entry_path = state_path + "/cache-entry"
        with contextlib.suppress(OSError, ValueError, KeyError):
            os.rename(f"{self.path}/{key}", entry_path)
            record = _read_record(entry_path)
            if os.lstat(entry_path + "/workspace").st_uid == os.lstat(copy_path).st_uid:
                os.rename(entry_path + "/workspace", copy_path)
                return str(record["cache_id"])
        return None

    def store_copy(
        self, entry: CacheEntryMessage, copy_path: str, state_path: str, host_directory: str | None
    ) -> bool:
        """Move `copy_path` into the cache, and return whether that succeeded.

        With `host_directory`, the entry is evicted once that directory no longer exists.
        """
        entry_path = state_path + "/new-cache-entry"
        record = {
            "version": ENTRY_VERSION,
            "cache_id": entry["cache_id"],
            "host_directory": host_directory,
        }
        with contextlib.suppress(OSError):
            os.mkdir(entry_path, 0o700)
            with open(entry_path + "/entry.json", "x") as file:
                json.dump(record, file)
            os.chmod(copy_path, 0o700)
            os.rename(copy_path, entry_path + "/workspace")
            self.move_to_trash(f"{self.path}/{entry['key']}")
            os.rename(entry_path, f"{self.path}/{entry['key']}")
            return True
        return False

    def move_to_trash(self, path: str) -> None:
        """Move `path` to where `collect_garbage` removes it. A failure leaves it where it is."""
        with contextlib.suppress(OSError):
            os.rename(path, f"{self.path}/{_TRASH_PREFIX}{os.urandom(8).hex()}")

    def discard_entries(self, keys: Iterable[str]) -> None:
        for key in set(keys).intersection(os.listdir(self.path)):
            self.move_to_trash(f"{self.path}/{key}")

    def collect_garbage(self) -> None:
        """Evict the stale entries and the least recently used ones, and empty the trash."""
        file_system = os.statvfs(self.path)
        disk_size = file_system.f_blocks * file_system.f_frsize
        free_size = min(MAX_TOTAL_SIZE, disk_size * MAX_DISK_FRACTION)
        for stored_at, path in sorted(self._iterate_entries(), reverse=True):
            with contextlib.suppress(FileNotFoundError):  # Another worker has claimed it.
                size = _get_entry_size(path)
                if size > free_size or _is_stale(path, stored_at):
                    self.move_to_trash(path)
                else:
                    free_size -= size
        for name in os.listdir(self.path):
            if name.startswith(_TRASH_PREFIX):
                remove_tree(f"{self.path}/{name}", force=True)

    def start_garbage_collection(self) -> None:
        """Run `collect_garbage` in a process that outlives the worker and its link."""

        def collect_in_background() -> None:
            processes.close_fds_except()
            null_fd = os.open(os.devnull, os.O_RDWR)
            for fd in range(3):
                os.dup2(null_fd, fd)
            os.chdir("/")
            os.setsid()
            os.nice(19)
            processes.run_in_child(self.collect_garbage)

        with contextlib.suppress(OSError):
            os.waitpid(processes.run_in_child(collect_in_background), 0)

    def _iterate_entries(self) -> Iterator[tuple[float, str]]:
        """Yield the time at which each entry was stored, and its path."""
        for name in os.listdir(self.path):
            if not name.startswith(_TRASH_PREFIX):
                with contextlib.suppress(OSError):
                    yield os.stat(f"{self.path}/{name}/entry.json").st_mtime, f"{self.path}/{name}"


def open_copy_cache(parent_directory: str) -> CopyCache | None:
    """Return this user's cache, or None if its directory is not private to this user."""
    path = f"{os.path.realpath(parent_directory)}/seamkit-cache-{os.geteuid()}"
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        status = os.lstat(path)
        if status.st_uid == os.geteuid() and status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
            return CopyCache(path)
    return None


def is_large_tree(path: str) -> bool:
    """Its cost is bounded, since it stops at the first limit that is reached."""
    total_size = 0
    for entry_count, size in enumerate(_iterate_sizes(path), 1):
        total_size += size
        if entry_count >= LARGE_TREE_ENTRY_COUNT or total_size >= LARGE_TREE_SIZE:
            return True
    return False


def _read_record(entry_path: str) -> dict[str, str | None]:
    with open(entry_path + "/entry.json") as file:
        record: dict[str, str | None] = json.load(file)
    if str(record["version"]) != str(ENTRY_VERSION):
        raise ValueError(f"the cache entry {entry_path} has another version")
    return record


def _is_stale(entry_path: str, stored_at: float) -> bool:
    with contextlib.suppress(ValueError, KeyError):  # An unknown format expires by age only.
        host_directory = _read_record(entry_path)["host_directory"]
        if host_directory and not os.path.isdir(host_directory):
            return True
    return stored_at + MAX_CACHE_AGE < time.time()


def _get_entry_size(entry_path: str) -> int:
    """Return the entry's disk usage in bytes. It is measured once, and then read from `size`."""
    with contextlib.suppress(OSError, ValueError), open(entry_path + "/size") as file:
        return int(file.read())
    # Through a descriptor, so that the size is not written to an entry that replaces this one.
    fd = os.open(entry_path, os.O_RDONLY)
    try:
        size = sum(_iterate_sizes(entry_path))
        with open(os.open("size", os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=fd), "w") as file:
            file.write(str(size))
    finally:
        os.close(fd)
    return size


def _iterate_sizes(root: str) -> Iterator[int]:
    """Yield the disk usage of each entry below `root`. Symlinks are not followed."""
    directories = [root]
    while directories:
        with contextlib.suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                yield entry.stat(follow_symlinks=False).st_blocks * 512
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)

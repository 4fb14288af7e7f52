"""Finding the paths that may have changed since a checkpoint's scan, without keeping state.

Paths are grouped into buckets by their parent directory. The caller passes the bucket checksums
of its previous scan, and receives only the rows of the buckets that differ.

Each row has a stat signature: one of the two constants below, or a file's as `stat_signatures`
defines it.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import time
import zlib

from seamkit.providers.portable.archive.content_versions import compute_digest
from seamkit.providers.portable.archive.extractor import TEMPORARY_NAME_PATTERN
from seamkit.providers.portable.archive.records import MAX_DEPTH, MAX_PATH_LENGTH, is_within_limits
from seamkit.providers.portable.archive.stat_signatures import make_signature
from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.git.gitignore import IgnoreRules
from seamkit.providers.portable.git.tracked import read_tracked_paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence

    ScanRow = tuple[str, str, int, bool]
    """`(path, stat_signature, size, is_ignored)`. A plain tuple, since there is one per file."""

BUCKET_COUNT = 256
DIRECTORY_SIGNATURE = "directory"
UNSCANNED_SIGNATURE = "unknown"
"""The path is unreadable, or is a directory that the scan did not enter."""


class ScanResult:
    """The inode of the root, the checksum of every bucket, and the rows of the changed buckets."""

    def __init__(self, root_inode: int, checksums: list[str], rows: list[ScanRow]) -> None:
        self.root_inode = root_inode
        self.checksums = checksums
        self.rows = rows


def get_bucket_index(path: str) -> int:
    return zlib.crc32(os.fsencode(path.rpartition("/")[0])) % BUCKET_COUNT


def is_modified_before(stat_signature: str, time_ns: int) -> bool:
    """Return whether `stat_signature` is that of a file whose mtime precedes `time_ns`."""
    mtime_match = re.match(r"-?[0-9]{1,30}(?= )", stat_signature)
    return bool(mtime_match and int(mtime_match[0]) < time_ns)


def scan_tree(
    root: str,
    previous_checksums: Sequence[str],
    *,
    use_gitignore: bool,
    included_directories: Container[str] = (),
    check_cancelled: Callable[[], object] = lambda: None,
) -> ScanResult:
    """Scan the directory `root`.

    Args:
        use_gitignore: Mark git-ignored paths, and do not enter git-ignored directories.
        included_directories: The git-ignored directories to enter regardless.
        check_cancelled: Called for each directory. It may raise to stop the scan.
    """
    status = os.lstat(root)
    is_deleted = not status.st_nlink  # A deleted directory can still be mounted.
    if is_deleted or not stat.S_ISDIR(status.st_mode):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), root)
    scanner = _Scanner(root, use_gitignore, included_directories, check_cancelled)
    scanner.scan_directory(root, is_ignored=False)
    buckets: list[list[ScanRow]] = [[] for _ in range(BUCKET_COUNT)]
    for path, row in scanner.rows.items():
        buckets[get_bucket_index(path)].append(row)
    checksums = [compute_digest([ascii(rows).encode()])[:16] if rows else "" for rows in buckets]
    changed_rows = [
        row
        for index in range(BUCKET_COUNT)
        if checksums[index] != previous_checksums[index]
        for row in buckets[index]
    ]
    return ScanResult(status.st_ino, checksums, changed_rows)


class _Scanner:
    """Collects `rows` by relative path. The `absolute_path` of a directory ends in "/"."""

    def __init__(
        self,
        root: str,
        use_gitignore: bool,
        included_directories: Container[str],
        check_cancelled: Callable[[], object],
    ) -> None:
        self.rows: dict[str, ScanRow] = {}
        self._root = root
        self._prefix_length = len(root.rstrip("/")) + 1
        self._use_gitignore = use_gitignore
        self._included_directories = included_directories
        self._check_cancelled = check_cancelled
        self._tracked_by_directory: dict[str, tuple[int, Container[str]]] = {}
        self._start_time_ns = time.time_ns()
        self._match_temporary_name = re.compile(TEMPORARY_NAME_PATTERN).fullmatch

    def scan_directory(self, directory: str, is_ignored: bool) -> None:
        members = walk_tree(
            directory,
            is_hidden=lambda _: False,
            on_skipped=lambda path: self._add_row(path, UNSCANNED_SIGNATURE, 0, is_ignored),
            ignore_rules=IgnoreRules() if self._use_gitignore and not is_ignored else None,
            on_ignored=self._add_ignored_path,
            include_filter=self._filter_path,
        )
        for absolute_path, _ in members:
            self._add_path(absolute_path, is_ignored)

    def _filter_path(self, absolute_path: str) -> bool:
        """Return whether to scan the path. An excluded path may leave an unscanned row."""
        path = absolute_path[self._prefix_length :].rstrip("/")
        if self._match_temporary_name(path, path.rfind("/") + 1):
            return False
        may_exceed_limits = path.count("/") >= MAX_DEPTH or len(path) > MAX_PATH_LENGTH // 4
        if may_exceed_limits and not is_within_limits(path):
            parent = path.rpartition("/")[0]
            _, _, _, is_parent_ignored = self.rows[parent]
            self.rows[parent] = (parent, UNSCANNED_SIGNATURE, 0, is_parent_ignored)
            return False
        if path == ".git" or path.endswith("/.git"):  # Only its existence is reported.
            self.rows[path] = (path, UNSCANNED_SIGNATURE, 0, True)
            return False
        return True

    def _add_ignored_path(self, absolute_path: str) -> None:
        if absolute_path[-1] != "/":
            self._add_path(absolute_path, is_ignored=True)
            return
        path = absolute_path[self._prefix_length : -1]
        if path in self._included_directories or self._is_tracked(path):
            self._add_path(absolute_path, is_ignored=True)
            try:
                self.scan_directory(absolute_path[:-1], is_ignored=True)
            except OSError:
                self._add_row(absolute_path, UNSCANNED_SIGNATURE, 0, is_ignored=True)
        else:
            self._add_row(absolute_path, UNSCANNED_SIGNATURE, 0, is_ignored=True)

    def _add_path(self, absolute_path: str, is_ignored: bool) -> None:
        if absolute_path[-1] == "/":
            self._check_cancelled()
            self._add_row(absolute_path, DIRECTORY_SIGNATURE, 0, is_ignored)
            return
        try:
            status = os.lstat(absolute_path)
        except FileNotFoundError:
            return
        except OSError:
            self._add_row(absolute_path, UNSCANNED_SIGNATURE, 0, is_ignored)
            return
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            stat_signature = make_signature(status, self._start_time_ns)
            self._add_row(absolute_path, stat_signature, status.st_size, is_ignored)

    def _add_row(
        self, absolute_path: str, stat_signature: str, size: int, is_ignored: bool
    ) -> None:
        path = absolute_path[self._prefix_length :].rstrip("/")
        self.rows[path] = (path, stat_signature, size, is_ignored and not self._is_tracked(path))

    def _is_tracked(self, path: str) -> bool:
        prefix_length, tracked = self._find_tracked_paths(path.rpartition("/")[0])
        return path[prefix_length:] in tracked

    def _find_tracked_paths(self, directory: str) -> tuple[int, Container[str]]:
        """Return the length of the nearest repository's path prefix, and the paths it tracks."""
        cache = self._tracked_by_directory
        if directory not in cache:
            absolute_path = os.path.join(self._root, directory) if directory else self._root
            if directory and not os.path.lexists(f"{absolute_path}/.git"):
                cache[directory] = self._find_tracked_paths(directory.rpartition("/")[0])
            else:
                cache[directory] = (
                    len(directory) + bool(directory),
                    read_tracked_paths(absolute_path),
                )
        return cache[directory]

"""The cached state of one replica. A file is hashed again only if its stat signature changes."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
)
from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.archive.scanner import (
    BUCKET_COUNT,
    DIRECTORY_SIGNATURE,
    UNSCANNED_SIGNATURE,
    ScanResult,
    get_bucket_index,
)
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.replica import Replica

_HIDDEN_SIGNATURE = "hidden"
_INVALID_CHECKSUM = "invalid"


class _Entry(NamedTuple):
    stat_signature: str
    size: int
    is_ignored: bool


class _CacheLookup(NamedTuple):
    versions: dict[str, str]
    stale_signatures: dict[str, str]
    """The stat signature of each path whose version must be read."""
    unreadable_paths: list[str]


type _Bucket = dict[str, _Entry]

_HIDDEN_ENTRY = _Entry(_HIDDEN_SIGNATURE, size=0, is_ignored=False)


class ReplicaIndex:
    """The paths of `replica` as of the last `scan`.

    A path for which `is_hidden(path, is_directory)` is true is never read. A git-ignored path is
    entered or read only if it is in the `included_paths` that the caller passes.
    """

    def __init__(self, replica: Replica, is_hidden: Callable[[str, bool], bool]) -> None:
        self.replica = replica
        self.root_inode = 0
        self.generation = 0
        """Incremented by each scan that finds a change."""
        self.unreadable_paths: list[str] = []
        """The paths that the last `read_versions` failed to read."""
        self._is_hidden = is_hidden
        self._checksums = [""] * BUCKET_COUNT
        self._buckets: list[_Bucket] = [{} for _ in range(BUCKET_COUNT)]
        self._unscanned_ignored_paths: set[str] = set()
        self._included_directories: set[str] = set()
        self._version_cache: dict[str, tuple[str, str]] = {}  # path: (stat_signature, version)

    async def scan(self, included_paths: Container[str] = ()) -> None:
        """Update the index. The scan repeats while it finds ignored directories to include."""
        while True:
            candidates = self._included_directories | self._unscanned_ignored_paths
            self._included_directories = {path for path in candidates if path in included_paths}
            result = await self.replica.scan(self._checksums, self._included_directories)
            self.root_inode = result.root_inode
            if result.checksums != self._checksums:
                self._buckets, self._unscanned_ignored_paths = await run_host_io(
                    self._merge_scan_result, result
                )
                self._checksums = result.checksums
                self.generation += 1
            remaining_paths = self._unscanned_ignored_paths - self._included_directories
            if not any(path in included_paths for path in remaining_paths):
                return

    def invalidate_checksums(self) -> None:
        """Make the next scan evaluate `is_hidden` for every path again."""
        self._checksums = [_INVALID_CHECKSUM] * BUCKET_COUNT

    async def read_versions(self, included_paths: Container[str] = ()) -> dict[str, str]:
        """Return the version of every path. It is unknown for a hidden or an excluded path."""
        lookup = await run_host_io(self._look_up_versions, included_paths)
        versions, self.unreadable_paths = lookup.versions, lookup.unreadable_paths
        stale_signatures = lookup.stale_signatures
        for path, version in (await self.replica.read_versions(list(stale_signatures))).items():
            if version == ABSENT_VERSION:
                # It may have been renamed to a path that the scan missed, so it is not a deletion.
                versions[path] = UNKNOWN_VERSION
                continue
            versions[path] = version
            if version == UNKNOWN_VERSION:
                self.unreadable_paths.append(path)
            else:
                self._version_cache[path] = stale_signatures[path], version
        return versions

    def list_repositories(self) -> list[str]:
        """Return the directories that contain a `.git`."""
        split_paths = map(os.path.split, self._unscanned_ignored_paths)
        return [directory for directory, name in split_paths if name == ".git"]

    def get_stat_signature(self, path: str) -> str:
        """Return "" if the last scan did not find `path`."""
        entry = self._get_entry(path)
        return entry.stat_signature if entry else ""

    def get_stat_signatures(self) -> dict[str, str]:
        """Return the stat signature of each path that is neither hidden nor git-ignored."""
        return {
            path: entry.stat_signature
            for path, entry in self._iterate_entries()
            if not entry.is_ignored and entry.stat_signature != _HIDDEN_SIGNATURE
        }

    def get_total_size(self, paths: Iterable[str]) -> int:
        return sum(entry.size for entry in map(self._get_entry, paths) if entry)

    def is_ignored(self, path: str) -> bool:
        entry = self._get_entry(path)
        return bool(entry and entry.is_ignored)

    def has_ignored_paths(self) -> bool:
        return any(
            entry.is_ignored and os.path.basename(path) != ".git"
            for path, entry in self._iterate_entries()
        )

    def is_empty(self) -> bool:
        return all(path == ".git" for bucket in self._buckets for path in bucket)

    def _get_entry(self, path: str) -> _Entry | None:
        return self._buckets[get_bucket_index(path)].get(path)

    def _iterate_entries(self) -> Iterator[tuple[str, _Entry]]:
        return (item for bucket in self._buckets for item in bucket.items())

    def _merge_scan_result(self, result: ScanResult) -> tuple[list[_Bucket], set[str]]:
        """Return the new values of `_buckets` and `_unscanned_ignored_paths`."""
        changed_buckets: dict[int, _Bucket] = {
            index: {}
            for index in range(BUCKET_COUNT)
            if result.checksums[index] != self._checksums[index]
        }
        for path, stat_signature, size, is_ignored in result.rows:
            may_be_directory = stat_signature in (DIRECTORY_SIGNATURE, UNSCANNED_SIGNATURE)
            if self._is_hidden(path, may_be_directory):
                entry = _HIDDEN_ENTRY
            else:
                entry = _Entry(stat_signature, size, is_ignored)
            changed_buckets.setdefault(get_bucket_index(path), {})[path] = entry
        buckets = [changed_buckets.get(index, bucket) for index, bucket in enumerate(self._buckets)]
        unscanned_paths = {
            path
            for path in self._unscanned_ignored_paths
            if get_bucket_index(path) not in changed_buckets
        }
        unscanned_paths.update(
            path
            for bucket in changed_buckets.values()
            for path, entry in bucket.items()
            if entry.is_ignored and entry.stat_signature == UNSCANNED_SIGNATURE
        )
        return buckets, unscanned_paths

    def _look_up_versions(self, included_paths: Container[str]) -> _CacheLookup:
        """Find the versions that need no I/O, and evict stale entries from the cache."""
        versions, stale_signatures, valid_cache, unreadable_paths = {}, {}, {}, []
        for bucket in self._buckets:
            for path, (stat_signature, _, is_ignored) in bucket.items():
                if stat_signature == UNSCANNED_SIGNATURE and not is_ignored:
                    unreadable_paths.append(path)
                if stat_signature in (UNSCANNED_SIGNATURE, _HIDDEN_SIGNATURE) or (
                    is_ignored and path not in included_paths
                ):
                    versions[path] = UNKNOWN_VERSION
                elif stat_signature == DIRECTORY_SIGNATURE:
                    versions[path] = DIRECTORY_VERSION
                elif (cached := self._version_cache.get(path)) and cached[0] == stat_signature:
                    _, versions[path] = valid_cache[path] = cached
                else:
                    stale_signatures[path] = stat_signature
        self._version_cache = valid_cache
        return _CacheLookup(versions, stale_signatures, unreadable_paths)


def diff_versions(
    old_versions: Mapping[str, str], new_versions: Mapping[str, str]
) -> dict[str, str]:
    """Return the new version of each changed path, sorted by path. Unknown paths are omitted."""
    changes = {
        path: version
        for path, version in new_versions.items()
        if version != UNKNOWN_VERSION and old_versions.get(path) != version
    }
    for path in old_versions.keys() - new_versions.keys():
        if not is_unknown_path(path, new_versions):
            changes[path] = ABSENT_VERSION
    return dict(sorted(changes.items()))


def is_unknown_path(path: str, versions: Mapping[str, str]) -> bool:
    """Return whether `path` or one of its parents has `UNKNOWN_VERSION`."""
    return any(versions.get(ancestor) == UNKNOWN_VERSION for ancestor in list_path_prefixes(path))

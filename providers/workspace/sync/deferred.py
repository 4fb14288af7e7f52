"""The queue of new git-ignored paths that are pulled in the background."""

from collections.abc import Iterable, Mapping
from itertools import islice

from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION, DIRECTORY_VERSION
from seamkit.providers.portable.archive.stat_signatures import get_size, get_unread_version
from seamkit.providers.workspace.replica import Replica
from seamkit.providers.workspace.sync.tracker import Differences

MAX_FOREGROUND_COUNT = 200
MAX_FOREGROUND_SIZE = 8 << 20
"""Git-ignored output within both limits is not deferred."""

MAX_BATCH_COUNT = 1000
MAX_BATCH_SIZE = 32 << 20


class DeferredQueue:
    def __init__(self, sandbox: Replica, base_versions: Mapping[str, str]) -> None:
        self._sandbox = sandbox
        self._base_versions = base_versions
        self._signatures: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._signatures)

    async def defer_ignored_paths(self, differences: Differences) -> None:
        """Move the new git-ignored paths from `differences` to the queue, if they are many.

        If a file is deleted, its content may survive only in a git-ignored one, as after
        `gzip -c a > ignored/a.gz; rm a`. The queue is then added to `differences` instead.
        """
        versions, signatures = differences.versions, differences.signatures
        if any(self._is_file_deletion(path, version) for path, version in versions.items()):
            self.add_all_to(differences)
            return
        new_paths = [path for path in versions if path not in self._base_versions]
        if not _is_large([signatures[path] for path in new_paths]):
            return
        ignored_paths = set(
            await self._sandbox.find_ignored_paths(
                [path + "/" * (versions[path] == DIRECTORY_VERSION) for path in new_paths]
            )
        )
        ignored_signatures = {path: signatures[path] for path in new_paths if path in ignored_paths}
        if _is_large(list(ignored_signatures.values())):
            self._signatures |= ignored_signatures
            for path in ignored_signatures:
                del versions[path]

    def add_all_to(self, differences: Differences) -> None:
        if self._signatures:
            self._add_paths(differences, self._signatures)

    def get_batch(self) -> Differences:
        """Return the oldest paths, which stay queued until `discard`."""
        paths, size = [], 0
        for path, signature in islice(self._signatures.items(), MAX_BATCH_COUNT):
            paths.append(path)
            size += get_size(signature)
            if size >= MAX_BATCH_SIZE:
                break
        differences = Differences()
        self._add_paths(differences, paths)
        return differences

    def discard(self, paths: Iterable[str]) -> None:
        if self._signatures:
            for path in paths:
                self._signatures.pop(path, None)

    def _add_paths(self, differences: Differences, paths: Iterable[str]) -> None:
        versions = differences.versions
        for path in list(paths):
            if path in self._base_versions:  # Both replicas created it.
                del self._signatures[path]
            elif path not in versions:
                differences.signatures[path] = self._signatures[path]
                versions[path] = get_unread_version(self._signatures[path])
        differences.versions = dict(sorted(versions.items()))
        differences.archive = b""

    def _is_file_deletion(self, path: str, version: str) -> bool:
        return version in (ABSENT_VERSION, DIRECTORY_VERSION) and (
            self._base_versions.get(path, DIRECTORY_VERSION) != DIRECTORY_VERSION
        )


def _is_large(signatures: list[str]) -> bool:
    return (
        len(signatures) > MAX_FOREGROUND_COUNT
        or sum(map(get_size, signatures)) > MAX_FOREGROUND_SIZE
    )

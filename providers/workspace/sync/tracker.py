"""Finding how the paths of a change set differ from their base versions, in one replica."""

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    MAX_FILE_SIZE,
    UNKNOWN_VERSION,
)
from seamkit.providers.portable.archive.extractor import TEMPORARY_NAME_PATTERN
from seamkit.providers.portable.archive.records import is_within_limits
from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.archive.stat_signatures import (
    ABSENT_SIGNATURE,
    get_attribute,
    get_size,
    get_unread_version,
    is_racy,
)
from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.workspace.host_io import run_host_io, run_scaled_io
from seamkit.providers.workspace.replica import Listing, PathState, Replica
from seamkit.providers.workspace.sync.journal import SyncJournal

_ABSENT_STATE = (ABSENT_SIGNATURE, ABSENT_VERSION)
_search_reserved_name = re.compile(rf"(?:^|/)(?:\.git|{TEMPORARY_NAME_PATTERN})(?:/|\Z)").search


@dataclass(slots=True)
class Differences:
    """How a replica differs from the base versions."""

    versions: dict[str, str] = field(default_factory=dict)
    """The new version of each changed path. That of a new file is an unread version."""
    attribute_paths: list[str] = field(default_factory=list)
    """The paths that have their base version, but another mtime or directory mode."""
    signatures: dict[str, str] = field(default_factory=dict)
    """The stat signature of each of the paths above, from before its content was read."""
    unreadable_paths: list[str] = field(default_factory=list)
    oversized_paths: list[str] = field(default_factory=list)
    """The files that exceed `MAX_FILE_SIZE`."""
    archive: bytes = b""
    """The content of the paths in `versions`, if it arrived with them."""


class PathScope:
    """The paths that are synchronized as files: not git's, not temporary and not mounted."""

    def __init__(self, excluded_paths: Iterable[str]) -> None:
        self.excluded_paths: frozenset[str] = frozenset()
        self.exclude_paths(excluded_paths)

    def exclude_paths(self, paths: Iterable[str]) -> None:
        self.excluded_paths = self.excluded_paths.union(paths)
        self._excluded_prefixes = tuple(f"{path}/" for path in self.excluded_paths)

    def __contains__(self, path: str) -> bool:
        if (".git" in path or ".seamkit-" in path) and _search_reserved_name(path):
            return False
        return path not in self.excluded_paths and not path.startswith(self._excluded_prefixes)


class ReplicaTracker:
    """Compares `replica` with the base versions in `journal`.

    Args:
        list_subtrees: Lists `replica`.
        check_root: Awaited with the inode of the root after each inspection.
        is_host: The sandbox's content is requested together with its state. Its files are hashed
            whenever an event names them, because a write through `mmap` can leave the stat
            signature unchanged. A directory mode that was never compared is taken from the host.
    """

    def __init__(
        self,
        replica: Replica,
        journal: SyncJournal,
        scope: PathScope,
        list_subtrees: Callable[[Collection[str]], Awaitable[Listing]],
        check_root: Callable[[int], Awaitable[None]] | None = None,
        *,
        is_host: bool,
    ) -> None:
        self.replica = replica
        self.signatures: dict[str, str] = {}
        """A stat signature that each path had while it had its base version."""
        self.pending_changes = ChangeSet()
        """The changes that remain to be examined."""
        self.repositories: set[str] = set()
        """The directories in which a `.git` was seen."""
        self.is_clock_ahead = False
        self._journal = journal
        self._scope = scope
        self._list_subtrees = list_subtrees
        self._check_root = check_root
        self._is_host = is_host

    async def find_differences(self, changes: ChangeSet) -> Differences:
        """Examine the paths in `changes`. One call to the replica suffices for entries."""
        change_count = len(changes.entries) + len(changes.subtrees)
        known_states, subtrees = await run_scaled_io(change_count, self._select_paths, changes)
        states: dict[str, PathState] = {}
        archive = b""
        if known_states:
            root_inode, states, archive = await self.replica.inspect_paths(
                known_states, includes_content=not self._is_host and not subtrees
            )
            if self._check_root:
                await self._check_root(root_inode)
            subtrees.update(self._find_new_directories(states, changes.entries))
        if subtrees:
            archive = b""
            await self._scan_subtrees(_remove_nested_paths(subtrees), states)
        removes_tree = any(self._is_directory_gone(path, state) for path, state in states.items())
        if removes_tree:
            await run_host_io(self._add_removed_descendants, states)
        differences = await run_scaled_io(len(states), self._compare_states, states)
        differences.archive = archive
        return differences

    def get_known_states(self, paths: Iterable[str]) -> dict[str, PathState]:
        get_signature, get_version = self.signatures.get, self._journal.base_versions.get
        return {
            path: (get_signature(path, ABSENT_SIGNATURE), get_version(path, ABSENT_VERSION))
            for path in paths
        }

    async def refresh_racy_signatures(self) -> None:
        """Hash the files whose recorded signatures are racy, and record their current ones."""
        known_states = self.get_known_states(
            sorted(path for path, signature in self.signatures.items() if is_racy(signature))
        )
        if known_states:
            for path, state in (await self.replica.inspect_paths(known_states)).states.items():
                if state[1] == known_states[path][1]:
                    self.signatures[path] = state[0]

    def record_repositories(self, paths: Iterable[str]) -> None:
        for path in paths:
            if ".git" in path:
                directory, separator, _ = f"/{path}/".partition("/.git/")
                if separator and directory[1:] in self._scope:
                    self.repositories.add(directory[1:])

    def _select_paths(self, changes: ChangeSet) -> tuple[dict[str, PathState], set[str]]:
        """Return the entries to inspect, with the parents that are new, and the subtrees."""
        self.record_repositories(changes.entries | changes.subtrees)
        entries = {path for path in changes.entries if path and self._is_tracked(path)}
        subtrees = set(filter(self._is_tracked, changes.subtrees))
        base_versions = self._journal.base_versions
        new_parents = {
            ancestor
            for parent in {path.rpartition("/")[0] for path in entries | subtrees} - {ROOT}
            for ancestor in list_path_prefixes(parent)
            if base_versions.get(ancestor) != DIRECTORY_VERSION
        }
        known_states = self.get_known_states(sorted(entries | new_parents))
        if not self._is_host:
            for path in entries:
                known_states[path] = ABSENT_SIGNATURE, known_states[path][1]
        return known_states, subtrees

    def _is_tracked(self, path: str) -> bool:
        return path in self._scope and is_within_limits(path)

    def _find_new_directories(
        self, states: Mapping[str, PathState], entries: Collection[str]
    ) -> list[str]:
        """Return the directories that may have members which no event has named."""
        return [
            path
            for path, (_, version) in states.items()
            if version == DIRECTORY_VERSION
            and path in entries
            and (
                self._journal.base_versions.get(path) != DIRECTORY_VERSION
                or path not in self.signatures
            )
        ]

    async def _scan_subtrees(self, subtrees: list[str], states: dict[str, PathState]) -> None:
        """Add the paths in `subtrees` whose signatures changed to `states`."""
        listing = await self._list_subtrees(subtrees)
        stale_paths = await run_host_io(self._merge_listing, subtrees, listing.signatures, states)
        if stale_paths:
            states |= (await self.replica.inspect_paths(self.get_known_states(stale_paths))).states

    def _merge_listing(
        self, subtrees: list[str], signatures: Mapping[str, str], states: dict[str, PathState]
    ) -> list[str]:
        """Update `states`, and return the files that must be hashed to be compared."""
        base_versions, get_signature = self._journal.base_versions, self.signatures.get
        changed_paths = [path for path, new in signatures.items() if new != get_signature(path)]
        self.record_repositories(changed_paths)
        stale_paths, unknown_paths = [], set()
        for path in filter(self._scope.__contains__, changed_paths):
            signature = signatures[path]
            version = get_unread_version(signature)
            if version == UNKNOWN_VERSION:
                unknown_paths.add(path)
            if ":" not in version or ":" not in base_versions.get(path, ABSENT_VERSION):
                states[path] = signature, version
            elif states.get(path, _ABSENT_STATE)[0] != signature:
                stale_paths.append(path)
        for subtree in subtrees:
            for path in (subtree, *self._journal.list_descendants(subtree)):
                if path in signatures or path not in base_versions or path not in self._scope:
                    continue
                if not unknown_paths or unknown_paths.isdisjoint(list_path_prefixes(path)):
                    states[path] = _ABSENT_STATE
        return stale_paths

    def _is_directory_gone(self, path: str, state: PathState) -> bool:
        return (
            state[1] not in (DIRECTORY_VERSION, UNKNOWN_VERSION)
            and self._journal.base_versions.get(path) == DIRECTORY_VERSION
        )

    def _add_removed_descendants(self, states: dict[str, PathState]) -> None:
        directories = {
            path for path, state in states.items() if self._is_directory_gone(path, state)
        }
        for directory in _remove_nested_paths(directories):
            for path in filter(self._scope.__contains__, self._journal.list_descendants(directory)):
                states.setdefault(path, _ABSENT_STATE)

    def _compare_states(self, states: Mapping[str, PathState]) -> Differences:
        """Return the differences, and record the signatures of the unchanged paths."""
        differences = Differences()
        for path in sorted(states):
            signature, version = states[path]
            if get_size(signature) > MAX_FILE_SIZE:
                differences.oversized_paths.append(path)
            elif version == UNKNOWN_VERSION:
                differences.unreadable_paths.append(path)
                if (
                    path in self.signatures
                    and self._journal.base_versions[path] == DIRECTORY_VERSION
                ):
                    del self.signatures[path]  # It is listed again when it becomes readable.
            elif version != self._journal.base_versions.get(path, ABSENT_VERSION):
                differences.versions[path] = version
                differences.signatures[path] = signature
            elif version == ABSENT_VERSION:
                continue
            elif self._has_new_attribute(path, signature, version):
                differences.attribute_paths.append(path)
                differences.signatures[path] = signature
            else:
                self.signatures[path] = signature
        return differences

    def _has_new_attribute(self, path: str, signature: str, version: str) -> bool:
        attribute = get_attribute(signature)
        if attribute is None:
            return False
        if path not in self.signatures:
            return self._is_host and version == DIRECTORY_VERSION
        return attribute != get_attribute(self.signatures[path])


def _remove_nested_paths(paths: set[str]) -> list[str]:
    if ROOT in paths:
        return [ROOT]
    return sorted(path for path in paths if paths.isdisjoint(list_path_prefixes(path)[:-1]))

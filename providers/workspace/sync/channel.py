"""Applying one replica's differences to the other, with a journal record before and after."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from seamkit.providers.portable.archive.conditional_extractor import ApplyResult, VersionChanges
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
)
from seamkit.providers.portable.archive.stat_signatures import (
    get_attribute,
    get_size,
    is_unmodified_copy,
    mark_racy,
)
from seamkit.providers.workspace.host_io import (
    MAX_DIRECT_ITEM_COUNT,
    run_host_io,
    run_scaled_io,
)
from seamkit.providers.workspace.progress import ProgressBar
from seamkit.providers.workspace.replica import Archive, Replica
from seamkit.providers.workspace.sync.journal import SyncJournal
from seamkit.providers.workspace.sync.tracker import ReplicaTracker


class Classification(NamedTuple):
    applicable: dict[str, str]
    """The destination has the base version."""
    conflicting: dict[str, str]
    """The destination has neither the base version nor the new version."""


class TransferChannel:
    """One direction of the sync.

    A `changes` mapping has the new version of each path, `ABSENT_VERSION` for a deletion, and a
    `signatures` mapping has their stat signatures in the source.
    """

    def __init__(
        self, source: ReplicaTracker, destination: ReplicaTracker, journal: SyncJournal
    ) -> None:
        self._source = source
        self._destination = destination
        self._journal = journal

    async def classify_changes(
        self, changes: Mapping[str, str], signatures: Mapping[str, str]
    ) -> Classification:
        """Compare `changes` with the destination. Record those that it already has as synced."""
        if not changes:
            return Classification({}, {})
        destination = self._destination.replica
        known_states = self._destination.get_known_states(changes)
        states = (await destination.inspect_paths(known_states)).states
        diverged_paths = [path for path in changes if states[path][1] != known_states[path][1]]
        if not diverged_paths:
            return Classification(dict(changes), {})
        destination_versions = await destination.read_versions(diverged_paths)
        source_versions = await self._source.replica.read_versions(
            [path for path in diverged_paths if ":" in changes[path]]
        )
        removed_paths = {path.casefold() for path, version in changes.items() if not version}
        applicable, conflicting, already_applied = dict(changes), {}, {}
        for path, destination_version in destination_versions.items():
            version = source_versions.get(path, changes[path])
            if version != destination_version or version == UNKNOWN_VERSION:
                conflicting[path] = applicable.pop(path)
            elif not version or path.casefold() not in removed_paths:
                # Otherwise only the case of a name changed, and a case-insensitive file system
                # finds the old file under the new name.
                already_applied[path] = version
                del applicable[path]
        await self.record_synced(already_applied, signatures)
        return Classification(applicable, conflicting)

    async def apply_changes(
        self,
        changes: Mapping[str, str],
        signatures: Mapping[str, str],
        archive: Archive,
        label: str | None,
    ) -> ApplyResult:
        """Apply each change whose path has the base version in the destination."""
        journal, destination = self._journal, self._destination
        # With the source's mtime, a replaced file could look older than what was built from it.
        preserves_mtimes = not destination.is_clock_ahead
        version_changes = VersionChanges(
            changes, journal.base_versions, preserves_mtimes=preserves_mtimes
        )
        await run_scaled_io(len(changes), journal.record_pending, destination.replica.name, changes)
        total_size = sum(get_size(signatures[path]) for path in changes) if label else None
        with ProgressBar(label, total_size) as progress:
            result = await destination.replica.apply_changes(version_changes, archive, progress)
        await self.record_synced(result.applied_versions, signatures)
        copied_signatures = {
            path: signatures[path]
            for path, version in result.applied_versions.items()
            if version and (preserves_mtimes or version == DIRECTORY_VERSION)
        }
        await self.record_copies(copied_signatures)
        return result

    async def apply_attributes(self, paths: Sequence[str], signatures: Mapping[str, str]) -> None:
        """Carry the mtimes or directory modes of `paths`, which have their base versions."""
        updates = [
            (path, self._journal.base_versions[path], attribute)
            for path in paths
            if (attribute := get_attribute(signatures[path])) is not None
        ]
        if updates:
            await self._destination.replica.set_attributes(updates)
        for path in paths:
            self._source.signatures[path] = signatures[path]
            self._destination.signatures[path] = mark_racy(signatures[path])

    async def record_synced(
        self, versions: Mapping[str, str], signatures: Mapping[str, str]
    ) -> None:
        """Make `versions`, which the source has, the base versions."""
        if not versions and not self._journal.pending_versions:
            return
        if self._journal.is_compaction_due:
            await run_host_io(self._record_synced, versions, signatures)
        else:
            await run_scaled_io(len(versions), self._record_synced, versions, signatures)

    async def record_copies(self, signatures: Mapping[str, str]) -> None:
        """Record the destination's signatures for the paths that were just written there.

        Those of a large transfer are read, so that its echo events cause no file to be hashed.
        """
        recorded_signatures = self._destination.signatures
        if len(signatures) <= MAX_DIRECT_ITEM_COUNT:
            for path, signature in signatures.items():
                recorded_signatures[path] = mark_racy(signature)
            return
        known_states = dict.fromkeys(signatures, ("", ABSENT_VERSION))
        states = (await self._destination.replica.inspect_paths(known_states)).states

        def record_signatures() -> None:
            for path, source_signature in signatures.items():
                signature = states[path][0]
                is_copy = is_unmodified_copy(signature, source_signature)
                recorded_signatures[path] = signature if is_copy else mark_racy(source_signature)

        await run_host_io(record_signatures)

    def _record_synced(self, versions: Mapping[str, str], signatures: Mapping[str, str]) -> None:
        for path in versions:
            self._source.signatures.pop(path, None)
            self._destination.signatures.pop(path, None)
        self._journal.record_synced(versions)
        for path, version in versions.items():
            if version and path in signatures:
                self._source.signatures[path] = signatures[path]


async def read_interrupted_versions(journal: SyncJournal, destination: Replica) -> dict[str, str]:
    """Return the base versions that the pending transfer to `destination` has changed."""
    versions = await destination.read_versions(list(journal.pending_versions))
    # A third version may derive from the base version or from the pending one. An unknown base
    # version makes the path a conflict, unless both replicas turn out to be equal.
    return {
        path: version if version == journal.pending_versions[path] else UNKNOWN_VERSION
        for path, version in versions.items()
        if version != journal.base_versions.get(path, ABSENT_VERSION)
    }

"""The three-way merge of the host's workspace and its copy, against the base versions.

A change is transferred only if the destination still has the base version. If both replicas
changed a path, the sandbox's version is saved on the host and becomes the base version. The host's
version is then an ordinary change, which is pushed at once.

A `changes` mapping has the new version of each changed path, `ABSENT_VERSION` for a deletion.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from pathlib import Path

from seamkit.capabilities.errors import SandboxLost
from seamkit.providers.portable.archive.conditional_extractor import ApplyResult
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    MAX_FILE_SIZE,
    UNKNOWN_VERSION,
    is_symlink_version,
)
from seamkit.providers.portable.archive.inspection import is_small_transfer
from seamkit.providers.portable.archive.packer import pack_unchanged_paths
from seamkit.providers.portable.archive.records import join_into_chunks, select_members
from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.archive.stat_signatures import get_size
from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.workspace.conflicts import save_conflict_copies
from seamkit.providers.workspace.host_io import (
    iterate_in_thread,
    run_concurrently,
    run_host_io,
    run_scaled_io,
    translate_host_errors,
)
from seamkit.providers.workspace.progress import ProgressBar
from seamkit.providers.workspace.replica import Archive, HostReplica, Listing, SandboxReplica
from seamkit.providers.workspace.report import Conflict, SyncReport
from seamkit.providers.workspace.sync.cache_index import load_index, save_index
from seamkit.providers.workspace.sync.channel import TransferChannel, read_interrupted_versions
from seamkit.providers.workspace.sync.deferred import DeferredQueue
from seamkit.providers.workspace.sync.filters import ChangeFilter
from seamkit.providers.workspace.sync.held import HeldChanges
from seamkit.providers.workspace.sync.journal import SyncJournal
from seamkit.providers.workspace.sync.reset import (
    check_free_space,
    check_workspace_size,
    plan_reset,
)
from seamkit.providers.workspace.sync.rules import SyncRules
from seamkit.providers.workspace.sync.skipped import SkippedPaths
from seamkit.providers.workspace.sync.tracker import Differences, PathScope, ReplicaTracker

type MountDirectories = Callable[[Iterable[tuple[str, int]], list[str]], Awaitable[list[str]]]
"""Takes the host's paths with their sizes, and its repositories. Returns what it has mounted."""

MAX_ATTEMPTS = 3
"""How often one call examines a path that keeps changing. The next call examines it again."""

MAX_CLOCK_OFFSET_NS = 1_000_000_000
"""A replica whose clock is further ahead gives replaced files its own time as their mtime."""

_OVERSIZED_REASON = f"it exceeds the limit of {MAX_FILE_SIZE >> 30} GiB for a file"


class ThreeWayMerger:
    """Not safe for concurrent use. A `label` parameter is the title of the progress bar.

    If a pull or a push raises, the next one in that direction includes its changes.

    Args:
        excluded_paths: The directories that are mounted in place, and never examined or changed.
    """

    def __init__(
        self,
        host: HostReplica,
        sandbox: SandboxReplica,
        rules: SyncRules,
        journal: SyncJournal,
        state_directory: Path,
        excluded_paths: Iterable[str] = (),
    ) -> None:
        self._host = host
        self._sandbox = sandbox
        self._rules = rules
        self._journal = journal
        self._state_directory = state_directory
        self._scope = scope = PathScope(excluded_paths)
        self._host_tracker = ReplicaTracker(host, journal, scope, self._list_host, is_host=True)
        self._sandbox_tracker = ReplicaTracker(
            sandbox, journal, scope, self._list_sandbox, self._check_root_inode, is_host=False
        )
        self._pull_channel = TransferChannel(self._sandbox_tracker, self._host_tracker, journal)
        self._push_channel = TransferChannel(self._host_tracker, self._sandbox_tracker, journal)
        self._filter = ChangeFilter(rules, scope, journal.base_versions)
        self._held_changes = HeldChanges(sandbox, state_directory)
        self._deferred = DeferredQueue(sandbox, journal.base_versions)
        self._skipped_pulls = SkippedPaths()
        self._skipped_pushes = SkippedPaths()
        self._blocked_paths: set[str] = set()
        """The host's changes that the sandbox rejected. A pull may resolve their conflicts."""
        self._is_push_scheduled = False

    @property
    def has_deferred_changes(self) -> bool:
        return bool(self._deferred)

    @property
    def skipped_paths(self) -> dict[str, str]:
        """The reason for each change that is currently not transferred."""
        return self._skipped_pushes.reasons | self._skipped_pulls.reasons

    def list_sandbox_repositories(self) -> list[str]:
        """Return the directories of the sandbox in which a pull has seen a `.git`."""
        return sorted(self._sandbox_tracker.repositories)

    def list_host_repositories(self) -> list[str]:
        """Return the directories of the host in which a push has seen a `.git`."""
        return sorted(self._host_tracker.repositories)

    async def initialize_copy(
        self,
        report: SyncReport,
        index_path: Path | None = None,
        label: str | None = None,
        *,
        can_mount: bool = False,
        mount_directories: MountDirectories | None = None,
    ) -> None:
        """Make the copy equal to the host's workspace, before any process uses it.

        Everything in the copy is removed, except files that the index at `index_path` shows to be
        the host's. `can_mount` says whether an error may recommend `provider.mount`.

        Raises:
            ProviderError: The workspace exceeds the size limit or the target's free space.
        """
        host_signatures, listing = await run_concurrently(
            lambda: self._list_pushable_paths(report), lambda: self._list_sandbox([ROOT])
        )
        sizes = ((path, get_size(signature)) for path, signature in host_signatures.items())
        if mount_directories and (
            mounted_paths := await mount_directories(sizes, self.list_host_repositories())
        ):
            self._scope.exclude_paths(mounted_paths)
            host_signatures = await run_host_io(self._filter.select_visible_paths, host_signatures)
        await run_host_io(check_workspace_size, host_signatures, can_mount)
        index = await run_host_io(load_index, index_path) if index_path else {}
        plan = await run_host_io(
            plan_reset, host_signatures, listing.signatures, index, self._scope.excluded_paths
        )
        check_free_space(plan, listing.free_size, can_mount)
        missing_signatures = plan.missing_signatures
        versions: dict[str, str] = {}
        records = pack_unchanged_paths(
            self._host.root, missing_signatures, self._filter.is_content_allowed, versions
        )
        if missing_signatures or plan.removed_paths:
            with ProgressBar(label, sum(map(get_size, missing_signatures.values()))) as progress:
                archive = iterate_in_thread(join_into_chunks(records))
                await self._sandbox.populate(plan.removed_paths, archive, progress)
        await self._push_channel.record_synced(plan.reused_versions | versions, host_signatures)
        self._sandbox_tracker.signatures.update(
            (path, listing.signatures[path]) for path in plan.reused_versions
        )
        await self._push_channel.record_copies({path: host_signatures[path] for path in versions})
        report.sent += sorted(versions)
        await self.push(ChangeSet(missing_signatures.keys() - versions.keys()), report)

    async def save_cache_index(self, index_path: Path) -> None:
        """Record which files a later `initialize_copy` can reuse. Call after the last pull."""
        host, sandbox = self._host_tracker, self._sandbox_tracker
        await run_concurrently(host.refresh_racy_signatures, sandbox.refresh_racy_signatures)
        await run_host_io(
            save_index, index_path, self._journal.base_versions, host.signatures, sandbox.signatures
        )

    async def record_initial_files(self) -> None:
        """Record a new sandbox's preexisting files. The host may have deleted them on purpose.

        Raises:
            ProviderError: The workspace exceeds the size limit or the target's free space.
        """
        host_signatures = await self._list_pushable_paths(SyncReport())
        await run_host_io(check_workspace_size, host_signatures, False)
        listing = await self._list_sandbox([ROOT])
        plan = await run_host_io(plan_reset, host_signatures, listing.signatures, {}, ())
        check_free_space(plan, listing.free_size, can_mount=False)
        self._skipped_pushes = SkippedPaths()
        signatures = await run_host_io(self._filter.select_visible_paths, listing.signatures)
        await run_host_io(self._journal.record_initial_signatures, signatures)

    async def refresh_symlink_rules(self) -> None:
        """Extend the rules to the targets of all the host's symlinks. A push does so by itself."""
        listing = await self._list_host([ROOT])
        await run_host_io(self._filter.update_listed_symlinks, listing.signatures)

    async def pull(
        self,
        changes: ChangeSet,
        report: SyncReport,
        label: str | None = None,
        *,
        defer_ignored: bool = False,
    ) -> None:
        """Transfer the sandbox's `changes` to the host.

        With `defer_ignored`, a large volume of new git-ignored files is left for `pull_deferred`.
        Without it, the files that earlier calls left are transferred too.
        """

        async def pull_once(changes: ChangeSet) -> None:
            self._skipped_pulls.start_examination(changes)
            differences = await self._sandbox_tracker.find_differences(changes)
            if defer_ignored:
                await self._deferred.defer_ignored_paths(differences)
            else:
                self._deferred.add_all_to(differences)
            await self._pull_differences(differences, report, label)

        await self._process_changes(self._sandbox_tracker, changes, pull_once)
        if self._deferred and not defer_ignored:
            await pull_once(ChangeSet())
        await self._push_after_conflicts(report)

    async def pull_deferred(self, report: SyncReport) -> None:
        """Transfer one batch of the files that `pull` deferred."""
        await self._recover_pending_transfer()
        await self._pull_differences(self._deferred.get_batch(), report, label=None)
        await self._push_after_conflicts(report)

    async def push(
        self,
        changes: ChangeSet,
        report: SyncReport,
        label: str | None = None,
        *,
        withheld_paths: Collection[str] = (),
    ) -> None:
        """Transfer the host's `changes` to the sandbox. A conflict is left for the next pull.

        The content of `withheld_paths` is not sent. The caller passes them again in later changes.
        """

        async def push_once(changes: ChangeSet) -> None:
            self._skipped_pushes.start_examination(changes)
            differences = await self._host_tracker.find_differences(changes)
            versions = differences.versions
            if symlinks := [path for path in versions if is_symlink_version(versions[path])]:
                await run_host_io(self._filter.add_symlinks, symlinks)
            for path in withheld_paths:
                if ":" in differences.versions.get(path, ABSENT_VERSION):
                    del differences.versions[path]
            await self._push_differences(differences, report, label)

        await self._process_changes(self._host_tracker, changes, push_once)

    async def _process_changes(
        self,
        tracker: ReplicaTracker,
        changes: ChangeSet,
        process: Callable[[ChangeSet], Awaitable[None]],
    ) -> None:
        """Call `process` with `changes`, and again with the changes that it leaves pending."""
        tracker.pending_changes.update(changes)
        await self._recover_pending_transfer()
        for _ in range(MAX_ATTEMPTS):
            if not tracker.pending_changes:
                return
            changes, tracker.pending_changes = tracker.pending_changes, ChangeSet()
            try:
                await process(changes)
            except BaseException:
                tracker.pending_changes.update(changes)
                raise

    async def _pull_differences(
        self, differences: Differences, report: SyncReport, label: str | None
    ) -> None:
        channel, signatures = self._pull_channel, differences.signatures
        changes, attribute_paths, held_changes, denying_rules = await run_scaled_io(
            len(signatures), self._filter.select_pullable_changes, differences
        )
        for path, rule_name in denying_rules.items():
            reason = f"the rule {rule_name} denies writing it on the host"
            self._skipped_pulls.add(path, reason, report)
        held_changes = self._remove_initial_files(held_changes, signatures)
        await self._held_changes.save_changes(held_changes, report)
        # The extractor compares versions too, so a small transfer needs no separate check. But a
        # conflicting file must be saved before a deletion removes its old name from the host.
        is_small = differences.archive and ABSENT_VERSION not in changes.values()
        if not is_small or self._journal.initial_signatures:
            changes, conflicting = await channel.classify_changes(changes, signatures)
            await self._save_conflicts(conflicting, signatures, report)
            changes = self._remove_initial_files(changes, signatures)
        if changes:
            archive = self._open_sandbox_archive(changes, differences.archive)
            result = await channel.apply_changes(changes, signatures, archive, label)
            report.received += sorted(result.applied_versions)
            rejected = {path: changes[path] for path in sorted(result.rejected_paths)}
            classification = await channel.classify_changes(rejected, signatures)
            rejected = classification.applicable | classification.conflicting
            await self._save_conflicts(rejected, signatures, report)
            differences.unreadable_paths += await _retry_omitted_paths(
                self._sandbox_tracker, changes, result
            )
        await channel.apply_attributes(attribute_paths, signatures)
        for path in differences.unreadable_paths:
            self._skipped_pulls.add(path, "it cannot be read in the sandbox", report)
        for path in differences.oversized_paths:
            self._skipped_pulls.add(path, _OVERSIZED_REASON, report)
        self._deferred.discard(differences.versions)

    async def _push_differences(
        self, differences: Differences, report: SyncReport, label: str | None
    ) -> None:
        channel, signatures = self._push_channel, differences.signatures
        changes = await run_scaled_io(
            len(signatures), self._filter.select_pushable_changes, differences.versions
        )
        blocked: dict[str, str] = {}
        if not is_small_transfer({path: signatures[path] for path in changes}):
            changes, blocked = await channel.classify_changes(changes, signatures)
        if changes:
            archive = self._open_host_archive(changes, signatures)
            result = await channel.apply_changes(changes, signatures, archive, label)
            report.sent += sorted(result.applied_versions)
            rejected = {path: changes[path] for path in sorted(result.rejected_paths)}
            classification = await channel.classify_changes(rejected, signatures)
            blocked |= classification.applicable | classification.conflicting
            differences.unreadable_paths += await _retry_omitted_paths(
                self._host_tracker, changes, result
            )
        await channel.apply_attributes(differences.attribute_paths, signatures)
        for path in differences.unreadable_paths:
            if not self._rules.is_hidden(path, True):
                self._skipped_pushes.add(path, "it cannot be read on the host", report)
        for path in differences.oversized_paths:
            if not self._rules.is_hidden(path, False):
                self._skipped_pushes.add(path, _OVERSIZED_REASON, report)
        self._blocked_paths.update(blocked)
        self._sandbox_tracker.pending_changes.entries.update(blocked)
        for path, version in blocked.items():
            if not self._is_directory_removal(path, version):
                self._skipped_pushes.add(path, "the sandbox has a conflicting version", report)

    async def _push_after_conflicts(self, report: SyncReport) -> None:
        if self._is_push_scheduled:
            self._is_push_scheduled = False
            await self.push(ChangeSet(), report)

    def _open_sandbox_archive(self, changes: Mapping[str, str], inline_archive: bytes) -> Archive:
        written_paths = [path for path, version in changes.items() if version != ABSENT_VERSION]
        if not written_paths:
            return b"".join(join_into_chunks(()))
        if not inline_archive:
            return self._sandbox.open_archive(written_paths)
        with translate_host_errors():
            return select_members(inline_archive, set(written_paths))

    def _open_host_archive(
        self, changes: Mapping[str, str], signatures: Mapping[str, str]
    ) -> Archive:
        """The archive omits a file that changed since the rules were applied to it."""
        written = {path: signatures[path] for path, version in changes.items() if version}
        chunks = join_into_chunks(
            pack_unchanged_paths(self._host.root, written, self._filter.is_content_allowed)
        )
        if not is_small_transfer(written):
            return iterate_in_thread(chunks)
        with translate_host_errors():
            return b"".join(chunks)

    async def _list_pushable_paths(self, report: SyncReport) -> dict[str, str]:
        """Return the stat signatures of the host's paths that belong in the copy."""
        signatures = (await self._list_host([ROOT])).signatures
        self._host_tracker.record_repositories(signatures)
        selection = await run_host_io(self._filter.select_pushable_paths, signatures)
        for path in selection.unreadable_paths:
            self._skipped_pushes.add(path, "it cannot be read on the host", report)
        return selection.signatures

    async def _list_host(self, subtrees: Collection[str]) -> Listing:
        return await self._host.list_subtrees(
            subtrees, self._scope.excluded_paths, self._rules.is_hidden
        )

    async def _list_sandbox(self, subtrees: Collection[str]) -> Listing:
        listing = await self._sandbox.list_subtrees(subtrees, self._scope.excluded_paths)
        self._sandbox_tracker.is_clock_ahead = listing.clock_offset_ns > MAX_CLOCK_OFFSET_NS
        self._host_tracker.is_clock_ahead = listing.clock_offset_ns < -MAX_CLOCK_OFFSET_NS
        if ROOT not in subtrees:
            await self._check_root_inode(listing.root_inode)
            return listing
        journal = self._journal
        is_empty = not any(path in self._scope for path in listing.signatures)
        if listing.root_inode != journal.root_inode and journal.base_versions and is_empty:
            raise SandboxLost(
                "the workspace in the sandbox was replaced by an empty directory. "
                "Nothing on the host was deleted."
            )
        journal.root_inode = listing.root_inode
        return listing

    async def _check_root_inode(self, root_inode: int) -> None:
        if root_inode != self._journal.root_inode:
            await self._list_sandbox([ROOT])
            self._sandbox_tracker.pending_changes.subtrees.add(ROOT)

    def _remove_initial_files(
        self, changes: dict[str, str], signatures: Mapping[str, str]
    ) -> dict[str, str]:
        """Compare stat signatures, not versions: a rename can put equal content at a path."""
        initial_signatures = self._journal.initial_signatures
        if not initial_signatures:
            return changes
        return {
            path: version
            for path, version in changes.items()
            # A signature in a journal of version 0.1 lacks the last field.
            if path not in initial_signatures
            or not f"{signatures[path]} ".startswith(f"{initial_signatures[path]} ")
        }

    def _is_directory_removal(self, path: str, new_version: str) -> bool:
        """It is not reported as a conflict if a directory cannot be removed."""
        base_version = self._journal.base_versions.get(path)
        return new_version == ABSENT_VERSION and base_version == DIRECTORY_VERSION

    async def _save_conflicts(
        self, changes: Mapping[str, str], signatures: Mapping[str, str], report: SyncReport
    ) -> None:
        """Save the sandbox's versions of conflicting paths, and make them the base versions."""
        if not changes:
            return
        # A deletion or a directory has no content to save.
        file_versions = {path: version for path, version in changes.items() if ":" in version}
        resolved_versions = {path: changes[path] for path in changes if path not in file_versions}
        conflicts = [
            Conflict(path, saved=None)
            for path, version in resolved_versions.items()
            if not self._is_directory_removal(path, version)
        ]
        if file_versions:
            directory, result = await save_conflict_copies(
                self._sandbox, file_versions, self._state_directory
            )
            resolved_versions |= result.applied_versions
            conflicts += [Conflict(path, directory / path) for path in result.applied_versions]
            for path in result.rejected_paths:
                self._skipped_pulls.add(path, "the host's file system rejects its name", report)
            for path in await _retry_omitted_paths(self._sandbox_tracker, file_versions, result):
                self._skipped_pulls.add(path, "it cannot be read in the sandbox", report)
        report.conflicts += conflicts
        self._schedule_push(resolved_versions)
        await self._pull_channel.record_synced(resolved_versions, signatures)

    def _schedule_push(self, resolved_paths: Collection[str]) -> None:
        """Examine the host's side of conflicts, and the changes that they may have blocked."""
        self._is_push_scheduled = True
        pending_changes = self._host_tracker.pending_changes
        pending_changes.subtrees.update(resolved_paths)
        pending_changes.subtrees |= self._blocked_paths
        self._blocked_paths.clear()
        for path in resolved_paths:
            pending_changes.entries.update(list_path_prefixes(path))

    async def _recover_pending_transfer(self) -> None:
        """Determine which changes of an interrupted transfer were applied, and record them."""
        journal = self._journal
        if journal.pending_versions:
            is_pull = journal.pending_destination == self._host.name
            destination = self._host if is_pull else self._sandbox
            versions = await read_interrupted_versions(journal, destination)
            self._host_tracker.pending_changes.entries.update(versions)
            self._sandbox_tracker.pending_changes.entries.update(versions)
            await self._pull_channel.record_synced(versions, signatures={})


async def _retry_omitted_paths(
    source: ReplicaTracker, changes: Mapping[str, str], result: ApplyResult
) -> list[str]:
    """Leave the paths that the archive omitted pending. Return those that cannot be read."""
    if len(result.applied_versions) == len(changes):
        return []
    omitted_paths = changes.keys() - result.applied_versions.keys() - set(result.rejected_paths)
    versions = await source.replica.read_versions(sorted(omitted_paths))
    unreadable_paths = [path for path, version in versions.items() if version == UNKNOWN_VERSION]
    source.pending_changes.entries |= omitted_paths.difference(unreadable_paths)
    return unreadable_paths

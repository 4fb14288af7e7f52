"""Checkpoint, diff and restore. Checkpoints are stored on the host, and do not use git.

`saved_versions` are the versions in a checkpoint. A `changes` mapping has the current version of
each path that differs from them.
"""

import errno
import os
import posixpath
from collections.abc import Container, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

import anyio

from seamkit.capabilities.errors import FileChanged, InvalidArgument, create_file_error
from seamkit.capabilities.guards import Enforcer
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.portable.archive.conditional_extractor import VersionChanges
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
)
from seamkit.providers.portable.archive.records import join_into_chunks
from seamkit.providers.portable.archive.scanner import is_modified_before
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.seams.filesystem.authorization import PathAuthorizer
from seamkit.providers.workspace.checkpoints.displaced_files import (
    RESTORE_BATCH,
    save_displaced_files,
)
from seamkit.providers.workspace.checkpoints.patch import format_file_patch
from seamkit.providers.workspace.checkpoints.store import CheckpointStore
from seamkit.providers.workspace.conflicts import save_conflict_copies
from seamkit.providers.workspace.host_io import BlockingCallRunner, iterate_in_thread, run_host_io
from seamkit.providers.workspace.index import ReplicaIndex, diff_versions, is_unknown_path
from seamkit.providers.workspace.progress import ProgressBar
from seamkit.providers.workspace.replica import HostReplica, SandboxReplica
from seamkit.providers.workspace.sync.rules import WorkspaceRules
from seamkit.providers.workspace.undo.entries import LogKind
from seamkit.providers.workspace.undo.log import UndoLog

MAX_DIFF_SIZE = 256 << 20
MAX_DOWNLOAD_ATTEMPTS = 3
MAX_UNREADABLE_NOTICES = 10


class CheckpointManager:
    """Runs in `compartment`, whose masks also cover paths that no pattern does: symlink targets."""

    def __init__(self, compartment: Compartment, state_directory: Path) -> None:
        self._compartment = compartment
        self._worker_client = compartment.worker_client
        self._state_directory = state_directory
        grant = compartment.grant
        self._rules = WorkspaceRules(compartment.layout.workspace, grant.denies, grant.write)
        self._sandbox = SandboxReplica(self._worker_client, compartment)
        self._index = ReplicaIndex(self._sandbox, self._rules.is_hidden)
        self._store = CheckpointStore(state_directory / "checkpoints")
        self._lock = anyio.Lock()

    async def create_checkpoint(self) -> str:
        """Save the workspace, and return the id of the checkpoint."""
        async with self._lock:
            versions = await self._store_contents(await self._read_current_versions())
            return await run_host_io(self._store.save_checkpoint, versions)

    async def create_diff(self, enforcer: Enforcer, since: str | None = None) -> str:
        """Return a patch from the checkpoint `since`, by default the latest, to the workspace."""
        async with self._lock:
            saved_versions = await run_host_io(self._store.load_checkpoint, since)
            changes = await self._find_changes(saved_versions)
            authorizer = PathAuthorizer(self._compartment, enforcer, "diff", is_approved=False)
            if denied := await self._find_denied_paths(authorizer, "read", saved_versions, changes):
                self._worker_client.notify(
                    f"the diff omits {_summarize_paths(list(denied))}, which a guard denies"
                )
                changes = {path: version for path, version in changes.items() if path not in denied}
            _check_diff_size(self._index.get_total_size(changes))
            changes = await self._store_contents(changes)
            return await run_host_io(self._format_patch, saved_versions, changes)

    async def restore_checkpoint(self, enforcer: Enforcer, checkpoint_id: str) -> None:
        """Revert the workspace to a checkpoint, except for protected and git-ignored paths."""
        if not isinstance(checkpoint_id, str):
            raise InvalidArgument(f"{checkpoint_id!r} is not the id of a checkpoint")
        async with self._lock:
            saved_versions = await run_host_io(self._store.load_checkpoint, checkpoint_id)
            changes = await self._find_changes(saved_versions)
            changes = await run_host_io(self._filter_writable_changes, saved_versions, changes)
            authorizer = PathAuthorizer(self._compartment, enforcer, "restore", is_approved=False)
            denied = await self._find_denied_paths(authorizer, "write", saved_versions, changes)
            changes = {path: version for path, version in changes.items() if path not in denied}
            await self._back_up_moved_files(checkpoint_id, saved_versions, changes)
            rejected_paths = await self._revert_changes(saved_versions, changes)
        for absolute_path in denied.values():
            await authorizer.authorize_path("write", absolute_path)
        if failed_paths := [*rejected_paths, *denied]:
            raise FileChanged(
                f"{_summarize_paths(failed_paths)} could not be restored: it changed concurrently, "
                "is read-only, or contains git-ignored files. All other paths were restored."
            )

    async def _read_current_versions(self, included_paths: Container[str] = ()) -> dict[str, str]:
        await self._index.scan(included_paths)
        versions = await self._index.read_versions(included_paths)
        for path in self._index.unreadable_paths[:MAX_UNREADABLE_NOTICES]:
            self._worker_client.notify(f"{path!r} cannot be read, so checkpoints omit it")
        return versions

    async def _find_changes(self, saved_versions: Mapping[str, str]) -> dict[str, str]:
        saved_paths = {
            path for path, version in saved_versions.items() if version != UNKNOWN_VERSION
        }
        current_versions = await self._read_current_versions(saved_paths)
        return await run_host_io(self._diff_visible_paths, saved_versions, current_versions)

    def _diff_visible_paths(
        self, saved_versions: Mapping[str, str], current_versions: Mapping[str, str]
    ) -> dict[str, str]:
        """Omit the paths that were unknown at the checkpoint, or that the current rules hide."""
        return {
            path: version
            for path, version in diff_versions(saved_versions, current_versions).items()
            if not is_unknown_path(path, saved_versions)
            and not self._rules.is_hidden(path, saved_versions.get(path) == DIRECTORY_VERSION)
        }

    def _filter_writable_changes(
        self, saved_versions: Mapping[str, str], changes: Mapping[str, str]
    ) -> dict[str, str]:
        return {
            path: version
            for path, version in changes.items()
            if not self._rules.find_rule_denying_change(
                path, version, saved_versions.get(path, ABSENT_VERSION)
            )
        }

    async def _find_denied_paths(
        self,
        authorizer: PathAuthorizer,
        access: Literal["read", "write"],
        saved_versions: Mapping[str, str],
        changes: Mapping[str, str],
    ) -> dict[str, str]:
        """Map each changed path that a guard denies to the absolute path that it was given.

        A path whose type changed is checked both as a file and as a directory, with a trailing "/".
        """
        candidates = dict.fromkeys(
            (path, posixpath.join(self._rules.root, path) + "/" * (version == DIRECTORY_VERSION))
            for path, current_version in changes.items()
            for version in filter(None, (saved_versions.get(path), current_version))
        )
        return {
            path: absolute_path
            for path, absolute_path in candidates
            if not await authorizer.is_allowed(access, absolute_path)
        }

    async def _back_up_moved_files(
        self, checkpoint_id: str, saved_versions: Mapping[str, str], changes: Mapping[str, str]
    ) -> None:
        """Save each changed file that is older than the checkpoint, but whose content is not in it.

        It may have been moved from a git-ignored path, and then no other copy exists.
        """
        has_ignored_paths = any(
            posixpath.basename(path) != ".git" and not self._rules.is_hidden(path, True)
            for path, version in saved_versions.items()
            if version == UNKNOWN_VERSION
        )
        if not has_ignored_paths:
            return
        creation_time_ns = await run_host_io(self._store.get_creation_time_ns, checkpoint_id)
        stored_versions = set(saved_versions.values())
        moved_versions = {
            path: version
            for path, version in changes.items()
            if version not in stored_versions
            and is_modified_before(self._index.get_stat_signature(path), creation_time_ns)
        }
        if moved_versions:
            directory, _ = await save_conflict_copies(
                self._sandbox, moved_versions, self._state_directory
            )
            self._worker_client.notify(
                f"restore found {_summarize_paths(list(moved_versions))} older than the checkpoint "
                f"but not in it, as after a move from a git-ignored path, and saved a copy in "
                f"{directory}"
            )

    async def _revert_changes(
        self, saved_versions: Mapping[str, str], changes: Mapping[str, str]
    ) -> list[str]:
        """Return the paths that could not be reverted."""
        new_versions = {path: saved_versions.get(path, ABSENT_VERSION) for path in changes}
        if not new_versions:
            return []
        with closing(self._create_undo_log()) as undo_log:
            file_changes = await save_displaced_files(
                self._sandbox, VersionChanges(new_versions, changes), undo_log
            )
            rejected_paths = [path for path in changes if path not in file_changes]
            rejected_paths += await self._apply_saved_versions(
                VersionChanges({path: new_versions[path] for path in file_changes}, changes)
            )
            await run_host_io(undo_log.record_end, RESTORE_BATCH, file_changes, set(rejected_paths))
        # It is not an error if a new directory remains: it contains ignored or protected files.
        return [
            path
            for path in rejected_paths
            if path in saved_versions or changes[path] != DIRECTORY_VERSION
        ]

    def _create_undo_log(self) -> UndoLog:
        launch = self._worker_client.launch
        workspace = str(launch.workspace or "")
        return UndoLog(launch.state_directory, os.urandom(8).hex(), workspace, LogKind.RESTORE)

    async def _apply_saved_versions(self, changes: VersionChanges) -> list[str]:
        """Return the rejected paths."""
        written_versions = {path: changes.new_versions[path] for path in changes.written_paths}
        archive = iterate_in_thread(join_into_chunks(self._store.pack_versions(written_versions)))
        with ProgressBar("Restoring") as progress:
            result = await self._sandbox.apply_changes(changes, archive, progress)
        return result.rejected_paths

    async def _store_contents(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Store the content of `versions`, and return them, updated for concurrent changes."""
        versions = dict(versions)
        for _ in range(MAX_DOWNLOAD_ATTEMPTS):
            missing_versions = await run_host_io(self._store.find_missing_objects, versions)
            if not missing_versions:
                return versions
            downloaded_versions = await self._download_objects(missing_versions)
            for path in missing_versions:
                versions[path] = downloaded_versions.get(path, UNKNOWN_VERSION)
        if missing_versions := await run_host_io(self._store.find_missing_objects, versions):
            path = next(iter(missing_versions))
            raise create_file_error(errno.EBUSY, "The workspace keeps changing", path)
        return versions

    async def _download_objects(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Copy the paths in `versions` into the store, and return the versions that arrived."""
        directory = await run_host_io(self._store.create_download_directory)
        async with BlockingCallRunner(lambda: remove_tree(directory, force=True)) as runner:
            with ProgressBar(
                "Saving a checkpoint", self._index.get_total_size(versions)
            ) as progress:
                archive = self._sandbox.open_archive(list(versions))
                destination = HostReplica(directory)
                result = await destination.apply_changes(
                    VersionChanges(versions), archive, progress
                )
            await runner.run(self._store.import_objects, directory, result.applied_versions)
        return result.applied_versions

    def _format_patch(self, saved_versions: Mapping[str, str], changes: Mapping[str, str]) -> str:
        version_pairs = {
            path: (saved_versions.get(path, ABSENT_VERSION), version)
            for path, version in changes.items()
            if version != UNKNOWN_VERSION
        }
        versions = (version for pair in version_pairs.values() for version in pair)
        _check_diff_size(sum(map(self._store.get_object_size, versions)))
        read_blob = self._store.read_blob
        return "".join(
            line
            for path, (old_version, new_version) in version_pairs.items()
            for line in format_file_patch(path, read_blob(old_version), read_blob(new_version))
        )


def _summarize_paths(paths: Sequence[str]) -> str:
    return repr(paths[0]) + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")


def _check_diff_size(size: int) -> None:
    if size > MAX_DIFF_SIZE:
        raise InvalidArgument(
            f"the changed files exceed {MAX_DIFF_SIZE >> 20} MiB, which is the limit for a diff. "
            "Remove the large ones, or add them to .gitignore."
        )

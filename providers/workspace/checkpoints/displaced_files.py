"""Saving the files that a restore displaces, so that `seamkit undo` can revert the restore."""

from collections.abc import Mapping

from seamkit.providers.portable.archive.conditional_extractor import VersionChanges
from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION, UNKNOWN_VERSION
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.workspace.host_io import BlockingCallRunner
from seamkit.providers.workspace.progress import ProgressBar
from seamkit.providers.workspace.replica import HostReplica, Replica
from seamkit.providers.workspace.undo.entries import FileChange
from seamkit.providers.workspace.undo.log import UndoLog

RESTORE_BATCH = "restore"


async def save_displaced_files(
    source: Replica, changes: VersionChanges, undo_log: UndoLog
) -> dict[str, FileChange]:
    """Save the versions that `changes` displaces. Return the changes that may then be made."""
    versions = {
        path: version
        for path, version in sorted(changes.expected_versions.items())
        if version not in (ABSENT_VERSION, UNKNOWN_VERSION)
    }
    directory = undo_log.header.directory / "download"
    async with BlockingCallRunner(lambda: remove_tree(str(directory), force=True)) as runner:
        await runner.run(undo_log.create)
        await runner.run(directory.mkdir)
        result = await HostReplica(str(directory)).apply_changes(
            VersionChanges(versions), source.open_archive(list(versions)), ProgressBar(None)
        )
        return await runner.run(
            _record_changes, str(directory), result.applied_versions, changes, undo_log
        )


def _record_changes(
    directory: str,
    downloaded_versions: Mapping[str, str],
    changes: VersionChanges,
    undo_log: UndoLog,
) -> dict[str, FileChange]:
    file_changes = {
        path: FileChange(version, changes.new_versions[path], str(index) if version else "")
        for index, (path, version) in enumerate(changes.expected_versions.items())
        if version == downloaded_versions.get(path, ABSENT_VERSION)
    }
    undo_log.record_begin(RESTORE_BATCH, file_changes)
    with RootDirectory(directory) as root:
        for path, change in file_changes.items():
            if change.saved_name:
                undo_log.save_version(root, path, change.saved_name)
    return file_changes

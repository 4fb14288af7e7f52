"""Undoing the changes in a log. An undo has a log of its own, so it can be undone too."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.portable.archive.conditional_extractor import VersionChanges
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
    read_version,
)
from seamkit.providers.portable.archive.packer import pack_members
from seamkit.providers.portable.archive.records import join_into_chunks
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.workspace.git.host_writer import merge_records, revert_changes
from seamkit.providers.workspace.host_writer import HostWriter
from seamkit.providers.workspace.undo.catalog import iterate_workspace_logs
from seamkit.providers.workspace.undo.entries import LogHeader, LogKind, read_entries
from seamkit.providers.workspace.undo.history import History, load_history
from seamkit.providers.workspace.undo.log import UndoLog
from seamkit.providers.workspace.undo.recovery import remove_leftovers
from seamkit.providers.workspace.undo.report import UndoReport

_NOT_EMPTY_REASON = "the directory contains other files"


def create_in_place_error(sandbox_id: str) -> InvalidArgument:
    return InvalidArgument(
        f"undo does not cover the sandbox {sandbox_id}, which works in place "
        "(provider.mount: true). Use checkpoint and restore, or remove provider.mount."
    )


def find_latest_sandbox(state_directory: Path, workspace: str) -> LogHeader:
    """Return the log of the last sandbox that changed `workspace`, or that worked in place."""
    with RootDirectory(workspace) as root:
        for header in iterate_workspace_logs(state_directory, workspace):
            if header.kind == LogKind.IN_PLACE or (
                header.kind == LogKind.SANDBOX and load_history(header, root).has_changes
            ):
                return header
    raise InvalidArgument(
        f"no sandbox has an undo log for {workspace}. Change to the workspace, or pass an id."
    )


def revert_log(header: LogHeader) -> UndoReport:
    """Restore the files and the git state that the changes in the log displaced."""
    if header.kind == LogKind.IN_PLACE and not read_entries(header):  # A swap can add entries.
        raise create_in_place_error(header.id)
    if not os.path.isdir(header.workspace):
        raise InvalidArgument(
            f"the workspace {header.workspace!r} of {header.id} is not a directory on the host. "
            f"To find the saved files, run seamkit undo --list {header.id}."
        )
    state_directory = header.directory.parent.parent
    report = UndoReport(header.id)
    undo_log = UndoLog(state_directory, os.urandom(8).hex(), header.workspace, LogKind.UNDO)
    with _lock_directory(header.directory), closing(undo_log):
        remove_leftovers(state_directory, header.workspace)
        with RootDirectory(header.workspace) as root:
            history = load_history(header, root)
            changes = _find_file_changes(header, history, root, report)
        _revert_files(header, history.saved_names, changes, undo_log, report)
        _revert_git_state(history, undo_log, report)
        if report.restored or report.removed or report.git:
            report.undo_id = undo_log.header.id
            # Otherwise the changes stay pending, so that another undo retries them.
            if set(report.skipped.values()) <= {_NOT_EMPTY_REASON}:
                _mark_undone(header, report.undo_id, history.entry_count)
    return report


def _find_file_changes(
    header: LogHeader, history: History, root: RootDirectory, report: UndoReport
) -> VersionChanges:
    new_versions, current_versions = {}, {}
    with RootDirectory(str(header.saved_directory)) as saved_root:
        for path, saved_name in sorted(history.saved_names.items()):
            version = read_version(saved_root, saved_name) if saved_name else ABSENT_VERSION
            current_version = read_version(root, path)
            if saved_name and version in (ABSENT_VERSION, UNKNOWN_VERSION):
                saved_path = header.saved_directory / saved_name
                report.skipped[path] = f"its saved version {saved_path} is missing or unreadable"
            elif current_version == UNKNOWN_VERSION:
                report.skipped[path] = "it cannot be read, so it cannot be saved"
            elif version != current_version:
                new_versions[path], current_versions[path] = version, current_version
    return VersionChanges(new_versions, current_versions)


def _revert_files(
    header: LogHeader,
    saved_names: Mapping[str, str],
    changes: VersionChanges,
    undo_log: UndoLog,
    report: UndoReport,
) -> None:
    members = ((saved_names[path], path) for path in changes.written_paths)
    with HostWriter(changes, undo_log) as writer:
        writer.extract(join_into_chunks(pack_members(str(header.saved_directory), members)))
        applied_versions = writer.get_result().applied_versions
    for path, version in changes.new_versions.items():
        if path in applied_versions:
            (report.removed if version == ABSENT_VERSION else report.restored).append(path)
        elif changes.expected_versions[path] == DIRECTORY_VERSION:
            report.skipped[path] = _NOT_EMPTY_REASON
        else:
            report.skipped[path] = "another process is writing it, or it cannot be replaced"


def _revert_git_state(history: History, undo_log: UndoLog, report: UndoReport) -> None:
    for record in merge_records(history.git_records):
        inverse, skipped = revert_changes(record)
        if inverse["changes"]:
            undo_log.record_git(inverse)
        repository = os.path.relpath(record["working_tree"], undo_log.header.workspace)
        prefix = os.path.normpath(f"{repository}/.git")
        report.git += [f"{prefix}/{key}" for key in sorted(inverse["changes"])]
        report.skipped |= {f"{prefix}/{key}": reason for key, reason in skipped.items()}


def _mark_undone(header: LogHeader, undo_id: str, entry_count: int) -> None:
    status = header.log_path.stat()
    state_directory = header.directory.parent.parent
    with closing(UndoLog(state_directory, header.id, header.workspace, header.kind)) as log:
        log.record_undone(undo_id, entry_count)
    # The mtime is the time of the last change, which orders the logs.
    os.utime(header.log_path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)

"""Deriving from a log's entries what an undo has to revert."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION, read_version
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.workspace.undo.entries import (
    Entry,
    FileChange,
    LogHeader,
    UndoneEntry,
    read_entries,
    read_header,
)


class SavedVersion(NamedTuple):
    path: str
    saved_path: Path


@dataclass(slots=True)
class History:
    """The changes in a log that have not been undone."""

    entry_count: int
    has_changes: bool = False
    """Whether the log has any change, undone or not."""
    saved_names: dict[str, str] = field(default_factory=dict)
    """For each changed path, the name of the version to restore. Empty if it did not exist."""
    git_records: list[Any] = field(default_factory=list)


def load_history(header: LogHeader, root: RootDirectory) -> History:
    """Choose for each path the last displaced version that the log's writer did not write."""
    entries = read_entries(header)
    undone_count = _count_undone_entries(header, entries)
    history = History(len(entries))
    saved_names: dict[str, str] = {}
    written_versions: dict[str, str] = {}
    for index, path, change in _iterate_applied_changes(header, entries, root):
        history.has_changes = True
        is_known = change.saved_name or change.old_version == ABSENT_VERSION
        if is_known and change.old_version != written_versions.get(path):
            saved_names[path] = change.saved_name
        if index >= undone_count and path in saved_names:
            written_versions[path] = change.new_version
            history.saved_names[path] = saved_names[path]
    for index, entry in enumerate(entries):
        if entry["type"] == "git":
            history.has_changes = True
            if index >= undone_count:
                history.git_records.append(entry["record"])
    return history


def list_saved_versions(header: LogHeader) -> list[SavedVersion]:
    """Return every saved file and symlink, oldest first."""
    names: list[tuple[str, str]] = []
    for entry in read_entries(header):
        if entry["type"] == "begin":
            names += [(path, change.saved_name) for path, change in entry["changes"].items()]
        elif entry["type"] == "race":
            names.append((entry["path"], entry["saved_name"]))
    versions = (SavedVersion(path, header.saved_directory / name) for path, name in names if name)
    return [
        version
        for version in versions
        if version.saved_path.is_symlink() or version.saved_path.is_file()
    ]


def _iterate_applied_changes(
    header: LogHeader, entries: list[Entry], root: RootDirectory
) -> Iterator[tuple[int, str, FileChange]]:
    """Yield the index of the entry, the path and the change."""
    unapplied_paths = {
        entry["batch"]: set(entry["unapplied_paths"]) for entry in entries if entry["type"] == "end"
    }
    for index, entry in enumerate(entries):
        if entry["type"] != "begin":
            continue
        for path, change in entry["changes"].items():
            if entry["batch"] in unapplied_paths:
                is_applied = path not in unapplied_paths[entry["batch"]]
            elif change.saved_name:  # An interrupted batch. A version is saved before its change.
                is_applied = os.path.lexists(header.saved_directory / change.saved_name)
            else:
                is_applied = read_version(root, path) == change.new_version
            if is_applied:
                yield index, path, change


def _count_undone_entries(header: LogHeader, entries: list[Entry]) -> int:
    """An undo does not count if it has itself been undone."""
    markers: list[UndoneEntry] = [entry for entry in entries if entry["type"] == "undone"]
    for marker in reversed(markers):
        if not _is_undone(header.directory.parent / marker["undo_id"]):
            return marker["entry_count"]
    return 0


def _is_undone(directory: Path) -> bool:
    try:
        header = read_header(directory)
    except FileNotFoundError:
        return False
    return _count_undone_entries(header, read_entries(header)) > 0

"""Removing the temporary names that a killed client left in a workspace."""

import fcntl
import logging
import os
from contextlib import closing, suppress
from pathlib import Path

from seamkit.capabilities.errors import SeamkitError
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    read_version,
)
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.workspace.formats import decode_state
from seamkit.providers.workspace.undo.entries import LogKind, get_undo_directory
from seamkit.providers.workspace.undo.temporaries import TemporaryName, decode_names, list_journals
lazy from seamkit.providers.workspace.undo.log import UndoLog
lazy from seamkit.providers.workspace.undo.renames import rename_without_replacing

logger = logging.getLogger("seamkit")


def remove_leftovers(state_directory: Path, workspace: str | None = None) -> None:
    """Clean up after every dead writer of `workspace`, by default of any workspace."""
    for path in list_journals(get_undo_directory(state_directory), workspace):
        try:
            with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # An empty file may belong to a writer that has not locked it yet.
                if content := file.read():
                    _replay_journal(state_directory, path, content)
                    path.unlink()
        except (OSError, ValueError, SeamkitError) as error:
            logger.warning("cannot remove the temporary files listed in %s: %s", path, error)


def _replay_journal(state_directory: Path, path: Path, content: bytes) -> None:
    header, *lines = content.split(b"\n")
    fields = decode_state(path, header, {"id": str, "workspace": str, "kind": str})
    if not os.path.isdir(fields["workspace"]):
        return
    names = {name.temporary_path: name for name in decode_names(lines)}
    log = UndoLog(state_directory, fields["id"], fields["workspace"], LogKind(fields["kind"]))
    with closing(log), RootDirectory(fields["workspace"]) as root:
        for name in reversed(names.values()):  # A staged directory precedes the names in it.
            if root.lstat(name.temporary_path):
                _remove_leftover(root, name, log)


def _remove_leftover(root: RootDirectory, name: TemporaryName, log: UndoLog) -> None:
    if name.old_version is not None:
        version = read_version(root, name.temporary_path)
        if version != name.new_version and read_version(root, name.path) == ABSENT_VERSION:
            rename_without_replacing(root, name.temporary_path, name.path)
            return
        if version not in (name.old_version, name.new_version):
            if version == DIRECTORY_VERSION:  # The user's, so it is removed only if it is empty.
                root.remove_entry(name.temporary_path, is_directory=True)
                return
            log.save_racing_write(root, name.temporary_path, name.path)
    root.remove_tree(name.temporary_path)

"""Finding the undo logs in the state directory, and removing the expired ones."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.workspace.undo.entries import (
    ID_PATTERN,
    LOG_FILE_NAME,
    LogHeader,
    LogKind,
    get_undo_directory,
    open_log_file,
    read_header,
)

RETENTION_DAYS = 7
EXPIRY_CHECK_INTERVAL_SECONDS = 3600

_EXPIRY_CHECK_FILE_NAME = ".expiry-check"


def record_in_place_sandbox(state_directory: Path, sandbox_id: str, workspace: str) -> None:
    """Record the sandbox, so that an undo without an id does not revert an earlier one instead."""
    directory = get_undo_directory(state_directory) / sandbox_id
    with suppress(OSError):
        os.close(open_log_file(LogHeader(directory, LogKind.IN_PLACE, workspace)))


def find_log(state_directory: Path, id_prefix: str) -> LogHeader:
    """Raise `InvalidArgument` unless the id of exactly one log starts with `id_prefix`."""
    if not re.fullmatch(ID_PATTERN, id_prefix):
        raise InvalidArgument(f"{id_prefix!r} is not an id. See seamkit undo --list.")
    directories = [
        directory
        for directory in list_log_directories(state_directory)
        if directory.name.startswith(id_prefix)
    ]
    if not directories:
        raise InvalidArgument(
            f"there is no undo log for {id_prefix}: the id is wrong, the sandbox changed nothing, "
            f"or its changes are more than {RETENTION_DAYS} days old. See seamkit undo --list."
        )
    if len(directories) > 1:
        raise InvalidArgument(f"{len(directories)} ids start with {id_prefix}. Pass the whole id.")
    return read_header(directories[0])


def iterate_workspace_logs(state_directory: Path, workspace: str) -> Iterator[LogHeader]:
    """Yield the logs of `workspace`, latest first. A damaged header raises `ProviderError`."""
    for directory in list_log_directories(state_directory):
        with suppress(FileNotFoundError):
            if (header := read_header(directory)).workspace == workspace:
                yield header


def list_log_directories(state_directory: Path) -> list[Path]:
    """Return the directory of each log, latest first."""
    mtimes = {}
    for path in get_undo_directory(state_directory).glob(f"*/{LOG_FILE_NAME}"):
        with suppress(FileNotFoundError):
            if (status := path.stat()).st_size:  # On a full disk, not even the header is written.
                mtimes[path.parent] = status.st_mtime_ns
    return sorted(mtimes, key=mtimes.__getitem__, reverse=True)


def remove_expired_logs(state_directory: Path) -> None:
    """Remove each log that is not open, and whose last change is older than the retention."""
    deadline = time.time() - RETENTION_DAYS * 86400
    for path in get_undo_directory(state_directory).glob(f"*/{LOG_FILE_NAME}"):
        with suppress(OSError):
            if path.stat().st_mtime < deadline:
                _remove_unlocked_log(path)


def remove_expired_logs_if_due(state_directory: Path) -> None:
    path = get_undo_directory(state_directory) / _EXPIRY_CHECK_FILE_NAME
    with suppress(OSError):
        if not path.exists() or path.stat().st_mtime < time.time() - EXPIRY_CHECK_INTERVAL_SECONDS:
            path.touch(0o600)
            remove_expired_logs(state_directory)


def _remove_unlocked_log(log_path: Path) -> None:
    with log_path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The log is removed last, so that an interrupted removal is found again.
        for path in log_path.parent.iterdir():
            if path != log_path:
                remove_tree(str(path), force=True)
        log_path.unlink()
        log_path.parent.rmdir()

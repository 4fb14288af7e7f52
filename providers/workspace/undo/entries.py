"""The stored format of an undo log.

    <state directory>/undo/<id>/log        a header, and then one JSON line per entry
    <state directory>/undo/<id>/files/     the saved versions

A line starts with its newline, so that a truncated line cannot corrupt the next one.
"""

import fcntl
import json
import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from seamkit.providers.portable.archive.records import InvalidArchive, validate_member_path
from seamkit.providers.portable.fs.regular_files import write_all
from seamkit.providers.workspace.formats import CorruptStateFile, decode_state, encode_state

LOG_FILE_NAME = "log"
SAVED_DIRECTORY_NAME = "files"
ID_PATTERN = r"[0-9A-Za-z][0-9A-Za-z_-]{0,63}"

_ENTRY_PREFIX = b'{"type":"'


class LogKind(StrEnum):
    """What made the changes in a log."""

    SANDBOX = "sandbox"
    IN_PLACE = "in-place"
    """A sandbox that works on the host's directory. Its log has no entries."""
    UNDO = "undo"
    RESTORE = "restore"


class FileChange(NamedTuple):
    old_version: str
    new_version: str
    saved_name: str
    """The name of the saved `old_version`. Empty if it was absent, or the sandbox wrote it."""


class BeginEntry(TypedDict):
    """Written before any of `changes` is made."""

    type: Literal["begin"]
    batch: str
    changes: dict[str, FileChange]


class EndEntry(TypedDict):
    """Missing if the batch was interrupted."""

    type: Literal["end"]
    batch: str
    unapplied_paths: list[str]


class RacingWriteEntry(TypedDict):
    """A version that a host process wrote while its path was being replaced."""

    type: Literal["race"]
    path: str
    saved_name: str


class GitEntry(TypedDict):
    type: Literal["git"]
    record: Any
    """A `GitChangeRecord`."""


class UndoneEntry(TypedDict):
    """The first `entry_count` entries were reverted by the changes in the log `undo_id`."""

    type: Literal["undone"]
    undo_id: str
    entry_count: int


type Entry = BeginEntry | EndEntry | RacingWriteEntry | GitEntry | UndoneEntry


@dataclass(frozen=True, slots=True)
class LogHeader:
    directory: Path
    kind: LogKind
    workspace: str
    """The real path on the host. Empty if the sandbox has no workspace on the host."""

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def log_path(self) -> Path:
        return self.directory / LOG_FILE_NAME

    @property
    def saved_directory(self) -> Path:
        return self.directory / SAVED_DIRECTORY_NAME


def get_undo_directory(state_directory: Path) -> Path:
    return state_directory / "undo"


def create_private_directory(directory: Path) -> None:
    """Create `directory` and its two parents: the undo directory and the state directory."""
    for path in (directory.parent.parent, directory.parent, directory):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_log_file(header: LogHeader) -> int:
    """Open the log for appending, and create it if necessary. An open log does not expire."""
    create_private_directory(header.directory)
    header.saved_directory.mkdir(mode=0o700, exist_ok=True)
    fd = os.open(header.log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
        if not os.fstat(fd).st_size:
            write_all(fd, encode_state({"kind": header.kind, "workspace": header.workspace}))
    except BaseException:
        os.close(fd)
        raise
    return fd


def encode_line(value: object) -> bytes:
    return b"\n" + json.dumps(value, separators=(",", ":")).encode()


def read_header(directory: Path) -> LogHeader:
    """Raise `CorruptStateFile` for a damaged header, and `ProviderError` for a newer format."""
    path = directory / LOG_FILE_NAME
    with path.open("rb") as file:
        line = file.readline()
    hint = _format_recovery_hint(directory)
    fields = decode_state(path, line, {"kind": str, "workspace": str}, hint)
    if fields["kind"] not in LogKind:
        raise CorruptStateFile(f"{path} is corrupt. {hint}")
    return LogHeader(directory, LogKind(fields["kind"]), fields["workspace"])


def read_entries(header: LogHeader) -> list[Entry]:
    """Raise `CorruptStateFile` for a damaged entry."""
    entries = []
    _, *lines = header.log_path.read_bytes().split(b"\n")
    for line_number, line in enumerate(lines, start=2):
        try:
            entries.append(_decode_entry(json.loads(line)))
        except (ValueError, TypeError, InvalidArchive) as error:
            # A full disk or a kill truncates a line, and its changes are then not made.
            is_truncated = isinstance(error, json.JSONDecodeError) and _ENTRY_PREFIX.startswith(
                line[: len(_ENTRY_PREFIX)]
            )
            if not is_truncated:
                raise CorruptStateFile(
                    f"{header.log_path} is corrupt at line {line_number}. "
                    f"{_format_recovery_hint(header.directory)}"
                ) from None
    return entries


def _decode_entry(value: object) -> Entry:
    match value:
        case {"type": "begin", "batch": str(batch), "changes": dict(rows)}:
            changes = {path: FileChange(*row) for path, row in rows.items()}
            for path, change in changes.items():
                _validate_names(path, change.saved_name)
            return BeginEntry(type="begin", batch=batch, changes=changes)
        case {"type": "end", "batch": str(batch), "unapplied_paths": list(paths)}:
            return EndEntry(type="end", batch=batch, unapplied_paths=paths)
        case {"type": "race", "path": str(path), "saved_name": str(saved_name)}:
            _validate_names(path, saved_name)
            return RacingWriteEntry(type="race", path=path, saved_name=saved_name)
        case {
            "type": "git",
            "record": {
                "working_tree": str(),
                "gitdir": str(),
                "common_directory": str(),
                "changes": dict(),
            } as record,
        }:
            return GitEntry(type="git", record=record)
        case {"type": "undone", "undo_id": str(undo_id), "entry_count": int(entry_count)} if (
            re.fullmatch(ID_PATTERN, undo_id)
        ):
            return UndoneEntry(type="undone", undo_id=undo_id, entry_count=entry_count)
    raise ValueError("unknown entry")


def _validate_names(path: str, saved_name: str) -> None:
    validate_member_path(path)
    if saved_name and not re.fullmatch(ID_PATTERN, saved_name):
        raise ValueError("invalid saved_name")


def _format_recovery_hint(directory: Path) -> str:
    return f"The saved versions are in {directory / SAVED_DIRECTORY_NAME}; copy them manually."

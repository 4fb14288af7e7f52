"""The session log: an append-only JSON Lines file."""

import fcntl
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, BinaryIO

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.fs import StrPath
from seamkit.providers.portable.json_lines import InvalidLine, LogReader, decode_line, encode_line

LOG_VERSION = 1
_HEADER_PREFIX = b'{"type": "session"'
_STEP_PRELUDE_TYPES = ("workspace", "inbox", "run", "setup", "turn")
"""The entry types that precede a step and belong to it."""

Entry = dict[str, Any]
"""A log record with a `type` and a `time`. `State.apply` interprets each type."""


class SessionLog:
    """The exclusive writer of a log. An entry has reached the kernel when `append` returns."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._file = open(descriptor, "a+b")  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InvalidArgument(f"{path} is in use by another agent. Fork it, or wait.") from None

    def recover(self) -> Iterator[Entry]:
        """Yield the existing entries, then remove a last line that a crash left incomplete."""
        self._file.seek(0)
        size = yield from _read_entries(self._file, self.path)
        self._file.truncate(size)
        if not size:
            self.append("session", version=LOG_VERSION)
        elif not _has_newline_before(self._file, size):
            self._file.write(b"\n")

    def append(self, type: str, **fields: Any) -> Entry:
        """Append an entry. Return it as decoded, so that live and rebuilt state are equal."""
        line = encode_line({"type": type, "time": round(time.time(), 3), **fields}, compact=False)
        self._file.write(line)
        self._file.flush()
        entry: Entry = decode_line(line)
        return entry

    def close(self) -> None:
        self._file.close()


def read_log(path: StrPath) -> Iterator[Entry]:
    """Yield the entries of a log, which may be open for writing."""
    with open(path, "rb") as file:
        yield from _read_entries(file, path)


def read_history(source: StrPath, step: int | None = None) -> list[Entry]:
    """Return the entries up to the end of `step`. For step 0 they include the first task."""
    entries = list(read_log(source))
    step_count = sum(entry["type"] == "step" for entry in entries)
    if not 0 <= (step or 0) <= step_count:
        raise InvalidArgument(f"cannot fork at step {step or 0}: {source} has {step_count} steps")
    if step is not None:
        entries = list(
            takewhile(
                lambda entry: entry["type"] != "step" or entry.get("step") != step + 1, entries
            )
        )
    while step and entries[-1]["type"] in _STEP_PRELUDE_TYPES:
        entries.pop()
    return entries


def fork(source: StrPath, destination: StrPath, *, step: int | None = None) -> None:
    """Create a log with the history up to the end of `step`. Workspace files are not restored."""
    entries = read_history(source, step)[1:]
    if os.path.lexists(destination):
        raise InvalidArgument(f"cannot fork to {destination}: it exists")
    with closing(SessionLog(destination)) as log:
        log.append("session", version=LOG_VERSION, forked_from=os.fspath(source), forked_at=step)
        for entry in entries:
            log.append(**entry)


def _read_entries(file: BinaryIO, path: StrPath) -> Generator[Entry, None, int]:
    """Yield each entry, and return the byte offset at which the last one ends."""
    first_line = file.readline()
    if not _validate_header(first_line, path):
        return 0
    reader = LogReader(chain([first_line], file))
    end_offset = 0
    try:
        for entry in reader:
            if not (isinstance(entry, dict) and isinstance(entry.get("type"), str)):
                # An unterminated last line is ignored, as it is when it is not valid JSON.
                if file.seekable() and not _has_newline_before(file, reader.end_offset):
                    break
                raise InvalidLine('expected an object with a string "type"')
            end_offset = reader.end_offset
            yield entry
    except InvalidLine as error:
        raise InvalidArgument(f"{path}:{reader.line_number}: the log is damaged: {error}") from None
    return end_offset


def _has_newline_before(file: BinaryIO, offset: int) -> bool:
    return os.pread(file.fileno(), 1, offset - 1) == b"\n"


def _validate_header(line: bytes, path: StrPath) -> bool:
    """Return False if a crash truncated the header. Raise if `line` is not a supported header."""
    try:
        header = decode_line(line)
    except InvalidLine:
        if not line.endswith(b"\n") and _HEADER_PREFIX.startswith(line[: len(_HEADER_PREFIX)]):
            return False
        header = None
    if not isinstance(header, dict) or header.get("type") != "session":
        raise InvalidArgument(f"{path} is not a session log")
    if (version := header.get("version")) != LOG_VERSION:
        raise InvalidArgument(f"{path} has log version {version}; this seamkit reads {LOG_VERSION}")
    return True

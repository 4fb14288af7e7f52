"""Reading the audit log, across its rotated files, while other processes write it."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from seamkit.policies.audit.records import FORMAT_VERSION
from seamkit.policies.audit.writer import get_log_paths
from seamkit.providers.portable.json_lines import InvalidLine, decode_line

AuditRecord = dict[str, Any]

_RECORD_PREFIX = b'{"v":'
_BEGINS_KEY = b',"begins":'
_ENDS_KEY = b',"ends":'
_STRING_FIELDS = (
    *("sandbox", "workspace", "home", "plugin"),
    *("kind", "call", "target", "decision", "rule", "outcome"),
)
_NUMBER_FIELDS = ("time", "ms")
_POLL_INTERVAL = 0.2


@dataclass(frozen=True, slots=True)
class RecordFilter:
    """A predicate on records. A field that has its default value matches every record."""

    plugin: str | None = None
    sandbox: str | None = None
    """A prefix of the sandbox's id."""
    kinds: tuple[str, ...] = ()
    decision: str | None = None
    target: str | None = None
    """A substring of the record's `target` or `call`, with the wildcards * and ?."""
    since: float = 0

    def __call__(self, record: AuditRecord) -> bool:
        return (
            self.plugin in (None, record["plugin"])
            and record["sandbox"].startswith(self.sandbox or "")
            and (not self.kinds or record["kind"] in self.kinds)
            and self.decision in (None, record["decision"])
            and record["time"] >= self.since
            and (not self.target or self._matches_target(record))
        )

    def _matches_target(self, record: AuditRecord) -> bool:
        pattern = f"*{self.target}*".replace("[", "[[]")
        return fnmatchcase(record["target"], pattern) or fnmatchcase(record["call"], pattern)


class _FileIdentity(NamedTuple):
    inode: int
    first_line: bytes
    """Needed because a new file may reuse the inode of a deleted one."""


class AuditReader:
    """An incremental reader, which keeps its offset in each of the log's files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[_FileIdentity, int] = {}

    def read_new_records(self) -> Iterator[AuditRecord]:
        """Yield the records that were written since the previous call, oldest first.

        The record of a call's start is omitted if the record of its end is among them.
        """
        with ExitStack() as stack:
            # Open the newest first: a concurrent rotation then repeats a file, and never skips one.
            files = []
            for path in reversed(get_log_paths(self._path)):
                with suppress(FileNotFoundError):
                    files.append(stack.enter_context(path.open("rb")))
            lines = [line for file in reversed(files) for line in self._read_new_lines(file)]
        ended_call_ids = {line.rpartition(_ENDS_KEY)[2] for line in lines if _ENDS_KEY in line}
        for line in lines:
            has_ended = _BEGINS_KEY in line and line.rpartition(_BEGINS_KEY)[2] in ended_call_ids
            if not has_ended and (record := _parse_record(line)):
                yield record

    def follow_records(self) -> Iterator[AuditRecord]:
        """Yield new records as they are written, without end."""
        while True:
            yield from self.read_new_records()
            time.sleep(_POLL_INTERVAL)

    def _read_new_lines(self, file: BinaryIO) -> Iterator[bytes]:
        identity = _FileIdentity(os.fstat(file.fileno()).st_ino, file.readline(512))
        file.seek(self._offsets.setdefault(identity, 0))
        for line in file:
            if not line.endswith(b"\n"):
                return
            self._offsets[identity] += len(line)
            yield line


def read_records(path: str | os.PathLike[str]) -> Iterator[AuditRecord]:
    """Yield every complete record of the log at `path`. A log that does not exist has none."""
    return AuditReader(Path(path).expanduser()).read_new_records()


def _parse_record(line: bytes) -> AuditRecord | None:
    """Return the record in `line`, or None if it is damaged or has another format version."""
    try:
        # A writer that crashed mid-line leaves a partial record in front of the next one.
        record: AuditRecord = decode_line(_RECORD_PREFIX + line.rpartition(_RECORD_PREFIX)[2])
    except InvalidLine:
        return None
    is_valid = (
        record["v"] == FORMAT_VERSION
        and all(isinstance(record.get(key), str) for key in _STRING_FIELDS)
        and all(isinstance(record.get(key), int | float) for key in _NUMBER_FIELDS)
    )
    return record if is_valid else None

"""The record of the temporary names in a workspace, so that they can be removed after a kill.

Each writer has one journal file in `<state directory>/undo/.open`. It is locked while the writer
is alive, and removed when the writer closes.
"""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seamkit.providers.portable.archive.extractor import TEMPORARY_NAME_PATTERN
from seamkit.providers.portable.archive.records import InvalidArchive, validate_member_path
from seamkit.providers.portable.fs.regular_files import write_all
from seamkit.providers.workspace.formats import encode_state
from seamkit.providers.workspace.undo.entries import (
    LogHeader,
    create_private_directory,
    encode_line,
)

JOURNAL_DIRECTORY_NAME = ".open"


class TemporaryName(NamedTuple):
    temporary_path: str
    path: str
    old_version: str | None = None
    """The host's version that `temporary_path` may receive. None if it only has staged content."""
    new_version: str | None = None


class TemporaryNameJournal:
    def __init__(self, header: LogHeader) -> None:
        self.has_leftovers = False
        self._header = header
        self._path = ""
        self._fd: int | None = None

    def record(self, name: TemporaryName) -> None:
        if self._fd is None:
            self._fd = self._create_file()
        write_all(self._fd, encode_line(name))

    def close(self) -> None:
        if self._fd is None:
            return
        fd, self._fd = self._fd, None
        if not self.has_leftovers:
            with suppress(OSError):
                os.unlink(self._path)
        os.close(fd)

    def _create_file(self) -> int:
        directory = self._header.directory.parent / JOURNAL_DIRECTORY_NAME
        create_private_directory(directory)
        name = f"{_hash_workspace(self._header.workspace)}-{os.urandom(8).hex()}"
        self._path = str(directory / name)
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            fields = {"id": self._header.id, "workspace": self._header.workspace}
            write_all(fd, encode_state(fields | {"kind": self._header.kind}))
        except BaseException:
            os.unlink(self._path)
            os.close(fd)
            raise
        return fd


def list_journals(undo_directory: Path, workspace: str | None) -> list[Path]:
    """Return the journal files of `workspace`, or of every workspace if it is None."""
    prefix = "" if workspace is None else _hash_workspace(workspace)
    return list((undo_directory / JOURNAL_DIRECTORY_NAME).glob(f"{prefix}*"))


def decode_names(lines: list[bytes]) -> Iterator[TemporaryName]:
    """Skip an invalid line. A truncated line's name was never created."""
    for line in lines:
        with suppress(ValueError, TypeError, InvalidArchive):
            name = TemporaryName(*json.loads(line))
            validate_member_path(name.temporary_path)
            validate_member_path(name.path)
            if re.search(TEMPORARY_NAME_PATTERN, name.temporary_path):
                yield name


def _hash_workspace(workspace: str) -> str:
    return hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]

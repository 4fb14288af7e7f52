"""Writing an undo log. `entries` describes the format."""

import errno
import logging
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from seamkit.capabilities.errors import ProviderError, SeamkitError, create_file_error
from seamkit.providers.portable.archive.conditional_extractor import DISK_FULL_ERRNOS
from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.fs.regular_files import write_all
from seamkit.providers.workspace.undo.entries import (
    BeginEntry,
    EndEntry,
    Entry,
    FileChange,
    GitEntry,
    LogHeader,
    LogKind,
    RacingWriteEntry,
    UndoneEntry,
    encode_line,
    get_undo_directory,
    open_log_file,
)
from seamkit.providers.workspace.undo.open_file import OpenFile
from seamkit.providers.workspace.undo.saved_versions import copy_file, save_version
from seamkit.providers.workspace.undo.temporaries import TemporaryName, TemporaryNameJournal

MAX_WATCHED_FILE_COUNT = 64
MAX_WATCHED_SIZE = 64 << 20
"""Watched files are deleted, so their blocks are not freed until they are closed."""

logger = logging.getLogger("seamkit")


class UndoLog:
    """The changes that one sandbox, undo or restore makes to the host's `workspace`.

    Nothing is created before the first record. Several instances may append to the same log.
    """

    def __init__(
        self, state_directory: Path, log_id: str, workspace: str, kind: LogKind = LogKind.SANDBOX
    ) -> None:
        self.header = LogHeader(get_undo_directory(state_directory) / log_id, kind, workspace)
        self._saved_directory = str(self.header.saved_directory)  # Joining a `Path` is slow.
        self._temporary_names = TemporaryNameJournal(self.header)
        self._written_versions: dict[str, str] = {}
        self._watched_files: deque[tuple[str, OpenFile]] = deque()
        self._watched_size = 0
        self._fd: int | None = None
        self._lock = threading.Lock()

    def create(self) -> None:
        """Create the log and its directory for saved versions, unless they exist."""
        with self._lock, self._translate_errors():
            self._open_file()

    def close(self) -> None:
        while self._watched_files:
            self._release_file(*self._watched_files.popleft())
        self._watched_size = 0
        self._temporary_names.close()
        with self._lock:
            if self._fd is not None:
                fd, self._fd = self._fd, None
                os.close(fd)

    def needs_saving(self, path: str, version: str) -> bool:
        """Return whether `version` exists, and is not what this log's writer put at `path`."""
        return version not in (ABSENT_VERSION, self._written_versions.get(path))

    def record_begin(self, batch: str, changes: dict[str, FileChange]) -> None:
        self._append_entry(BeginEntry(type="begin", batch=batch, changes=changes))

    def record_end(
        self, batch: str, changes: Mapping[str, FileChange], unapplied_paths: set[str]
    ) -> None:
        for path, change in changes.items():
            if path in unapplied_paths or change.new_version == ABSENT_VERSION:
                self._written_versions.pop(path, None)
            else:
                self._written_versions[path] = change.new_version
        with suppress(SeamkitError):  # Without this entry, undo checks which changes were made.
            self._append_entry(
                EndEntry(type="end", batch=batch, unapplied_paths=sorted(unapplied_paths))
            )

    def record_git(self, record: Mapping[str, object]) -> None:
        """Store a `GitChangeRecord`, before its changes are made. Any thread may call this."""
        self._append_entry(GitEntry(type="git", record=record))

    def record_undone(self, undo_id: str, entry_count: int) -> None:
        self._append_entry(UndoneEntry(type="undone", undo_id=undo_id, entry_count=entry_count))

    def record_temporary_name(self, name: TemporaryName) -> None:
        """Call before the name is created, or receives a version of the host's."""
        try:
            self._temporary_names.record(name)
        except OSError as error:
            raise self._create_error(error) from error

    def keep_temporary_names(self) -> None:
        """Have the next open clean up the recorded names, since one of them still exists."""
        self._temporary_names.has_leftovers = True

    def save_version(self, root: RootDirectory, path: str, saved_name: str) -> None:
        """Raise `FileNotFoundError` if `path` does not exist."""
        try:
            save_version(root, path, f"{self._saved_directory}/{saved_name}")
        except OSError as error:
            if error.errno == errno.ENOENT and os.path.isdir(self._saved_directory):
                raise
            raise self._create_error(error) from error

    def save_racing_write(self, root: RootDirectory, temporary_path: str, path: str) -> None:
        """Save a version of `path` that a host process wrote and that is at `temporary_path`."""
        saved_name = self._record_racing_write(path)
        self.save_version(root, temporary_path, saved_name)
        self._report_racing_write(path, saved_name)

    def watch_file(self, path: str, file: OpenFile) -> None:
        """Take ownership of `file`, which was displaced from `path`. Save it if it changes.

        A process that resolved `path` just before the rename may not have finished `open` yet,
        and no check can detect that process.
        """
        self._watched_files.append((path, file))
        self._watched_size += file.status.st_size
        while (
            len(self._watched_files) > MAX_WATCHED_FILE_COUNT
            or self._watched_size > MAX_WATCHED_SIZE
        ):
            path, file = self._watched_files.popleft()
            self._watched_size -= file.status.st_size
            self._release_file(path, file)

    def _release_file(self, path: str, file: OpenFile) -> None:
        with file:
            if not file.is_modified():
                return
            try:
                saved_name = self._record_racing_write(path)
                copy_file(file.fd, f"{self._saved_directory}/{saved_name}")
            except (OSError, SeamkitError) as error:
                logger.error("a concurrent write to %r could not be saved: %s", path, error)
            else:
                self._report_racing_write(path, saved_name)

    def _record_racing_write(self, path: str) -> str:
        saved_name = os.urandom(8).hex()
        self._append_entry(RacingWriteEntry(type="race", path=path, saved_name=saved_name))
        return saved_name

    def _report_racing_write(self, path: str, saved_name: str) -> None:
        logger.warning(
            "%r was written on the host while sync replaced it. That version is saved at %s/%s",
            path,
            self._saved_directory,
            saved_name,
        )

    def _append_entry(self, entry: Entry) -> None:
        line = encode_line(entry)
        with self._lock, self._translate_errors():
            write_all(self._open_file(), line)

    def _open_file(self) -> int:
        if self._fd is None:
            self._fd = open_log_file(self.header)
        return self._fd

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._create_error(error) from error

    def _create_error(self, error: OSError) -> SeamkitError:
        directory = str(self.header.directory)
        if error.errno in DISK_FULL_ERRNOS:
            return create_file_error(
                error.errno,
                f"{error.strerror} (on the host) for the undo log, so the change was not made. "
                "Free disk space or run seamkit gc, and then retry",
                directory,
            )
        # Not an OSError, which the extractor would treat as a conflict on one path.
        return ProviderError(
            f"cannot write the undo log {directory} ({error.strerror}), so the change was not "
            "made. Make it writable or set SEAMKIT_STATE_DIR, and then retry."
        )

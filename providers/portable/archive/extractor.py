"""Two-phase extraction, so that a truncated or invalid archive, or a full disk, changes nothing.

First every member is written to a staging path: a file under a temporary name in its final
directory, and a new directory under a temporary name with its whole subtree. Then `commit`
renames each staging path to its final path.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from seamkit.providers.portable.archive.records import (
    DIRECTORY,
    FILE,
    MORE,
    SYMLINK,
    InvalidArchive,
    Record,
    RecordDecoder,
)
from seamkit.providers.portable.archive.root_directory import (
    RootDirectory,
    list_path_prefixes,
    set_mode,
)
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE, create_os_error, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Self

TEMPORARY_NAME_PATTERN = r"\.seamkit-[0-9a-f]{16}"
"""The regex of a temporary name."""

_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW


class ArchiveExtractor:
    """Merges an archive into the real path `destination`, and replaces existing files.

    Paths are relative to the nearest existing directory at or above `destination`.
    """

    def __init__(self, destination: str) -> None:
        base = destination
        while not os.path.isdir(base):
            base = os.path.dirname(base)
        self._root = RootDirectory(base)
        self._prefix = destination[len(base) :].lstrip("/")
        self._owner = self._find_owner()
        # For each directory, the path at which its members are created.
        self._staging_directories = {"": ""}
        # The staging path that `commit` renames to each final path.
        self._pending_renames: dict[str, str] = {}
        # Directory modes that would block the extraction if they were set before `commit`.
        self._deferred_modes: list[tuple[str, int]] = []
        # A directory, and a mode that new files in it are known to get without a chmod.
        self._verified_mode = ("", -1)
        self._preserves_mtimes = False
        self._current_path = ""
        self._current_staging_path = ""
        self._current_fd: int | None = None
        self._current_mtime_ns: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove every staging path that has not been committed."""
        with suppress(OSError):
            self._finish_file()
        while self._pending_renames:
            _, staging_path = self._pending_renames.popitem()
            with suppress(OSError):
                self._root.remove_tree(staging_path)
        self._root.close()

    def extract(self, chunks: Iterable[bytes]) -> None:
        """Decode, stage and commit a whole archive."""
        decoder = RecordDecoder()
        for chunk in chunks:
            self.add_records(decoder.feed(chunk))
        decoder.finish()
        self.commit()

    def add_records(self, records: Iterable[Record]) -> None:
        """Write `records` to their staging paths."""
        try:
            for record in records:
                self._add_record(record)
        except FileExistsError:
            raise InvalidArchive(f"the path {self._current_path!r} occurs twice") from None
        except OSError as error:
            raise self._add_path_to_error(error) from None

    def commit(self) -> None:
        """Rename every staging path to its final path."""
        try:
            self._finish_file()
            self._commit_changes()
        except OSError as error:
            raise self._add_path_to_error(error) from None

    def _add_path_to_error(self, error: OSError) -> OSError:
        absolute_path = self._root.get_absolute_path(self._current_path)
        return OSError(error.errno, error.strerror, absolute_path)

    def _commit_changes(self) -> None:
        for path, staging_path in list(self._pending_renames.items()):
            self._current_path = path
            self._install_path(staging_path, path)
            del self._pending_renames[path]
        for path, mode in reversed(self._deferred_modes):
            self._root.set_directory_mode(path, mode)

    def _install_path(self, staging_path: str, path: str) -> None:
        if self._root.is_directory(path) and self._root.is_directory(staging_path):
            # Another process created the directory during the extraction, so merge into it.
            for name in self._root.list_directory(staging_path):
                self._install_path(f"{staging_path}/{name}", f"{path}/{name}")
            self._root.remove_entry(staging_path, is_directory=True)
        else:
            self._replace_path(staging_path, path)

    def _replace_path(self, staging_path: str, path: str) -> None:
        self._root.rename(staging_path, path)

    def _add_record(self, record: Record) -> None:
        if record.kind == MORE:
            assert self._current_fd is not None  # The decoder accepts content only after a FILE.
            write_all(self._current_fd, record.body)
            return
        self._finish_file()
        if self._prefix and record.path:
            path = f"{self._prefix}/{record.path}"
        else:
            path = self._prefix or record.path
        self._current_path = path
        if record.kind == DIRECTORY:
            self._add_directory(path, record.mode)
        elif path in self._staging_directories:
            raise create_os_error(errno.EISDIR, path)
        elif record.kind == FILE:
            self._add_file(path, record)
        elif record.kind == SYMLINK:
            staging_path, _ = self._allocate_staging_path(path, is_directory=False)
            parent_fd, name = self._root.resolve_parent(staging_path)
            os.symlink(record.body, name, dir_fd=parent_fd)
            self._set_owner(parent_fd, name)

    def _add_directory(self, path: str, mode: int | None = None) -> None:
        """Stage a directory unless it exists. Without a `mode`, the umask decides."""
        if path in self._staging_directories:
            return
        parent = path.rpartition("/")[0]
        if self._ensure_staging_directory(parent) == parent and self._root.is_directory(path):
            self._staging_directories[path] = path
            return
        staging_path, _ = self._allocate_staging_path(path, is_directory=True)
        parent_fd, name = self._root.resolve_parent(staging_path)
        try:
            os.mkdir(name, 0o777 if mode is None else 0o700, dir_fd=parent_fd)
        except OSError:
            self._pending_renames.pop(path, None)
            raise
        self._staging_directories[path] = staging_path
        self._set_owner(parent_fd, name)
        if mode is not None:
            self._root.set_directory_mode(staging_path, mode | 0o700)
            if mode & 0o700 != 0o700:
                self._deferred_modes.append((path, mode))

    def _add_file(self, path: str, record: Record) -> None:
        staging_path, is_replacement = self._allocate_staging_path(path, is_directory=False)
        parent_fd, name = self._root.resolve_parent(staging_path)
        fd = self._current_fd = os.open(name, _CREATE_FLAGS, record.mode, dir_fd=parent_fd)
        self._current_staging_path = staging_path
        # By default a replacement has the current time, to be newer than what was built from it.
        has_current_time = is_replacement and not self._preserves_mtimes
        self._current_mtime_ns = None if has_current_time else record.mtime_ns
        if record.size > READ_CHUNK_SIZE:
            _require_free_space(fd, record.size)
        self._set_owner(parent_fd, name)
        self._ensure_mode(fd, staging_path.rpartition("/")[0], record.mode)
        write_all(fd, record.body)

    def _ensure_mode(self, fd: int, directory: str, mode: int) -> None:
        """Call chmod only if the umask requires it. It costs a tenth of a small file's time."""
        if self._verified_mode != (directory, mode):
            if stat.S_IMODE(os.fstat(fd).st_mode) == mode:
                self._verified_mode = directory, mode
            else:
                set_mode(fd, mode)

    def _finish_file(self) -> None:
        if self._current_fd is not None:
            fd, self._current_fd = self._current_fd, None
            try:
                if self._current_mtime_ns is not None:
                    os.utime(fd, ns=(self._current_mtime_ns, self._current_mtime_ns))
            finally:
                os.close(fd)

    def _discard_file(self) -> None:
        """Remove the staging path of the file that was finished last."""
        self._root.remove_entry(self._current_staging_path, is_directory=False)
        self._pending_renames.pop(self._current_path, None)

    def _ensure_staging_directory(self, directory: str) -> str:
        """Return where to create the members of `directory`. Stage it if it had no record."""
        if directory not in self._staging_directories:
            for path in list_path_prefixes(directory):
                self._add_directory(path)
        return self._staging_directories[directory]

    def _allocate_staging_path(self, path: str, *, is_directory: bool) -> tuple[str, bool]:
        """Return the staging path for `path`, and whether `path` exists."""
        parent, separator, name = path.rpartition("/")
        staging_parent = self._ensure_staging_directory(parent)
        if staging_parent != parent:
            return f"{staging_parent}/{name}", False
        if path in self._pending_renames:
            raise InvalidArchive(f"the path {path!r} occurs twice, or with two file types")
        status = self._root.lstat(path)
        if status:
            self._check_replaceable(stat.S_ISDIR(status.st_mode), is_directory)
        staging_path = f"{parent}{separator}.seamkit-{os.urandom(8).hex()}"
        self._pending_renames[path] = staging_path
        return staging_path, status is not None

    def _check_replaceable(self, is_directory: bool, becomes_directory: bool) -> None:
        if is_directory:
            raise create_os_error(errno.EISDIR, self._current_path)
        if becomes_directory:
            raise OSError(errno.ENOTDIR, "A file or symlink exists at the path of a directory")

    def _find_owner(self) -> tuple[int, int] | None:
        """Return the directory's uid and gid if root is extracting into another user's."""
        status = os.fstat(self._root.get_directory_fd(""))
        return (status.st_uid, status.st_gid) if status.st_uid and not os.geteuid() else None

    def _set_owner(self, parent_fd: int, name: str) -> None:
        if self._owner:
            with suppress(PermissionError):
                os.chown(name, *self._owner, dir_fd=parent_fd, follow_symlinks=False)


def _require_free_space(fd: int, size: int) -> None:
    file_system = os.fstatvfs(fd)
    free_size = file_system.f_bavail * file_system.f_frsize
    if file_system.f_blocks and size > free_size:
        raise OSError(errno.ENOSPC, f"No space left for {size:,} bytes; {free_size:,} are free")

"""Compare-and-swap extraction: a path is replaced or removed only if it has an expected version."""

from __future__ import annotations

import errno
import os

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
    create_hasher,
    is_symlink_version,
    make_file_version,
    make_symlink_version,
    read_version,
)
from seamkit.providers.portable.archive.extractor import ArchiveExtractor
from seamkit.providers.portable.archive.records import (
    DIRECTORY,
    FILE,
    MORE,
    SYMLINK,
    InvalidArchive,
    Record,
)
from seamkit.providers.portable.archive.root_directory import list_path_prefixes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_PER_PATH_ERRNOS = (
    errno.EACCES,
    errno.EBUSY,
    errno.EEXIST,
    errno.EILSEQ,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EPERM,
    errno.EROFS,
)
"""These reject one path. Any other error, such as a full disk, aborts the whole extraction."""

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
DISK_FULL_REMEDY = "Each file has its old or its new version. To continue, free disk space"


class VersionChanges:
    """The changes to apply to a tree.

    Args:
        new_versions: The authorized version of each path, or `ABSENT_VERSION` to remove it. The
            archive's content may be newer than this version, but its file type must match.
        expected_versions: The version that a path must have for its change to be applied. A path
            that is missing here must not exist.
        preserves_mtimes: Give a replaced file the archive's mtime, not the current time.
    """

    def __init__(
        self,
        new_versions: Mapping[str, str],
        expected_versions: Mapping[str, str] | None = None,
        *,
        preserves_mtimes: bool = False,
    ) -> None:
        self.preserves_mtimes = preserves_mtimes
        self.new_versions = new_versions
        get_expected_version = (expected_versions or {}).get
        self.expected_versions = {
            path: get_expected_version(path, ABSENT_VERSION) for path in new_versions
        }
        self.written_paths = [path for path, new in new_versions.items() if new != ABSENT_VERSION]
        self.removed_paths = [path for path, new in new_versions.items() if new == ABSENT_VERSION]


class ApplyResult:
    """The result of applying a `VersionChanges`.

    `applied_versions` has the version that each changed path has afterwards. `rejected_paths` are
    unchanged. A path that the archive omitted, or had with another file type or with less content
    than its declared size, is in neither.
    """

    def __init__(self) -> None:
        self.applied_versions: dict[str, str] = {}
        self.rejected_paths: list[str] = []


class ConditionalExtractor(ArchiveExtractor):
    """Applies `changes` to the directory `root`. The archive may contain only the written paths."""

    def __init__(self, root: str, changes: VersionChanges) -> None:
        os.stat(root)  # Raises for a missing root, which the base class would create.
        super().__init__(root)
        self._changes = changes
        self._preserves_mtimes = changes.preserves_mtimes
        self._remaining_size = 0
        # UNKNOWN_VERSION marks a file that is incomplete, or a removal that has not succeeded.
        self._result_versions: dict[str, str] = {}
        self._rejected_paths: set[str] = set()
        self._is_skipping_member = False
        self._current_mode = 0
        self._hasher = create_hasher()

    def get_result(self) -> ApplyResult:
        """Call after `commit`."""
        result = ApplyResult()
        for path, version in self._result_versions.items():
            if version == UNKNOWN_VERSION or (
                version != ABSENT_VERSION and self._is_rejected(path)
            ):
                result.rejected_paths.append(path)
            else:
                result.applied_versions[path] = version
        return result

    def _add_path_to_error(self, error: OSError) -> OSError:
        if error.errno in DISK_FULL_ERRNOS:
            error = OSError(error.errno, f"{error.strerror}. {DISK_FULL_REMEDY}")
        return super()._add_path_to_error(error)

    def _is_rejected(self, path: str) -> bool:
        return bool(self._rejected_paths) and not self._rejected_paths.isdisjoint(
            list_path_prefixes(path)
        )

    def _add_record(self, record: Record) -> None:
        if record.kind != MORE:
            self._finish_file()
            self._is_skipping_member = not self._accept_member(record)
        if self._is_skipping_member:
            return
        try:
            if record.kind != MORE:
                self._require_expected_path(record.path)
            super()._add_record(record)
        except OSError as error:
            # An incomplete file may be in a staged directory, which `commit` renames as a whole.
            if self._current_fd is not None or error.errno not in _PER_PATH_ERRNOS:
                raise
            self._rejected_paths.add(self._current_path)
            self._is_skipping_member = True
            return
        self._hasher.update(record.body)
        self._remaining_size -= len(record.body)

    def _require_expected_path(self, path: str) -> None:
        """The members of a staged directory are installed with it, without a check of their own."""
        self._current_path = path
        if self._changes.expected_versions[path] != ABSENT_VERSION and not self._root.lstat(path):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))

    def _accept_member(self, record: Record) -> bool:
        """Start tracking the member. Return False if its file type is not the authorized one."""
        new_version = self._changes.new_versions.get(record.path, ABSENT_VERSION)
        if new_version == ABSENT_VERSION or record.path in self._result_versions:
            raise InvalidArchive(f"the path {record.path!r} was not requested, or occurs twice")
        if record.kind != _get_record_kind(new_version):
            return False
        if record.kind == DIRECTORY:
            self._result_versions[record.path] = DIRECTORY_VERSION
        elif record.kind == SYMLINK:
            self._result_versions[record.path] = make_symlink_version(record.body)
        else:
            self._result_versions[record.path] = UNKNOWN_VERSION
            self._current_mode, self._hasher = record.mode, create_hasher()
            self._remaining_size = record.size
        return True

    def _finish_file(self) -> None:
        if self._current_fd is None:
            return
        super()._finish_file()
        if self._remaining_size:  # The file changed while the sender read it.
            self._discard_file()
            del self._result_versions[self._current_path]
        else:
            version = make_file_version(self._current_mode, self._hasher.hexdigest())
            self._result_versions[self._current_path] = version

    def _check_replaceable(self, is_directory: bool, becomes_directory: bool) -> None:
        """Allow a change of file type. `_replace_path` checks the version at commit time."""

    def _commit_changes(self) -> None:
        for path in sorted(self._changes.removed_paths, reverse=True):
            self._result_versions[path] = UNKNOWN_VERSION
            try:
                self._remove_path(path)
            except OSError as error:
                if error.errno not in _PER_PATH_ERRNOS:
                    raise
        for path, staging_path in list(self._pending_renames.items()):
            if path in self._rejected_paths:
                continue
            try:
                self._install_path(staging_path, path)
                del self._pending_renames[path]
            except OSError as error:
                if error.errno not in _PER_PATH_ERRNOS:
                    raise
                self._rejected_paths.add(path)

    def _remove_path(self, path: str) -> None:
        version = read_version(self._root, path)
        if version != UNKNOWN_VERSION and version == self._changes.expected_versions[path]:
            self._root.remove_entry(path, is_directory=version == DIRECTORY_VERSION)
        elif version != ABSENT_VERSION:
            return
        self._result_versions[path] = ABSENT_VERSION

    def _replace_path(self, staging_path: str, path: str) -> None:
        # A parent directory that was staged without a record must not exist.
        is_written = self._changes.new_versions.get(path, ABSENT_VERSION) != ABSENT_VERSION
        expected_version = self._changes.expected_versions[path] if is_written else ABSENT_VERSION
        version = read_version(self._root, path)
        if version == UNKNOWN_VERSION or version != expected_version:
            self._rejected_paths.add(path)
            self._root.remove_tree(staging_path)
            return
        # rename() cannot replace a directory with a file, or a file with a directory.
        is_directory = version == DIRECTORY_VERSION
        if is_directory or (version != ABSENT_VERSION and self._root.is_directory(staging_path)):
            self._root.remove_entry(path, is_directory=is_directory)
        super()._replace_path(staging_path, path)


def _get_record_kind(version: str) -> int:
    if version == DIRECTORY_VERSION:
        return DIRECTORY
    return SYMLINK if is_symlink_version(version) else FILE

"""Applies changes to the host's workspace, so that no version that the user wrote is lost.

A file is replaced in four steps: check its version, save it in the undo log, exchange it with the
staged file, and check the displaced inode again. If a host process has written it in between, or
has it open for writing, the exchange is reversed and the path is rejected.
"""

import os
import stat
from contextlib import suppress

from seamkit.capabilities.errors import SeamkitError
from seamkit.providers.portable.archive.conditional_extractor import (
    ConditionalExtractor,
    VersionChanges,
)
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
    read_version,
)
from seamkit.providers.portable.archive.root_directory import set_mode
from seamkit.providers.portable.fs.atomic import generate_temporary_path
from seamkit.providers.workspace.undo.entries import FileChange
from seamkit.providers.workspace.undo.log import UndoLog
from seamkit.providers.workspace.undo.open_file import OpenFile, is_stable_at, open_regular_file
from seamkit.providers.workspace.undo.renames import exchange_paths, rename_without_replacing
from seamkit.providers.workspace.undo.temporaries import TemporaryName

# Not security.capability, which would grant its privileges to the sandbox's content.
_COPIED_ATTRIBUTE_PREFIXES = ("user.", "system.posix_acl_access", "security.selinux")

_NEW_DIRECTORY = FileChange(ABSENT_VERSION, DIRECTORY_VERSION, "")


class HostWriter(ConditionalExtractor):
    """Applies `changes` to the workspace of `undo_log`, and records them there."""

    def __init__(self, changes: VersionChanges, undo_log: UndoLog) -> None:
        super().__init__(undo_log.header.workspace, changes)
        self._undo_log = undo_log
        self._batch = os.urandom(6).hex()
        self._file_changes: dict[str, FileChange] = {}
        self._unapplied_paths: set[str] = set()
        # Those that may have a host version, which `close` must not remove.
        self._unverified_paths: set[str] = set()

    def close(self) -> None:
        if self._unverified_paths:
            self._undo_log.keep_temporary_names()
            self._pending_renames = {
                path: staging_path
                for path, staging_path in self._pending_renames.items()
                if not any(name.startswith(staging_path) for name in self._unverified_paths)
            }
        super().close()

    def _add_path_to_error(self, error: OSError) -> OSError:
        # An error of the undo log has its own path and remedy.
        return error if isinstance(error, SeamkitError) else super()._add_path_to_error(error)

    def _allocate_staging_path(self, path: str, *, is_directory: bool) -> tuple[str, bool]:
        staging_path, exists = super()._allocate_staging_path(path, is_directory=is_directory)
        if path in self._pending_renames:
            self._undo_log.record_temporary_name(TemporaryName(staging_path, path))
        return staging_path, exists

    def _commit_changes(self) -> None:
        changes = self._file_changes = self._list_file_changes()
        if not changes:
            return
        self._undo_log.record_begin(self._batch, changes)
        super()._commit_changes()
        self._unapplied_paths.update(self.get_result().rejected_paths, self._rejected_paths)
        self._undo_log.record_end(self._batch, changes, self._unapplied_paths)

    def _list_file_changes(self) -> dict[str, FileChange]:
        changes = {
            path: _NEW_DIRECTORY
            for path, staging_path in self._staging_directories.items()
            if staging_path != path
        }
        new_versions = dict.fromkeys(self._changes.removed_paths, ABSENT_VERSION)
        for index, (path, version) in enumerate((new_versions | self._result_versions).items()):
            if version == DIRECTORY_VERSION and path not in changes:
                continue  # The directory exists.
            old_version = self._changes.expected_versions[path]
            needs_saving = self._undo_log.needs_saving(path, old_version)
            changes[path] = FileChange(
                old_version, version, f"{self._batch}-{index}" if needs_saving else ""
            )
        return changes

    def _remove_path(self, path: str) -> None:
        if not self._root.lstat(path):
            self._unapplied_paths.add(path)
        elif not (self._prepare_displacement(path) and self._remove_prepared_path(path)):
            return
        self._result_versions[path] = ABSENT_VERSION

    def _replace_path(self, staging_path: str, path: str) -> None:
        try:
            is_applied = self._install_staged_path(staging_path, path)
        except FileExistsError, FileNotFoundError:  # A host process created or removed `path`.
            is_applied = False
        if not is_applied:
            self._rejected_paths.add(path)
            if staging_path not in self._unverified_paths:
                self._root.remove_tree(staging_path)

    def _install_staged_path(self, staging_path: str, path: str) -> bool:
        change = self._file_changes[path]
        if change.old_version == ABSENT_VERSION:
            rename_without_replacing(self._root, staging_path, path)
            return True
        if not self._prepare_displacement(path, staging_path):
            return False
        if change.old_version != DIRECTORY_VERSION:
            self._record_displacement(staging_path, path)
            if exchange_paths(self._root, staging_path, path):
                self._unverified_paths.add(staging_path)
                return self._verify_exchange(staging_path, path)
        return self._remove_prepared_path(path, staging_path)

    def _prepare_displacement(self, path: str, staging_path: str | None = None) -> bool:
        """Save `path`, and copy its attributes. Return False unless it has the old version."""
        change = self._file_changes[path]
        if file := open_regular_file(self._root, path):
            with file:
                if not file.is_stable_at(change.old_version):
                    return False
                if staging_path:
                    self._copy_attributes(file, staging_path)
        elif not self._has_version(path, change.old_version):
            return False
        if change.saved_name:
            self._undo_log.save_version(self._root, path, change.saved_name)
        return True

    def _verify_exchange(self, staging_path: str, path: str) -> bool:
        """Remove the displaced version if it is unchanged. Otherwise put it back."""
        change = self._file_changes[path]
        if self._discard_if_stable(staging_path, path, change.old_version):
            return True
        with suppress(FileNotFoundError):
            exchange_paths(self._root, staging_path, path)
            if self._discard_if_stable(staging_path, path, change.new_version):
                return False
            # A host process has also written the new file, and that is the later write.
            exchange_paths(self._root, staging_path, path)
        self._save_racing_write(staging_path, path)
        return False

    def _remove_prepared_path(self, path: str, staging_path: str | None = None) -> bool:
        """Remove `path` unless it has changed, and rename `staging_path`, if any, to it."""
        old_version = self._file_changes[path].old_version
        if old_version == DIRECTORY_VERSION:
            self._root.remove_entry(path, is_directory=True)
            if staging_path:
                rename_without_replacing(self._root, staging_path, path)
            return True
        temporary_path = generate_temporary_path(os.path.dirname(path))
        self._record_displacement(temporary_path, path)
        self._root.rename(path, temporary_path)
        self._unverified_paths.add(temporary_path)
        is_applied = True
        if staging_path:
            is_applied = is_stable_at(self._root, temporary_path, old_version) and self._try_rename(
                staging_path, path
            )
        if is_applied and self._discard_if_stable(temporary_path, path, old_version):
            return True
        if self._try_rename(temporary_path, path):
            self._unverified_paths.remove(temporary_path)
            return False
        self._save_racing_write(temporary_path, path)
        return is_applied and staging_path is not None

    def _try_rename(self, source: str, destination: str) -> bool:
        try:
            rename_without_replacing(self._root, source, destination)
        except FileExistsError:
            return False
        return True

    def _record_displacement(self, temporary_path: str, path: str) -> None:
        old_version, new_version, _ = self._file_changes[path]
        name = TemporaryName(temporary_path, path, old_version, new_version)
        self._undo_log.record_temporary_name(name)

    def _discard_if_stable(self, temporary_path: str, path: str, version: str) -> bool:
        if file := open_regular_file(self._root, temporary_path):
            if not file.is_stable_at(version):
                file.close()
                return False
            self._undo_log.watch_file(path, file)
            self._root.remove_entry(temporary_path, is_directory=False)
        elif self._has_version(temporary_path, version):
            self._root.remove_tree(temporary_path)
        else:
            return False
        self._unverified_paths.remove(temporary_path)
        return True

    def _save_racing_write(self, temporary_path: str, path: str) -> None:
        self._undo_log.save_racing_write(self._root, temporary_path, path)
        if file := open_regular_file(self._root, temporary_path):
            self._undo_log.watch_file(path, file)
        is_directory = self._root.is_directory(temporary_path)
        self._root.remove_entry(temporary_path, is_directory=is_directory)
        self._unverified_paths.remove(temporary_path)

    def _has_version(self, path: str, version: str) -> bool:
        return version != UNKNOWN_VERSION and read_version(self._root, path) == version

    def _copy_attributes(self, old_file: OpenFile, staging_path: str) -> None:
        """Give a staged regular file the owner and the extended attributes of `old_file`."""
        names = _list_copied_attributes(old_file.fd)
        status, old_status = self._root.lstat(staging_path), old_file.status
        if not status or not stat.S_ISREG(status.st_mode):
            return
        if not names and (status.st_uid, status.st_gid) == (old_status.st_uid, old_status.st_gid):
            return
        if new_file := open_regular_file(self._root, staging_path):
            with new_file:
                for uid, gid in ((-1, old_status.st_gid), (old_status.st_uid, -1)):
                    with suppress(OSError):  # Only root can change the uid.
                        os.fchown(new_file.fd, uid, gid)
                for name in names:
                    with suppress(OSError):
                        os.setxattr(new_file.fd, name, os.getxattr(old_file.fd, name))
                set_mode(new_file.fd, stat.S_IMODE(status.st_mode))  # An ACL changes the mode.


def _list_copied_attributes(fd: int) -> list[str]:
    try:
        return [name for name in os.listxattr(fd) if name.startswith(_COPIED_ATTRIBUTE_PREFIXES)]
    except AttributeError, OSError:  # The platform or the file system has no extended attributes.
        return []

"""Apply masks by ownership, in a container whose root worker cannot mount.

A masked path gets a reserved uid, the gid of commands, and a mode that denies them access. Its
parent gets a reserved uid and the sticky bit, so that commands cannot rename or remove it. The
compartments without masks keep the capabilities that override all of this.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from contextlib import suppress

from seamkit.providers.portable.archive.extractor import TEMPORARY_NAME_PATTERN
from seamkit.providers.portable.fs import reserved_owner
from seamkit.providers.portable.fs.nofollow import PATH_MISSING_ERRNOS, PathHandle
from seamkit.providers.portable.mask_scan import HIDDEN, PINNED, READ_ONLY
from seamkit.providers.portable.path_rules import DirectoryRuleSet
from seamkit.providers.portable.paths import is_within_any
from seamkit.providers.portable.watch.inotify import IN_CREATE, IN_MOVED_TO
from seamkit.providers.worker.masks.scan_watcher import ScanWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from seamkit.providers.portable.mask_scan import MaskKind
    from seamkit.providers.portable.protocol.messages.masks import MaskMessage

USAGE_ATTRIBUTE = "user.seamkit.masked"
"""Set on the root of a copy that may contain reserved uids."""
SYSTEM_GIT_CONFIG = "/etc/gitconfig"
SAFE_DIRECTORY_SETTING = "\n[safe]\ndirectory = *\n"

_NO_RULES = DirectoryRuleSet((), "/")


class OwnershipMasker:
    """Commands run as `owner`, with `groups`. `host_directories` are the user's own files."""

    def __init__(
        self,
        owner: tuple[int, int],
        groups: Sequence[int],
        host_directories: Sequence[str],
        copy_root: str | None,
    ) -> None:
        reserved_owner.enable_reserved_uids()
        self.has_applied_masks = False
        self._owner, self._gids = owner, {owner[1], *groups}
        self._host_directories, self._copy_root = host_directories, copy_root
        self._read_only_directories: set[str] = set()
        self._read_only_mask_paths: set[str] = set()
        self._writable_paths: Sequence[str] | None = None
        """None unless `restrict_writes` made the rest of the copy read-only."""
        self._watcher = ScanWatcher()
        """Reports the entries that sync creates in read-only directories."""
        self._is_refresh_incomplete = False

    def can_apply(self, path: str) -> bool:
        return not is_within_any(path, self._host_directories)

    def apply_mask(self, mask: MaskMessage) -> None:
        """Apply `mask`. A removed path is skipped, because its inotify event is pending."""
        path, kind = mask["path"], mask["kind"]
        if not self.has_applied_masks:
            self._prepare_first_mask()
        self._protect_path(os.path.dirname(path), PINNED)
        if kind == READ_ONLY:
            is_known = path in self._read_only_mask_paths
            self._read_only_mask_paths.add(path)
            self._protect_tree(path, skips_known_directory=is_known)
        else:
            self._protect_path(path, kind)

    def restrict_writes(self, workspace: str, writable_paths: Sequence[str]) -> None:
        """Make the copy read-only outside `writable_paths`. Landlock permits chmod and utimes."""
        if not self._copy_root or is_within_any(workspace, writable_paths):
            return
        if not self.has_applied_masks:
            self._prepare_first_mask()
        self._writable_paths = writable_paths
        self._protect_tree(self._copy_root, skips_known_directory=False)

    def refresh(self) -> None:
        """Protect the new entries of read-only directories. Raises `OSError`."""
        watcher = self._watcher
        if not self._read_only_directories:
            return
        paths = {
            event.watched_path + event.name
            for event in watcher.read_events()
            if event.flags & (IN_CREATE | IN_MOVED_TO)
        }
        if watcher.has_overflowed or watcher.is_disabled or self._is_refresh_incomplete:
            watcher.has_overflowed = False
            directories = self._read_only_directories
            paths = {path for path in directories if os.path.dirname(path) not in directories}
        self._is_refresh_incomplete = True
        for path in paths:
            self._protect_tree(path, skips_known_directory=False)
        self._is_refresh_incomplete = False

    def remove_mask(self, path: str) -> None:
        """Give `path` back to the user of commands, with its original mode."""
        with suppress(OSError), PathHandle(path) as handle:
            status = os.fstat(handle.fd)
            if reserved_owner.is_reserved_uid(status.st_uid):
                if not stat.S_ISLNK(status.st_mode):
                    os.chmod(handle.proc_path, reserved_owner.get_original_mode(status) & 0o777)
                os.chown(handle.proc_path, *self._owner)
            if self._writable_paths is not None and not self._must_stay_writable(path):
                self._protect_path(path, READ_ONLY)

    def remove_stale_masks(self) -> None:
        """Remove the masks that an earlier worker left in the copy. No command may be running."""
        if not self._copy_root or not _may_have_masks(self._copy_root):
            return
        self.remove_mask(self._copy_root)
        for directory, directory_names, file_names in os.walk(self._copy_root):
            for name in (*directory_names, *file_names):
                if reserved_owner.is_reserved_uid(os.lstat(f"{directory}/{name}").st_uid):
                    self.remove_mask(f"{directory}/{name}")
        with suppress(OSError):
            os.removexattr(self._copy_root, USAGE_ATTRIBUTE)

    def _prepare_first_mask(self) -> None:
        if self._copy_root:
            with suppress(OSError):
                os.setxattr(self._copy_root, USAGE_ATTRIBUTE, b"1")
        # Git refuses a working tree that belongs to another user.
        with suppress(OSError), open(SYSTEM_GIT_CONFIG, "a+") as file:
            file.seek(0)
            if SAFE_DIRECTORY_SETTING not in file.read():
                file.write(SAFE_DIRECTORY_SETTING)
        self.has_applied_masks = True

    def _protect_tree(self, root: str, *, skips_known_directory: bool) -> None:
        """Make `root` and everything below it read-only, each directory before it is listed."""
        if skips_known_directory and root in self._read_only_directories:
            with suppress(OSError):
                status = os.lstat(root)
                if reserved_owner.is_reserved_uid(status.st_uid):
                    return
        pending = [root]
        while pending:
            path = pending.pop()
            if not self._must_stay_writable(path) and self._protect_path(path, READ_ONLY):
                self._watcher.add_watch(path + "/", _NO_RULES)
                self._read_only_directories.add(path)
                with suppress(FileNotFoundError, NotADirectoryError):
                    pending += [f"{path}/{name}" for name in os.listdir(path)]

    def _must_stay_writable(self, path: str) -> bool:
        """Return whether `path` is exempt from `restrict_writes`, and under no read-only mask."""
        if self._writable_paths is None:
            return False
        # Sync may rename a temporary file to a writable path.
        is_temporary = bool(re.fullmatch(TEMPORARY_NAME_PATTERN, os.path.basename(path)))
        is_exempt = is_temporary or is_within_any(path, self._writable_paths)
        return is_exempt and not is_within_any(path, self._read_only_mask_paths)

    def _protect_path(self, path: str, kind: MaskKind) -> bool:
        """Change the owner and mode of one entry, and return whether it is a directory."""
        try:
            with PathHandle(path) as handle:
                status = os.fstat(handle.fd)
                if self._needs_protection(status, kind):
                    self._change_owner(handle, status, kind)
                return stat.S_ISDIR(status.st_mode)
        except OSError as error:
            if error.errno not in PATH_MISSING_ERRNOS:
                self._is_refresh_incomplete = True
                raise OSError(error.errno, error.strerror, path) from None
            return False

    def _needs_protection(self, status: os.stat_result, kind: MaskKind) -> bool:
        """Return whether commands have more access than `kind` allows."""
        if status.st_uid == self._owner[0]:
            return True
        if stat.S_ISLNK(status.st_mode):
            return False
        access = status.st_mode >> 3 if status.st_gid in self._gids else status.st_mode
        if kind == PINNED and status.st_mode & stat.S_ISVTX:
            return False
        return bool(access & (0o7 if kind == HIDDEN else 0o2))

    def _change_owner(self, handle: PathHandle, status: os.stat_result, kind: MaskKind) -> None:
        mode = reserved_owner.get_original_mode(status) & 0o777
        # First, so that no command can change the mode afterwards.
        os.chown(handle.proc_path, reserved_owner.FIRST_RESERVED_UID + mode, self._owner[1])
        if stat.S_ISLNK(status.st_mode):
            return
        if kind == HIDDEN:
            os.chmod(handle.proc_path, 0)
        elif kind == PINNED and stat.S_ISDIR(status.st_mode):
            os.chmod(handle.proc_path, reserved_owner.get_sticky_mode(mode))
        else:
            os.chmod(handle.proc_path, reserved_owner.get_read_only_mode(mode))


def _may_have_masks(copy_root: str) -> bool:
    try:
        return bool(os.getxattr(copy_root, USAGE_ATTRIBUTE))
    except OSError as error:
        return error.errno != errno.ENODATA

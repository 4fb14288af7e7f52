"""Keep the masks consistent with a scan of the granted trees while the sandbox is open.

The required masks depend only on the scan. A mask that is no longer required stays mounted, so that
renaming a hidden file or breaking a symlink to it does not reveal it.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from seamkit.providers.portable.git.index import is_tracked_unchanged
from seamkit.providers.portable.git.repository import get_owning_repository
from seamkit.providers.portable.mask_scan import HIDDEN, PINNED
from seamkit.providers.portable.paths import is_within
from seamkit.providers.portable.protocol.messages.masks import MaskMessage
from seamkit.providers.portable.protocol.notices import (
    ExemptPathsNotice,
    MaskFailedNotice,
    NewMatchNotice,
    escape_unprintable,
)
from seamkit.providers.worker import syscalls
from seamkit.providers.worker.masks.excludes_file import write_excludes_file
from seamkit.providers.worker.masks.mounts import MaskMounter, is_mounted
from seamkit.providers.worker.masks.watched_scan import WatchedScan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from seamkit.providers.portable.mask_scan import MaskKind, RuleMatch
    from seamkit.providers.portable.path_rules import PathRuleMessage
    from seamkit.providers.portable.protocol.notices import Notice
    from seamkit.providers.worker.masks.ownership import OwnershipMasker

LOST_MASK_CONFIRMATIONS = 20
"""Consecutive updates that must find a mask missing, if inotify events never stop."""
MAX_NOTICES_PER_UPDATE = 10


class MaskManager:
    """Runs in the supervisor, whose mounts propagate to every compartment.

    Raises:
        OSError: `can_mount` is true, and a mask cannot be mounted.
    """

    def __init__(
        self,
        rules: Iterable[PathRuleMessage],
        roots: Iterable[str],
        *,
        workspace: str,
        state_directory: str,
        can_mount: bool,
        ownership: OwnershipMasker | None = None,
        ignore_patterns: str = "",
        send_notice: Callable[[Notice], None],
    ) -> None:
        self.has_missing_masks = False
        """Whether a required mask is not mounted, in which case no call may start."""
        self.exempt_paths: set[str] = set()
        self._workspace = workspace
        self._send_notice = send_notice
        self._excludes_path = f"{state_directory}/public/gitignore"
        self._ignore_patterns = ignore_patterns
        self._mounter = MaskMounter(f"{state_directory}/masks") if can_mount else None
        self._ownership = ownership
        self._mounted_kinds: dict[str, MaskKind] = {}
        """By the mask's current path. A mask stays with its file through a rename."""
        self._lost_mask_path: str | None = None
        self._lost_mask_count = 0
        self._deferred_paths: set[str] = set()
        """The results of the scan that `handle_events` left for `reconcile_masks`."""
        self._scan = WatchedScan(rules)
        self._scan.add_roots(roots)
        self._known_paths = self._get_result_paths()
        """The results of the scan that existed at first or have been reported."""
        os.makedirs(os.path.dirname(self._excludes_path), exist_ok=True)
        self._mount_masks(compartments_exist=False)
        self._write_excludes_file()
        self._send_exempt_paths()

    def fileno(self) -> int:
        """Return a descriptor that is readable when there are events, or -1 without inotify."""
        return self._scan.watcher.fd

    @property
    def lost_mask_path(self) -> str | None:
        """The printable path of a file whose mask cannot be mounted. No process may run."""
        if self._lost_mask_path is None:
            return None
        # A rename whose event has not been read yet makes a mask appear missing.
        watcher = self._scan.watcher
        is_unconfirmed = self._lost_mask_count < LOST_MASK_CONFIRMATIONS
        if is_unconfirmed and watcher.has_events() and not watcher.is_disabled:
            return None
        return escape_unprintable(self._lost_mask_path)

    def handle_events(self) -> None:
        """Mask the new matches, except those that a running command may be unable to finish.

        `git init` and `git clone` replace the config several times, which a mask would prevent.
        """
        if self._read_changes() or self.has_missing_masks:
            self._deferred_paths = self._find_deferrable_paths()
            self._update_masks()

    def reconcile_masks(self) -> None:
        """Mount every mask that the trees require."""
        if self._read_changes() or self.has_missing_masks or self._deferred_paths:
            self._deferred_paths = set()
            self._update_masks()

    def add_roots(self, roots: Iterable[str]) -> None:
        """Scan and mask more trees. Raises `OSError` as the constructor does."""
        previous_roots, previous_paths = list(self._scan.roots), self._get_result_paths()
        self._scan.add_roots(roots)
        if self._scan.roots != previous_roots:
            self._known_paths |= self._get_result_paths() - previous_paths
            self._mount_masks()
            self._publish_state()

    def get_required_masks(self) -> list[MaskMessage]:
        """Return every mask that the trees require, in mount order."""
        return self._scan.get_masks(self._deferred_paths)

    def _get_result_paths(self) -> set[str]:
        return {*self._scan.matches, *self._scan.unreadable_directories}

    def _read_changes(self) -> bool:
        """Update the scan, and return whether a mask may be missing."""
        if not self._scan.has_changes():
            return False
        changes, kinds = self._scan.read_changes(), self._mounted_kinds
        for source, destination in changes.renames:
            for path in [path for path in kinds if is_within(path, source)]:
                new_path = destination + path[len(source) :]
                kinds[new_path] = kinds.pop(path)
                self._known_paths.add(new_path)
                changes.affects_masks = True
        return (changes.affects_git_index and self._unmask_tracked_files()) or changes.affects_masks

    def _find_deferrable_paths(self) -> set[str]:
        """Return git's files in new repositories, and the new unreadable directories."""
        known_repositories = {None, *map(get_owning_repository, self._known_paths)}
        return (self._scan.unreadable_directories - self._known_paths) | {
            path
            for path, match in self._scan.matches.items()
            if match.only_protects_git and get_owning_repository(path) not in known_repositories
        }

    def _update_masks(self) -> None:
        """Mount the required masks. Report a failure instead of raising it."""
        had_missing_masks = self.has_missing_masks
        try:
            self._mount_masks()
        except OSError as error:
            if not had_missing_masks:
                path = self._get_display_path(error.filename)
                self._send_notice(
                    MaskFailedNotice(kind="mask_failed", path=path, error=str(error.strerror))
                )
        self._report_new_matches()
        self._publish_state()

    def _mount_masks(self, *, compartments_exist: bool = True) -> None:
        self.has_missing_masks, self._lost_mask_path = True, None
        masks, symlink_pins = self.get_required_masks(), self._watch_symlinks()
        mounts = _read_mounts() if masks or symlink_pins or self._mounted_kinds else {}
        self._mounted_kinds = {
            path: kind for path, kind in self._mounted_kinds.items() if path in mounts
        }
        is_complete = True
        ownership = self._ownership
        if not self._mounter:
            symlink_pins = [
                pin for pin in symlink_pins if ownership and ownership.can_apply(pin["path"])
            ]
        for mask in masks + symlink_pins:
            path = mask["path"]
            if ownership and ownership.can_apply(path):
                ownership.apply_mask(mask)
            elif not is_mounted(mask, mounts):
                if self._mounter is None:
                    is_complete = False
                    if mask["kind"] != PINNED and os.path.lexists(path):
                        self._lost_mask_path = self._get_display_path(path)
                    continue
                self._mounter.mount_mask(mask, compartments_exist=compartments_exist)
            if self._mounted_kinds.get(path) != HIDDEN:
                self._mounted_kinds[path] = mask["kind"]
        self.has_missing_masks = not is_complete
        self._lost_mask_count = self._lost_mask_count + 1 if self._lost_mask_path else 0

    def _watch_symlinks(self) -> list[MaskMessage]:
        """Watch the target of each matching symlink. Return the pins that prevent its removal."""
        pins = []
        for path, match in self._scan.matches.items():
            if match.is_symlink and path not in self._deferred_paths:
                pins.append(MaskMessage(path=path, kind=PINNED, is_directory=False))
                target = self._scan.get_maskable_target(path)
                if target:
                    self._scan.watch_path(target)
        return pins

    def _report_new_matches(self) -> None:
        matches = self._scan.matches
        new_paths = self._get_result_paths() - self._known_paths - self._deferred_paths
        self._known_paths |= new_paths
        for path in sorted(new_paths & matches.keys())[:MAX_NOTICES_PER_UPDATE]:
            display_path, rule = self._get_display_path(path), matches[path].rule_name
            self._send_notice(NewMatchNotice(kind="new_match", path=display_path, rule=rule))

    def _get_display_path(self, path: str) -> str:
        return os.path.relpath(path, self._workspace) if is_within(path, self._workspace) else path

    def _publish_state(self) -> None:
        self._write_excludes_file()
        if self.exempt_paths != self._scan.exempt_paths:
            self._send_exempt_paths()

    def _write_excludes_file(self) -> None:
        hidden_paths = {path for path, kind in self._mounted_kinds.items() if kind == HIDDEN}
        if self.has_missing_masks:
            masks = self.get_required_masks()
            hidden_paths |= {mask["path"] for mask in masks if mask["kind"] == HIDDEN}
        with suppress(OSError):  # A full disk must not terminate the sandbox.
            write_excludes_file(
                self._excludes_path, self._ignore_patterns, hidden_paths, self._workspace
            )

    def _send_exempt_paths(self) -> None:
        # In place, because the supervisor holds a reference to the set.
        self.exempt_paths.intersection_update(self._scan.exempt_paths)
        self.exempt_paths.update(self._scan.exempt_paths)
        self._send_notice(ExemptPathsNotice(kind="exempt_paths", paths=sorted(self.exempt_paths)))

    def _unmask_tracked_files(self) -> bool:
        """Unmask the files that became exempt, and return whether there were any.

        A checkout writes its files first and the index last.
        """
        paths = [path for path, match in self._scan.matches.items() if self._is_exempt(path, match)]
        for path in paths:
            if self._mounter:
                self._mounted_kinds.pop(path, None)
                self._mounter.unmount_mask(path)
            elif self._ownership and self._ownership.can_apply(path):
                self._ownership.remove_mask(path)
            self._scan.rescan_path(path)
        return bool(paths)

    def _is_exempt(self, path: str, match: RuleMatch) -> bool:
        if match.is_directory or not match.hides:
            return False
        if any(rule.hides and not rule.exempts_tracked_files for rule in match.rules):
            return False
        if path not in self._mounted_kinds or self._mounter is None or match.is_symlink:
            return is_tracked_unchanged(os.path.realpath(path))
        try:
            directory_fd = self._mounter.open_unmasked_directory(os.path.dirname(path))
        except OSError:
            return False
        try:
            return is_tracked_unchanged(path, directory_fd)
        finally:
            os.close(directory_fd)


def _read_mounts() -> dict[str, list[str]]:
    return syscalls.read_mount_table() if sys.platform == "linux" else {}

"""A mask scan that inotify keeps up to date."""

from __future__ import annotations

import os

from seamkit.providers.portable.mask_scan import MaskScan
from seamkit.providers.portable.path_rules import DirectoryRuleSet
from seamkit.providers.portable.paths import (
    add_trailing_slash,
    is_within,
    iterate_parents,
)
from seamkit.providers.portable.watch.inotify import (
    IN_ATTRIB,
    IN_CREATE,
    IN_ISDIR,
    IN_MOVED_FROM,
    IN_MOVED_TO,
)
from seamkit.providers.worker.masks.scan_watcher import ScanWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from seamkit.providers.portable.path_rules import PathRuleMessage
    from seamkit.providers.worker.masks.scan_watcher import ScanEvent

_NO_RULES = DirectoryRuleSet((), "/")


class TreeChanges:
    """What one batch of events changed, besides the matches."""

    def __init__(self) -> None:
        self.affects_masks = False
        """Whether a mask may be required, or may have been lost."""
        self.affects_git_index = False
        self.renames: list[tuple[str, str]] = []
        """The source and the destination of each."""


class WatchedScan(MaskScan):
    def __init__(self, rules: Iterable[PathRuleMessage]) -> None:
        super().__init__(rules)
        self.watcher = ScanWatcher()
        self.watched_paths: set[str] = set()
        """Paths that match no rule but whose replacement matters, such as a symlink's target."""

    def before_listing(self, directory: str, rules: DirectoryRuleSet) -> None:
        self.watcher.add_watch(directory, rules)

    def before_exempting(self, path: str) -> None:
        self.watcher.add_watch(path, _NO_RULES)

    def scan_root(self, root: str) -> None:
        if not os.path.isdir(root):
            self.watch_path(root)
        super().scan_root(root)

    def watch_path(self, path: str) -> None:
        directory = add_trailing_slash(os.path.dirname(path))
        if path not in self.watched_paths and not self.watcher.is_watching(directory):
            self.watcher.add_watch(directory, _NO_RULES)
        self.watched_paths.add(path)

    def has_changes(self) -> bool:
        return self.watcher.has_events()

    def read_changes(self) -> TreeChanges:
        """Update the matches from the pending events."""
        changes = TreeChanges()
        rename_source: str | None = None
        for event in self.watcher.read_events():
            path = event.watched_path + event.name
            # Only notices depend on this pairing, which a concurrent event can prevent.
            if event.flags & IN_MOVED_TO and rename_source:
                self._handle_rename(rename_source, path, bool(event.flags & IN_ISDIR), changes)
            rename_source = path if event.flags & IN_MOVED_FROM else None
            if not event.watched_path.endswith("/"):
                self._handle_write(path, changes)
            elif event.name:
                self._handle_entry_event(path, event, changes)
        if self.watcher.has_overflowed or self.watcher.is_disabled:
            self._rescan_roots()
            changes.affects_masks = changes.affects_git_index = True
        return changes

    def rescan_path(self, path: str) -> None:
        self._forget_tree(path)
        is_read_only = any(parent in self.matches for parent in iterate_parents(path))
        self.scan_path(path, self.rule_set.filter(lambda rule: rule.hides or not is_read_only))

    def _handle_entry_event(self, path: str, event: ScanEvent, changes: TreeChanges) -> None:
        flags = event.flags
        if flags & IN_ATTRIB and path not in self.unreadable_directories:
            return
        changes.affects_git_index |= event.name == "index"
        if path in self.watched_paths:
            changes.affects_masks = True
            if path in self.roots:
                self.rescan_path(path)
        if not (flags & IN_ISDIR or event.rules.may_match_name(event.name)):
            return
        changes.affects_masks |= not flags & IN_CREATE and self._forget_tree(path)
        previous_count = self._count_results()
        self.scan_path(path, event.rules)
        # A path that already matched may still be a new file, which has no mask.
        changes.affects_masks |= self._count_results() != previous_count or path in self.matches
        changes.affects_masks |= any(is_within(watched, path) for watched in self.watched_paths)

    def _handle_write(self, real_path: str, changes: TreeChanges) -> None:
        for path in [path for path in self.exempt_paths if os.path.realpath(path) == real_path]:
            self.rescan_path(path)
            changes.affects_masks = True

    def _handle_rename(
        self, source: str, destination: str, is_directory: bool, changes: TreeChanges
    ) -> None:
        if is_directory or source in self.matches or source in self.watched_paths:
            changes.renames.append((source, destination))

    def _rescan_roots(self) -> None:
        self.watcher.has_overflowed = False
        self._forget_tree("/")
        for root in self.roots:
            self.scan_root(root)

    def _forget_tree(self, root: str) -> bool:
        """Remove the results at and below `root`. Return whether there were any."""
        prefix = add_trailing_slash(root)
        known_paths = (*self.matches, *self.exempt_paths, *self.unreadable_directories)
        removed_paths = [path for path in known_paths if path.startswith(prefix) or path == root]
        for path in removed_paths:
            self.matches.pop(path, None)
            self.exempt_paths.discard(path)
            self.unreadable_directories.discard(path)
        return bool(removed_paths)

    def _count_results(self) -> int:
        return len(self.matches) + len(self.exempt_paths) + len(self.unreadable_directories)

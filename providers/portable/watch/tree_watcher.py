"""A recursive watcher. Where events may be missing, it reports a subtree to rescan.

A new directory is reported as a subtree, and is watched only when that report is consumed. Until
then a command can fill it without causing events.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re

from seamkit.providers.portable.archive.extractor import TEMPORARY_NAME_PATTERN
from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.portable.paths import is_within_any
from seamkit.providers.portable.watch import inotify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable

MAX_PENDING_PATHS = 100_000

_SELF_EVENTS = inotify.IN_DELETE_SELF | inotify.IN_MOVE_SELF
_WRITE_EVENTS = inotify.IN_CREATE | inotify.IN_MODIFY
_CONTENT_EVENTS = inotify.IN_MODIFY | inotify.IN_ATTRIB
_WATCH_FLAGS = (
    _SELF_EVENTS
    | _WRITE_EVENTS
    | _CONTENT_EVENTS
    | inotify.IN_CLOSE_WRITE
    | inotify.IN_DELETE
    | inotify.IN_MOVED_FROM
    | inotify.IN_MOVED_TO
    | inotify.IN_ONLYDIR
    | inotify.IN_DONT_FOLLOW
    | inotify.IN_EXCL_UNLINK
)
_UNSCANNABLE_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)
"""A scan fails in the same way, and an event in an ancestor reports when that ends."""
_GIT_OBJECT_DIRECTORIES = ("objects", "lfs")


class TreeWatcher:
    """Paths are relative to `root`. Those in a git directory outside it are absolute.

    Call `take_changes`, then `watch_subtrees`, and only then compare the changed paths.
    `watch_subtrees` may run in a thread while another calls `has_changes` or `read_events`.
    """

    def __init__(self, root: str, is_excluded: Callable[[str], bool]) -> None:
        """Nothing is watched yet: the first change set is the whole tree."""
        self.listed_entry_count = 0
        """The total number of entries that `watch_subtrees` has found in watched directories."""
        self.write_ids: dict[str, int] = {}
        """The files that were written and not closed since. A reopened file gets a new id."""
        self.unwatched_subtrees: set[str] = set()
        """They have no events, or incomplete ones, so every change set includes them."""
        self._batch_count = 0
        self._root = root
        self._is_excluded = is_excluded
        self._changes = ChangeSet(subtrees=[ROOT])
        self._modified_paths: set[str] = set()
        self._moved_directories: set[str] = set()
        self._root_ids = {ROOT: _get_file_id(root)}
        self._prefixes: dict[int, str] = {}
        """By watch id: the directory's path and a "/", or "" for `root`."""
        self._match_temporary_name = re.compile(TEMPORARY_NAME_PATTERN).fullmatch
        self._inotify: inotify.Inotify | None = None
        try:
            self._inotify = inotify.Inotify()
        except OSError:
            self.unwatched_subtrees.add(ROOT)

    @property
    def fd(self) -> int | None:
        """A descriptor that is readable when there are events. It is valid until `close`."""
        return self._inotify.fd if self._inotify else None

    def add_git_directories(self, absolute_paths: Iterable[str]) -> None:
        """Watch those of `absolute_paths` that are outside `root`."""
        for path in absolute_paths:
            if path not in self._root_ids and not f"{path}/".startswith(f"{self._root}/"):
                self._root_ids[path] = _get_file_id(path)
                self._changes.subtrees.add(path)

    def renew_watches(self, paths: Collection[str]) -> None:
        """Report `paths` as subtrees, and remove the watches in them that no longer apply."""
        self._changes.subtrees.update(paths)
        self._moved_directories.update(paths)

    def has_changes(self) -> bool:
        """Return whether anything may have changed since the last `take_changes`."""
        self.read_events()
        for path, file_id in self._root_ids.items():
            # The rename of an ancestor causes no event.
            if (current_id := _get_file_id(self._get_absolute_path(path))) != file_id:
                self._root_ids[path] = current_id
                self.renew_watches([path])
        return bool(self._changes or self.unwatched_subtrees)

    def take_changes(self) -> ChangeSet:
        if not self.has_changes():
            return ChangeSet()
        changes, self._changes = self._changes, ChangeSet()
        modified_paths, self._modified_paths = self._modified_paths, set()
        changes.subtrees |= self.unwatched_subtrees
        if any(map(self._has_other_links, modified_paths)):
            changes.subtrees.add(ROOT)  # An event names only the link that was used.
        if ROOT in changes.subtrees:
            changes.subtrees.update(self._root_ids)
        return changes

    def watch_subtrees(self, changes: ChangeSet) -> list[str]:
        """Watch the directories in `changes.subtrees`. Add each `.git` in them to its entries.

        Return the files in new directories, whose writes caused no event. A rescan of the whole
        tree returns none.
        """
        stale_prefixes = tuple(map(_get_prefix, _pop_all(self._moved_directories)))
        stale_ids = set()
        if stale_prefixes:
            watches = self._prefixes.copy().items()
            stale_ids = {key for key, prefix in watches if prefix.startswith(stale_prefixes)}
        pending_paths, visited_paths = list(changes.subtrees), set()
        new_file_paths: list[str] = []
        while pending_paths:
            path = pending_paths.pop()
            if path not in visited_paths and self._should_watch(path):
                visited_paths.add(path)
                watch_count = len(self._prefixes)
                stale_ids.discard(self._add_watch(path))
                is_new = len(self._prefixes) != watch_count and ROOT not in changes.subtrees
                for entry in self._list_directory(path):
                    if entry.name == ".git":
                        changes.entries.add(_get_prefix(path) + entry.name)
                    if entry.is_dir(follow_symlinks=False):
                        pending_paths.append(_get_prefix(path) + entry.name)
                    elif is_new:
                        new_file_paths.append(_get_prefix(path) + entry.name)
        for watch_id in stale_ids:  # It left the tree, or is in a subtree of the next change set.
            self._remove_watch(watch_id)
        return new_file_paths

    def read_events(self) -> None:
        """Move the events from the kernel's queue, which is limited, to the next change set."""
        if not (self._inotify and self._inotify.has_events()):
            return
        events = self._inotify.read_events()
        self._batch_count += 1
        for watch_id, flags, name in events:
            prefix = self._prefixes.get(watch_id)
            if flags & inotify.IN_Q_OVERFLOW:
                self._changes.subtrees.add(ROOT)
            elif prefix is None:
                continue
            elif name:
                self._record_entry_event(prefix, os.fsdecode(name), flags)
            elif flags & inotify.IN_IGNORED:
                self._prefixes.pop(watch_id, None)
            elif flags & inotify.IN_UNMOUNT or prefix[:-1] in self._root_ids:
                self._changes.subtrees.add(prefix[:-1])  # No parent reports it.
        if len(self._changes.entries) + len(self._changes.subtrees) > MAX_PENDING_PATHS:
            self._changes = ChangeSet(subtrees=[ROOT])
            self._modified_paths.clear()
        if len(self.write_ids) > MAX_PENDING_PATHS:  # A link is created but never closed.
            self.write_ids.clear()

    def close(self) -> None:
        instance, self._inotify = self._inotify, None
        self.unwatched_subtrees.add(ROOT)
        if instance:
            instance.close()

    def _record_entry_event(self, prefix: str, name: str, flags: int) -> None:
        path = prefix + name
        if flags & inotify.IN_ISDIR:
            # This includes a new mode, which can make the descendants readable.
            self._changes.subtrees.add(path)
            if flags & inotify.IN_MOVED_FROM:
                self._moved_directories.add(path)
        elif name[0] != "." or not self._match_temporary_name(name):
            self._changes.entries.add(path)
            if flags & _CONTENT_EVENTS:
                self._modified_paths.add(path)
            if flags & _WRITE_EVENTS:
                self.write_ids.setdefault(path, self._batch_count)
            elif not flags & inotify.IN_ATTRIB:
                self.write_ids.pop(path, None)

    def _should_watch(self, path: str) -> bool:
        if path in self._root_ids:
            return True
        parent, _, name = path.rpartition("/")
        is_external = path.startswith("/")
        if name in _GIT_OBJECT_DIRECTORIES and (is_external or "/.git/" in f"/{path}"):
            # A directory of refs can have the same name.
            return not os.path.isfile(self._get_absolute_path(parent) + "/config")
        return is_external or not self._is_excluded(path)

    def _add_watch(self, path: str) -> int:
        """Return the watch id, or -1 if `path` is not watched."""
        if not self._inotify or ROOT in self.unwatched_subtrees:
            return -1
        absolute_path = self._get_absolute_path(path)
        try:
            watch_id = self._inotify.add_watch(absolute_path, _WATCH_FLAGS)
        except OSError as error:
            if error.errno not in _UNSCANNABLE_ERRORS:
                self._remove_all_watches()
            return -1
        self._prefixes[watch_id] = _get_prefix(path)
        if not (
            inotify.has_complete_events(absolute_path)
            or is_within_any(path, self.unwatched_subtrees)
            or not os.path.isdir(absolute_path)
        ):
            self.unwatched_subtrees.add(path)
        return watch_id

    def _remove_watch(self, watch_id: int) -> None:
        if self._inotify:
            self._inotify.remove_watch(watch_id)
        self._prefixes.pop(watch_id, None)

    def _remove_all_watches(self) -> None:
        """Fall back to rescans, and leave the limit on watches to the user's other programs."""
        self.unwatched_subtrees.add(ROOT)
        for watch_id in self._prefixes.copy():
            self._remove_watch(watch_id)

    def _list_directory(self, path: str) -> list[os.DirEntry[str]]:
        absolute_path = self._get_absolute_path(path)
        if os.path.islink(absolute_path):
            return []
        try:
            with os.scandir(absolute_path) as iterator:
                entries = list(iterator)
            for entry in entries:
                entry.is_dir(follow_symlinks=False)  # It may raise, and its result is cached.
        except OSError as error:
            if error.errno not in _UNSCANNABLE_ERRORS:
                self._changes.subtrees.add(path)
            return []
        if not self.unwatched_subtrees:
            self.listed_entry_count += len(entries)
        return entries

    def _has_other_links(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.lstat(self._get_absolute_path(path)).st_nlink > 1
        return False

    def _get_absolute_path(self, path: str) -> str:
        if path == ROOT:
            return self._root
        return path if path[0] == "/" else f"{self._root}/{path}"


def _get_prefix(path: str) -> str:
    return f"{path}/" if path else ""


def _get_file_id(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _pop_all(paths: set[str]) -> list[str]:
    """Empty `paths` without losing an item that another thread adds."""
    return [paths.pop() for _ in range(len(paths))]

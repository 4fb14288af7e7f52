"""Watch the scanned directories, and remember the rules that apply in each."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from seamkit.providers.portable.watch import inotify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from seamkit.providers.portable.path_rules import DirectoryRuleSet

_DIRECTORY_EVENTS = (
    inotify.IN_CREATE
    | inotify.IN_DELETE
    | inotify.IN_MOVED_FROM
    | inotify.IN_MOVED_TO
    | inotify.IN_ATTRIB
)
_FILE_EVENTS = inotify.IN_MODIFY | inotify.IN_CLOSE_WRITE


class ScanEvent:
    """`name` is an entry of `watched_path`."""

    __slots__ = ("flags", "name", "rules", "watched_path")

    def __init__(self, watched_path: str, rules: DirectoryRuleSet, name: str, flags: int) -> None:
        self.watched_path = watched_path
        self.rules = rules
        self.name = name
        self.flags = flags


class ScanWatcher:
    """If `is_disabled` or `has_overflowed` is set, events are missing and a rescan is required."""

    def __init__(self) -> None:
        self._inotify: inotify.Inotify | None = None
        with suppress(OSError):
            self._inotify = inotify.Inotify()
        self.fd = self._inotify.fd if self._inotify else -1
        self.is_disabled = self._inotify is None
        self.has_overflowed = False
        self._watches: dict[int, tuple[str, DirectoryRuleSet]] = {}

    def has_events(self) -> bool:
        """Return whether anything may have changed, which is always so when disabled."""
        return self._inotify is None or self.is_disabled or self._inotify.has_events()

    def add_watch(self, path: str, rules: DirectoryRuleSet) -> None:
        """Watch the entries of a directory, whose `path` ends in "/", or else a file's content."""
        if self._inotify is None or self.is_disabled:
            return
        flags = _DIRECTORY_EVENTS if path.endswith("/") else _FILE_EVENTS
        try:
            watch_id = self._inotify.add_watch(path, flags | inotify.IN_DONT_FOLLOW)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                # The user's other programs share the limit.
                self.is_disabled = True
                while self._watches:
                    self._inotify.remove_watch(self._watches.popitem()[0])
        else:
            self._watches[watch_id] = (path, rules)

    def is_watching(self, path: str) -> bool:
        return any(watched_path == path for watched_path, _ in self._watches.values())

    def read_events(self) -> Iterator[ScanEvent]:
        for watch_id, flags, name in self._inotify.read_events() if self._inotify else ():
            if flags & inotify.IN_Q_OVERFLOW:
                self.has_overflowed = True
            elif flags & inotify.IN_IGNORED:
                self._watches.pop(watch_id, None)
            elif watch_id in self._watches:
                path, rules = self._watches[watch_id]
                yield ScanEvent(path, rules, os.fsdecode(name), flags)

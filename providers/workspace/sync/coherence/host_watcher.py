"""The host's changes that have not been pushed."""

import os
from collections.abc import Callable, Sequence

import anyio

from seamkit.providers.client.tasks import run_shielded
from seamkit.providers.portable.change_set import ChangeSet
from seamkit.providers.portable.paths import is_within_any
from seamkit.providers.portable.watch.tree_watcher import TreeWatcher
from seamkit.providers.portable.watch.workspace_changes import WorkspaceChanges
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.sync.coherence.open_files import (
    OpenFileFilter,
    is_open_for_writing,
)

BATCH_INTERVAL = 0.05
"""Seconds for which events accumulate, so that a program does not wake the client for each."""


class HostWatcher:
    def __init__(self, root: str, is_excluded: Callable[[str], bool]) -> None:
        self.pending_changes = WorkspaceChanges()
        self._root = root
        self._watcher = TreeWatcher(root, is_excluded)
        self._open_files = OpenFileFilter(root)
        self._git_directories: Sequence[str] = ()

    @property
    def has_unwatched_subtrees(self) -> bool:
        return bool(self._watcher.unwatched_subtrees)

    @property
    def withheld_paths(self) -> set[str]:
        """The changed files that the last `take_changes` omitted, since they are being written."""
        return self._open_files.withheld_paths

    def has_changes(self) -> bool:
        return self._watcher.has_changes() or bool(self.pending_changes)

    def set_git_directories(self, absolute_paths: Sequence[str]) -> None:
        self._git_directories = absolute_paths
        self._watcher.add_git_directories(absolute_paths)

    def renew_watches(self, paths: Sequence[str]) -> None:
        self._watcher.renew_watches(paths)

    async def take_changes(self, *, is_call: bool) -> WorkspaceChanges:
        """Return the changes so far. Any later one is in the next result."""
        watcher_changes = self._watcher.take_changes()
        self.pending_changes.add_watcher_changes(watcher_changes)
        if watcher_changes.subtrees:
            # Shielded, because `close` must not release the descriptor while the thread uses it.
            await run_shielded(lambda: run_host_io(self._watch_subtrees, watcher_changes))
            self.pending_changes.add_watcher_changes(watcher_changes)
        changes, self.pending_changes = self.pending_changes, WorkspaceChanges()
        self._open_files.filter_changes(changes.files, self._watcher.write_ids, is_call=is_call)
        changes.has_git_changes = changes.has_git_changes or any(
            is_within_any(f"{self._root}/{path}", self._git_directories)  # Such as ".bare".
            for path in changes.files.entries
        )
        return changes

    async def watch_events(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` after each batch of events, until cancelled."""
        while (fd := self._watcher.fd) is not None:
            await anyio.wait_readable(fd)
            self._watcher.read_events()
            on_change()
            await anyio.sleep(BATCH_INTERVAL)

    def close(self) -> None:
        """Call after `watch_events` and `take_changes` have ended."""
        self._watcher.close()

    def _watch_subtrees(self, changes: ChangeSet) -> None:
        for path in self._watcher.watch_subtrees(changes):
            if is_open_for_writing(os.path.join(self._root, path)):
                self._watcher.write_ids.setdefault(path, 0)
                changes.entries.add(path)

"""Reports the changes in a copied workspace to the host."""

from __future__ import annotations

import selectors
import time

from seamkit.providers.portable.protocol.notices import (
    MAX_CHANGED_PATH_COUNT,
    WorkspaceChangedNotice,
)
from seamkit.providers.portable.watch.tree_watcher import TreeWatcher
from seamkit.providers.portable.watch.workspace_changes import WorkspaceChanges

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from seamkit.providers.portable.protocol.messages.watch import WatchWorkspaceRequest
    from seamkit.providers.portable.protocol.notices import Notice

BATCH_INTERVAL = 0.05
"""Seconds for which events accumulate, so that a command does not wake the supervisor for each."""
MAX_TOTAL_PATH_LENGTH = 1 << 18
"""JSON needs at most 12 bytes for a character, so a notice always fits in a frame."""


class ChangeReporter:
    def __init__(
        self,
        workspace: str,
        request: WatchWorkspaceRequest,
        selector: selectors.BaseSelector,
        send_notice: Callable[[Notice], None],
    ) -> None:
        """Start watching. Only the changes after this call are reported."""
        self.deadline: float | None = None
        """When `handle_deadline` is due. None while no event is pending."""
        self._selector = selector
        self._send_notice = send_notice
        self._watcher = TreeWatcher(workspace, set(request["excluded_paths"]).__contains__)
        self._watcher.add_git_directories(request["git_directories"])
        self._watcher.watch_subtrees(self._watcher.take_changes())
        self._register_watcher()

    @property
    def has_unwatched_subtrees(self) -> bool:
        return bool(self._watcher.unwatched_subtrees)

    def report_changes(self) -> None:
        """Send a notice if anything may have changed since the last one."""
        if not (watcher_changes := self._watcher.take_changes()):
            return
        initial_count = self._watcher.listed_entry_count
        self._watcher.watch_subtrees(watcher_changes)
        changes = WorkspaceChanges()
        changes.add_watcher_changes(watcher_changes)
        if changes:
            listed_count = self._watcher.listed_entry_count - initial_count
            self._send_changes(changes, len(changes.files.entries) + listed_count)

    def handle_deadline(self) -> None:
        self.deadline = None
        self._register_watcher()
        self.report_changes()

    def _register_watcher(self) -> None:
        if self._watcher.fd is not None:
            self._selector.register(self._watcher.fd, selectors.EVENT_READ, self._start_batch)

    def _start_batch(self) -> None:
        assert self._watcher.fd is not None
        self._selector.unregister(self._watcher.fd)
        self.deadline = time.monotonic() + BATCH_INTERVAL

    def _send_changes(self, changes: WorkspaceChanges, path_count: int) -> None:
        max_path_count = MAX_CHANGED_PATH_COUNT
        changes.limit_size(max_path_count)
        while _get_total_length(changes) > MAX_TOTAL_PATH_LENGTH:
            max_path_count //= 2
            changes.limit_size(max_path_count)
        self._send_notice(
            WorkspaceChangedNotice(
                kind="workspace_changed",
                entries=list(changes.files.entries),
                subtrees=list(changes.files.subtrees),
                has_git_changes=changes.has_git_changes,
                working_trees=list(changes.working_trees),
                path_count=path_count,
                has_unwatched_subtrees=self.has_unwatched_subtrees,
            )
        )


def _get_total_length(changes: WorkspaceChanges) -> int:
    return sum(map(len, (*changes.files.entries, *changes.files.subtrees, *changes.working_trees)))

"""The sandbox's changes that have not been pulled, as its supervisor reports them."""

from collections.abc import Callable, Sequence

from seamkit.providers.client.call import call_supervisor
from seamkit.providers.client.connection import call_slow_operation
from seamkit.providers.client.multiplexer import Multiplexer
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.archive.records import InvalidArchive, validate_member_path
from seamkit.providers.portable.change_set import ROOT
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages.watch import (
    REPORT_CHANGES,
    WATCH_WORKSPACE,
    WatchWorkspaceRequest,
)
from seamkit.providers.portable.protocol.notices import WorkspaceChangedNotice
from seamkit.providers.portable.watch.workspace_changes import WorkspaceChanges

MAX_PENDING_PATHS = 50_000


class SandboxWatcher:
    def __init__(self, worker_client: WorkerClient, excluded_paths: Sequence[str]) -> None:
        self.pending_changes = WorkspaceChanges()
        self.reported_path_count = 0
        """The total over all notices. Its growth measures the sandbox's activity."""
        self.has_unwatched_subtrees = False
        self.on_change: Callable[[], None] = lambda: None
        self._worker_client = worker_client
        self._excluded_paths = excluded_paths
        self._multiplexer: Multiplexer | None = None
        worker_client.on_workspace_changed = self._handle_notice

    @property
    def is_watching(self) -> bool:
        """False before `start_watching`, and after the link to that worker is lost."""
        return self._multiplexer is not None and not self._multiplexer.link_error

    async def start_watching(self) -> None:
        """Have the current worker report the changes that follow. Reconnect if necessary."""
        multiplexer = await self._worker_client.get_multiplexer()
        request = WatchWorkspaceRequest(
            excluded_paths=list(self._excluded_paths),
            git_directories=list(self._worker_client.layout.git_directories),
        )
        reply = await call_slow_operation(multiplexer, WATCH_WORKSPACE, request)
        self.has_unwatched_subtrees = reply["has_unwatched_subtrees"]
        self._multiplexer = multiplexer

    async def request_changes(self) -> None:
        """Wait until `pending_changes` has every change so far, unless the link is lost."""
        if self._multiplexer and self.is_watching:
            await call_supervisor(self._multiplexer, REPORT_CHANGES, Empty())

    def take_changes(self) -> WorkspaceChanges:
        changes, self.pending_changes = self.pending_changes, WorkspaceChanges()
        return changes

    def _handle_notice(self, notice: WorkspaceChangedNotice) -> None:
        changes = self.pending_changes
        changes.has_git_changes |= notice["has_git_changes"]
        changes.working_trees.update(filter(_is_valid_directory, notice["working_trees"]))
        changes.files.entries.update(filter(_is_valid_path, notice["entries"]))
        changes.files.subtrees.update(filter(_is_valid_directory, notice["subtrees"]))
        changes.limit_size(MAX_PENDING_PATHS)
        self.reported_path_count += notice["path_count"]
        self.has_unwatched_subtrees = notice["has_unwatched_subtrees"]
        self.on_change()


def _is_valid_directory(path: str) -> bool:
    return path == ROOT or _is_valid_path(path)


def _is_valid_path(path: str) -> bool:
    """The worker is not trusted. An honest one can also report a path that is too long to sync."""
    try:
        validate_member_path(path)
    except InvalidArchive, UnicodeError:
        return False
    return True

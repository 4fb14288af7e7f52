"""Runs one transfer at a time, and orders its steps: pull before push, files before git state."""

import contextlib
import time
from collections.abc import AsyncIterator

import anyio

from seamkit.capabilities.errors import ConnectionLost, SandboxLost, SeamkitError
from seamkit.providers.workspace.git.sync import GitSync
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.coherence.host_watcher import HostWatcher
from seamkit.providers.workspace.sync.coherence.reporter import SyncReporter
from seamkit.providers.workspace.sync.coherence.sandbox_watcher import SandboxWatcher
from seamkit.providers.workspace.sync.exposed_env import ExposedEnvFiles
from seamkit.providers.workspace.sync.merge import ThreeWayMerger
from seamkit.providers.workspace.sync.rules import SyncRules

PULL_LABEL = "Copying changes back"
PUSH_LABEL = "Copying the workspace"


class TransferRunner:
    """The changes of a transfer that fails or is cancelled stay pending.

    Concurrent callers share a transfer: those that waited for it find nothing left to do.
    """

    def __init__(
        self,
        merger: ThreeWayMerger,
        rules: SyncRules,
        git_sync: GitSync,
        exposed_env_files: ExposedEnvFiles,
        host_watcher: HostWatcher,
        sandbox_watcher: SandboxWatcher,
        reporter: SyncReporter,
    ) -> None:
        self.host_watcher = host_watcher
        self.sandbox_watcher = sandbox_watcher
        self.reporter = reporter
        self._merger = merger
        self._rules = rules
        self._git_sync = git_sync
        self._exposed_env_files = exposed_env_files
        self._lock = anyio.Lock(fast_acquire=True)
        self._is_pulling = self._is_pushing = self._is_stopped = False

    @property
    def has_deferred_files(self) -> bool:
        return self._merger.has_deferred_changes

    def is_pull_required(self) -> bool:
        return (
            self._is_pulling
            or bool(self.sandbox_watcher.pending_changes)
            or not self.sandbox_watcher.is_watching
            or self._git_sync.has_deferred_changes
        )

    def is_push_required(self) -> bool:
        return (
            self._is_pushing
            or self.host_watcher.has_changes()
            or bool(self.host_watcher.withheld_paths)
            or not self.sandbox_watcher.is_watching
            or self._git_sync.has_deferred_changes
        )

    @contextlib.asynccontextmanager
    async def begin_transfer(self) -> AsyncIterator[SyncReport]:
        """Exclude other transfers, and provide a report, which is published even after an error."""
        async with self._lock:
            report = SyncReport()
            try:
                yield report
            finally:
                self.host_watcher.set_git_directories(self._git_sync.host_directories)
                self.reporter.publish_report(report)

    async def pull(self, *, is_call: bool) -> None:
        """Transfer the reported changes, except for a large volume of git-ignored files."""
        async with self.begin_transfer() as report:
            if not self._is_stopped:
                await self._pull_changes(report, is_call=is_call)

    async def push(self, *, is_call: bool, pulls_first: bool = True) -> None:
        """Transfer the host's changes. Only a pull can resolve a conflict in the host's favor."""
        async with self.begin_transfer() as report:
            if self._is_stopped or not self.is_push_required():
                return
            try:
                if pulls_first:
                    await self._pull_changes(report, is_call=is_call)
            except ConnectionLost, SandboxLost:
                raise
            except SeamkitError:
                pass  # The call may remove the cause. The pull after it reports the error.
            await self._push_changes(report, is_call=is_call)

    async def pull_deferred(self, duration: float) -> None:
        """Transfer deferred files for about `duration` seconds. Calls can sync between batches."""
        deadline = time.monotonic() + duration
        while not self._is_stopped and self.has_deferred_files and time.monotonic() < deadline:
            async with self.begin_transfer() as report:
                if not self._is_stopped:
                    await self._merger.pull_deferred(report)

    async def pull_everything(self, report: SyncReport) -> None:
        """Rescan the sandbox, and defer nothing. Call within `begin_transfer`."""
        await self.sandbox_watcher.request_changes()
        self.sandbox_watcher.pending_changes.add_whole_tree()
        await self._pull_changes(report, is_call=True, defer_ignored=False)

    async def push_everything(self, report: SyncReport) -> None:
        """Rescan the host. Call within `begin_transfer`."""
        self.host_watcher.pending_changes.add_whole_tree()
        await self._push_changes(report, is_call=True)

    async def stop(self) -> None:
        """Wait for the current transfer, and make `pull`, `push` and `pull_deferred` do nothing."""
        self._is_stopped = True
        async with self._lock:
            pass

    async def _pull_changes(
        self, report: SyncReport, *, is_call: bool, defer_ignored: bool = True
    ) -> None:
        watcher, git_sync = self.sandbox_watcher, self._git_sync
        if not watcher.is_watching:
            watcher.pending_changes.add_whole_tree()
            self.host_watcher.pending_changes.add_whole_tree()
            await watcher.start_watching()
        changes, self._is_pulling = watcher.take_changes(), True
        try:
            await self._merger.pull(changes.files, report, PULL_LABEL, defer_ignored=defer_ignored)
            if changes.has_git_changes or git_sync.has_deferred_changes:
                if changes.files.subtrees:
                    changes.working_trees.update(self._merger.list_sandbox_repositories())
                await git_sync.pull(report, changes.working_trees, is_background=not is_call)
        except BaseException:
            watcher.pending_changes.update(changes)
            raise
        finally:
            self._is_pulling = False

    async def _push_changes(self, report: SyncReport, *, is_call: bool) -> None:
        watcher, git_sync = self.host_watcher, self._git_sync
        self._is_pushing = True
        try:
            changes = await watcher.take_changes(is_call=is_call)
            try:
                await self._merger.push(
                    changes.files, report, PUSH_LABEL, withheld_paths=watcher.withheld_paths
                )
                await self._exposed_env_files.push(report)
                changes.has_git_changes |= any(map(self._is_hidden_file, report.sent))
                if changes.has_git_changes or git_sync.has_deferred_changes:
                    await git_sync.push(report, changes.working_trees)
            except BaseException:
                watcher.pending_changes.update(changes)
                raise
        finally:
            self._is_pushing = False
        if is_call:
            self.reporter.notify_withheld_paths(watcher.withheld_paths)

    def _is_hidden_file(self, path: str) -> bool:
        """If a push removes such a file from the copy, git there must not see a deletion."""
        return path in self._rules.withheld_env_paths or self._rules.is_hidden(path, False)

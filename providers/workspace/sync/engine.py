"""The life cycle of one sandbox's sync: the first copy, explicit syncs and the final pull."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from seamkit.capabilities.errors import ConnectionLost
from seamkit.capabilities.grant import PathRule
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.tasks import BackgroundTask
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.workspace.git.host_writer import GitChangeRecord
from seamkit.providers.workspace.git.sync import GitSync
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.host_mounts import can_mount_host_directories, mount_in_place
from seamkit.providers.workspace.large_directories import find_large_directories
from seamkit.providers.workspace.replica import HostReplica, SandboxReplica
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.coherence.host_watcher import HostWatcher
from seamkit.providers.workspace.sync.coherence.reporter import SyncReporter
from seamkit.providers.workspace.sync.coherence.sandbox_watcher import SandboxWatcher
from seamkit.providers.workspace.sync.coherence.scheduler import CoherenceScheduler
from seamkit.providers.workspace.sync.coherence.transfers import PUSH_LABEL, TransferRunner
from seamkit.providers.workspace.sync.exposed_env import ExposedEnvFiles
from seamkit.providers.workspace.sync.journal import SyncJournal
from seamkit.providers.workspace.sync.merge import ThreeWayMerger
from seamkit.providers.workspace.sync.rules import SyncRules, WorkspaceRules

__all__ = ["SyncReport", "WorkspaceSync"]


class WorkspaceSync:
    """Keeps the directory `host_root` and the target's workspace synchronized.

    Args:
        denies: The deny rules, compiled for the target's workspace. The launch's also apply.
        state_directory: This sandbox's directory on the host, for the journal and conflicts.
        writable_paths: The paths in the target that may be written. None allows the workspace.
        exposed_keys: The patterns of `env.expose`.
        host_replica: Writes `host_root`. By default, one that keeps no undo log.
        record_git_changes: Called in a thread before each write to a repository of the host.
    """

    def __init__(
        self,
        worker_client: WorkerClient,
        host_root: Path,
        denies: Sequence[PathRule],
        state_directory: Path,
        writable_paths: Sequence[str] | None = None,
        *,
        exposed_keys: Sequence[str] = (),
        host_replica: HostReplica | None = None,
        record_git_changes: Callable[[GitChangeRecord], None] = lambda _: None,
    ) -> None:
        self.reporter = SyncReporter(worker_client.notify)
        self._worker_client = worker_client
        self._host_root = os.path.realpath(host_root)
        state_directory = state_directory.resolve()
        self._excluded_paths = excluded_paths = list(worker_client.session.in_place_paths)
        """The directories that are mounted in place. The watchers share this list."""
        rules = SyncRules(
            sandbox_rules=WorkspaceRules(worker_client.layout.workspace, denies, writable_paths),
            host_rules=WorkspaceRules(self._host_root, worker_client.launch.denies),
        )
        self._journal = SyncJournal(state_directory / "sync.json", self._host_root)
        self._merger = ThreeWayMerger(
            host_replica or HostReplica(self._host_root),
            SandboxReplica(worker_client),
            rules,
            self._journal,
            state_directory,
            excluded_paths,
        )
        self._git_sync = GitSync(
            worker_client,
            self._host_root,
            rules,
            self._journal.base_versions,
            state_directory,
            record_git_changes,
        )
        self._exposed_env_files = ExposedEnvFiles(
            self._host_root, SandboxReplica(worker_client), rules, exposed_keys
        )
        self._host_watcher = HostWatcher(
            self._host_root,
            lambda path: path in excluded_paths or rules.is_hidden(path, True),
        )
        self._sandbox_watcher = SandboxWatcher(worker_client, excluded_paths)
        self._transfers = TransferRunner(
            self._merger,
            rules,
            self._git_sync,
            self._exposed_env_files,
            self._host_watcher,
            self._sandbox_watcher,
            self.reporter,
        )
        self._background_task: BackgroundTask | None = None
        self._is_running = False
        worker_client.close_callbacks.append(self._host_watcher.close)

    async def start(
        self, is_attaching: bool, index_path: Path | None = None, *, can_mount: bool = False
    ) -> SyncReport:
        """Make the initial copy, or resume from the journal. From then on, calls are coherent.

        See `ThreeWayMerger.initialize_copy` for `index_path` and `can_mount`.
        """
        await run_host_io(self._journal.load)
        async with self._transfers.begin_transfer() as report:
            if is_attaching or self._worker_client.place.directory:
                if not is_attaching:
                    await self._merger.record_initial_files()
                await self._resume_copy(report)
            else:
                await self._create_copy(report, index_path, can_mount)
        if not is_attaching and (initial_paths := self._journal.initial_signatures):
            self._worker_client.notify(
                "provider.directory contains paths that do not exist on the host, such as "
                f"{min(initial_paths)!r}. They are copied to the host only if they change."
            )
        self._is_running = True
        scheduler = CoherenceScheduler(self._worker_client, self._transfers)
        self._worker_client.barrier = scheduler
        self._background_task = self._worker_client.create_task(scheduler.run_background)
        return report

    async def enable_git_sync(self, compartment: Compartment) -> None:
        """Start transferring git state. Git runs in `compartment`, which must be confined."""
        async with self._transfers.begin_transfer() as report:
            await self._git_sync.start(compartment, report)

    async def sync(self) -> SyncReport:
        """Rescan both replicas, which also finds changes that cause no event. Pull, then push."""
        async with self._transfers.begin_transfer() as report:
            await self._merger.refresh_symlink_rules()
            await self._transfers.pull_everything(report)
            await self._transfers.push_everything(report)
        report.skipped = self._merger.skipped_paths | report.skipped
        return report

    async def pull(self) -> SyncReport:
        """Rescan the sandbox, and transfer its changed files and git state to the host.

        Raises:
            GitError: Some commits exist only in the sandbox, so it must not be discarded.
        """
        async with self._transfers.begin_transfer() as report:
            await self._transfers.pull_everything(report)
            await self._git_sync.finish(report)
        return report

    async def save_cache_index(self, index_path: Path) -> None:
        """Record which of the copy's files a later sandbox can reuse. Call after `aclose`."""
        await self._merger.save_cache_index(index_path)

    async def aclose(self) -> bool:
        """Stop the background flow, and run a final pull. Return False if it was not running.

        If this raises, some of the sandbox's changes have not reached the host.
        """
        if not self._is_running:
            return False
        self._is_running = False
        await self._transfers.stop()
        if self._background_task:
            self._background_task.cancel_scope.cancel()
        try:
            await self.pull()
        except ConnectionLost:  # The next attempt reconnects.
            await self.pull()
        return True

    async def _resume_copy(self, report: SyncReport) -> None:
        """Merge with a copy that has changes of its own."""
        await self._merger.refresh_symlink_rules()
        await self._transfers.pull_everything(report)
        await self._transfers.push_everything(report)
        await self._git_sync.export_repositories()

    async def _create_copy(
        self, report: SyncReport, index_path: Path | None, can_mount: bool
    ) -> None:
        await self._host_watcher.take_changes(is_call=False)  # The watches precede the scan.
        has_mounts = can_mount_host_directories(self._worker_client)
        await self._merger.initialize_copy(
            report,
            index_path,
            PUSH_LABEL,
            can_mount=can_mount,
            mount_directories=self._mount_large_directories if has_mounts else None,
        )
        await self._exposed_env_files.push(report)
        await self._git_sync.export_repositories()
        await self._sandbox_watcher.start_watching()  # No process has run in the copy yet.

    async def _mount_large_directories(
        self, file_sizes: Iterable[tuple[str, int]], repositories: list[str]
    ) -> list[str]:
        paths = await run_host_io(find_large_directories, self._host_root, file_sizes, repositories)
        if paths:
            await mount_in_place(self._worker_client, paths)
            self._excluded_paths += paths
            self._host_watcher.renew_watches(paths)
        return paths

"""Synchronizes the git repositories of a copied workspace."""

import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

from seamkit.capabilities.errors import FileError
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION, DIRECTORY_VERSION
from seamkit.providers.workspace.git.bundles import save_bundle
from seamkit.providers.workspace.git.commands import (
    GitError,
    SandboxGit,
    translate_git_errors,
)
from seamkit.providers.workspace.git.creation import (
    can_create_repository,
    create_repository,
    move_repository,
)
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.export import export_repository, find_main_path
from seamkit.providers.workspace.git.host_writer import GitChangeRecord
from seamkit.providers.workspace.git.objects import ObjectsRejected, list_tips
from seamkit.providers.workspace.git.replicas import (
    GitUnavailable,
    HostRepositoryLost,
    SandboxGitReplica,
    SandboxRepositoryLost,
    WorkingTreeRemoved,
)
from seamkit.providers.workspace.git.repository_sync import RepositorySync, SyncContext
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.replica import SandboxReplica
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.rules import SyncRules

LOCK_TIMEOUT = 5.0
"""Seconds that closing waits for the host's git to release a lock."""
LOCK_POLL_INTERVAL = 0.1


class GitSync:
    """Not safe for concurrent use. A repository is identified by the path of its working tree.

    Args:
        synced_versions: A live view of the files that both replicas have.
        record_changes: Called in a thread before each write to a repository of the host.
    """

    def __init__(
        self,
        worker_client: WorkerClient,
        host_root: str,
        rules: SyncRules,
        synced_versions: Mapping[str, str],
        state_directory: Path,
        record_changes: Callable[[GitChangeRecord], None],
    ) -> None:
        self._worker_client = worker_client
        self._context = SyncContext(
            host_root=host_root,
            rules=rules,
            synced_versions=synced_versions,
            state_directory=state_directory,
            ref_namespace=f"refs/seamkit/{worker_client.launch.id}",
            record_changes=record_changes,
            notify=worker_client.notify,
        )
        self._compartment: Compartment | None = None
        self._host_repositories: dict[str, HostRepository] = {}
        self._exported_paths: set[str] = set()
        """The repositories whose export `_syncs` has not yet read."""
        self._syncs: dict[str, RepositorySync] = {}
        self._new_sandbox_paths: set[str] = set()
        self._lost_paths: set[str] = set()
        """The repositories whose rebuild waits until no command is running."""
        self._bundled_replicas: dict[str, SandboxGitReplica] = {}
        """The repositories that cannot exist on the host."""
        self._pull_errors: dict[str, Exception] = {}

    @property
    def host_directories(self) -> list[str]:
        """The absolute paths of the host's git directories. A change in one requires `push`."""
        repositories = self._host_repositories.values()
        return sorted({path for r in repositories for path in (r.gitdir, r.common_directory)})

    @property
    def has_deferred_changes(self) -> bool:
        """Whether `pull` and `push` must be called again, even if nothing else changes."""
        return bool(self._new_sandbox_paths or self._lost_paths) or any(
            sync.is_pull_deferred or sync.is_push_deferred for sync in self._syncs.values()
        )

    async def export_repositories(self) -> None:
        """Build the sandbox's git directories. Call after the first push of the files."""
        directories = [
            path
            for path, version in self._context.synced_versions.items()
            if version == DIRECTORY_VERSION
        ]
        main_path = find_main_path(self._worker_client)
        paths = [main_path, *sorted(directories)]
        for repository in await run_host_io(self._load_repositories, paths):
            try:
                if not await self._is_copy_kept(repository):
                    await self._export_repository(repository)
                self._host_repositories[repository.path] = repository
            except GitError as error:
                self._worker_client.notify(f"{repository.dot_git_path} was not copied: {error}")

    async def start(self, compartment: Compartment, report: SyncReport) -> None:
        """Enable `pull` and `push`. Git runs in `compartment`, which must be confined."""
        self._compartment = compartment
        await self.pull(report)
        await self.push(report)

    async def pull(
        self, report: SyncReport, working_trees: Iterable[str] = (), *, is_background: bool = False
    ) -> None:
        """Call after pulling the files. Each of `working_trees` may have a new `.git`.

        With `is_background`, a command may still be creating or removing a git directory, so
        none is imported or rebuilt.
        """
        self._new_sandbox_paths.update(working_trees)
        self._new_sandbox_paths -= self._host_repositories.keys() | self._bundled_replicas.keys()
        if not self._compartment:
            return
        self._pull_errors.clear()
        for path in list(self._host_repositories):
            await self._pull_repository(path, report, is_background=is_background)
        if is_background:
            return
        for path in sorted(self._new_sandbox_paths):
            async with self._handle_errors(path, report, self._pull_errors):
                await self._import_repository(path, report)
            self._new_sandbox_paths.discard(path)
        for path in list(self._bundled_replicas):
            async with self._handle_errors(path, report, self._pull_errors):
                await self._update_bundle(path, report)

    async def push(self, report: SyncReport, working_trees: Iterable[str] = ()) -> None:
        """Call after pushing the files. Each of `working_trees` may have a new `.git`."""
        if not self._compartment:
            return
        if new_paths := set(working_trees) - self._host_repositories.keys():
            for repository in await run_host_io(self._load_repositories, sorted(new_paths)):
                async with self._handle_errors(repository.path, report):
                    await self._rebuild_repository(repository, report)
        for path in sorted(self._host_repositories.keys() - self._lost_paths):
            async with self._handle_errors(path, report):
                if sync := await self._get_sync(path):
                    await sync.push(report)

    async def finish(self, report: SyncReport) -> None:
        """Call after the last `pull`. Raise `GitError` if changes are only in the sandbox."""
        deadline = anyio.current_time() + LOCK_TIMEOUT
        for path, sync in list(self._syncs.items()):
            if sync.sandbox.list_changed_keys() and path not in self._pull_errors:
                await self._pull_repository(path, report, is_forced=True)
            while sync.is_pull_deferred and anyio.current_time() < deadline:
                await anyio.sleep(LOCK_POLL_INTERVAL)
                await self._pull_repository(path, report)
            if sync.is_pull_deferred:
                self._pull_errors[path] = GitError(f"git holds a lock in {sync.host.git.gitdir}")
        for path, error in self._pull_errors.items():
            raise GitError(f"the commits in {path or '.'!r} are only in the sandbox: {error}")

    @asynccontextmanager
    async def _handle_errors(
        self, path: str, report: SyncReport, errors: dict[str, Exception] | None = None
    ) -> AsyncIterator[None]:
        """Report a failure of one repository, so that the others are still synchronized."""
        try:
            try:
                with translate_git_errors():
                    yield
            except HostRepositoryLost:
                await self._handle_host_loss(path, report)
        except GitUnavailable:
            self._host_repositories.pop(path, None)
            self._syncs.pop(path, None)
        except SandboxRepositoryLost:
            if path in self._host_repositories:
                self._lost_paths.add(path)
        except (GitError, FileError) as error:
            report.skipped[os.path.join(path, ".git")] = str(error)
            if errors is not None:
                errors[path] = error

    async def _pull_repository(
        self, path: str, report: SyncReport, *, is_background: bool = False, is_forced: bool = False
    ) -> None:
        async with self._handle_errors(path, report, self._pull_errors):
            try:
                if sync := await self._get_sync(path):
                    await sync.pull(report, is_forced=is_forced)
                self._lost_paths.discard(path)
            except ObjectsRejected as error:
                await self._save_bundle(path, report)
                report.skipped[os.path.join(path, ".git")] = (
                    f"the host's git rejected the sandbox's commits: {error}"
                )
            except SandboxRepositoryLost as loss:
                if is_background:
                    raise
                self._lost_paths.discard(path)
                await self._handle_sandbox_loss(path, loss, report)

    async def _get_sync(self, path: str) -> RepositorySync | None:
        """Return None if the host has no git."""
        if path in self._syncs:
            return self._syncs[path]
        if not shutil.which("git"):
            del self._host_repositories[path]
            self._add_bundled_replica(path)
            return None
        sync = self._create_sync(self._host_repositories[path])
        if path in self._exported_paths:
            await sync.start_after_export()
            self._exported_paths.remove(path)
        elif self._context.get_state_path(path, "jsonl").exists():
            await sync.start_from_log()
        else:
            await sync.start_with_existing_copy()
        self._syncs[path] = sync
        return sync

    async def _handle_sandbox_loss(
        self, path: str, loss: SandboxRepositoryLost, report: SyncReport
    ) -> None:
        repository, sync = self._host_repositories[path], self._syncs.get(path)
        is_tree_removed = isinstance(loss, WorkingTreeRemoved)
        if sync and await sync.check_host_unmodified():
            destination = self._context.get_state_path(path, f"{os.urandom(4).hex()}.removed")
            await run_host_io(move_repository, sync.host.git, destination, is_tree_removed)
            self._forget_repository(path)
            self._new_sandbox_paths.add(path)
        elif is_tree_removed:
            self._forget_repository(path)
        else:
            await self._rebuild_repository(repository, report)
            if sync := await self._get_sync(path):
                await sync.push(report)
            self._worker_client.notify(
                f"{repository.dot_git_path} was removed or replaced in the sandbox, and has been "
                "rebuilt from the host's, which is unchanged"
            )

    async def _handle_host_loss(self, path: str, report: SyncReport) -> None:
        self._forget_repository(path)
        if repositories := await run_host_io(self._load_repositories, [path]):
            await self._rebuild_repository(repositories[0], report)
        else:  # The user removed it, so the sandbox's copy must not recreate it.
            self._add_bundled_replica(path)

    async def _import_repository(self, path: str, report: SyncReport) -> None:
        """Create the host's repository for a new one in the sandbox."""
        replica = SandboxGitReplica(self._create_sandbox_git(path))
        await replica.refresh(renew_marker=True)
        if repositories := await run_host_io(self._load_repositories, [path]):
            await self._rebuild_repository(repositories[0], report)
            return
        if await run_host_io(can_create_repository, self._context, path):
            working_tree = os.path.normpath(os.path.join(self._context.host_root, path))
            await run_host_io(create_repository, working_tree, replica.object_format)
        if not (repositories := await run_host_io(self._load_repositories, [path])):
            self._add_bundled_replica(path)
            return
        sync = self._create_sync(repositories[0])
        await sync.start_after_creation()
        self._host_repositories[path], self._syncs[path] = repositories[0], sync
        await self._pull_repository(path, report)

    async def _rebuild_repository(self, repository: HostRepository, report: SyncReport) -> None:
        """Export `repository`. The commits of a repository that it replaces are bundled first."""
        path = repository.path
        replica = SandboxGitReplica(self._create_sandbox_git(path))
        with suppress(SandboxRepositoryLost):
            await replica.refresh(renew_marker=True)
            await self._save_bundle(path, report, f"{os.urandom(4).hex()}.bundle")
        self._forget_repository(path)
        await self._export_repository(repository)
        self._host_repositories[path] = repository

    async def _update_bundle(self, path: str, report: SyncReport) -> None:
        replica = self._bundled_replicas[path]
        await replica.refresh(renew_marker=not replica.marker)
        if list_tips(replica.values) != list_tips(replica.base):
            await self._save_bundle(path, report)
            replica.reset_base(replica.values)

    async def _save_bundle(self, path: str, report: SyncReport, suffix: str = "bundle") -> None:
        sync = self._syncs.get(path)
        bundle_path = self._context.get_state_path(path, suffix)
        known_commits = list_tips(sync.host.values) if sync else []
        if await save_bundle(self._create_sandbox_git(path), bundle_path, known_commits):
            report.bundles[path] = bundle_path

    async def _export_repository(self, repository: HostRepository) -> None:
        rules, synced_paths = self._context.rules, self._context.synced_versions
        rules.git_code_paths.add_working_trees([repository.path])
        await export_repository(self._worker_client, repository, rules.is_hidden, synced_paths)
        self._exported_paths.add(repository.path)

    async def _is_copy_kept(self, repository: HostRepository) -> bool:
        if not self._may_have_own_changes(repository.path):
            return False
        if repository.prefix:  # The worker creates this directory, and it is outside the workspace.
            return True
        versions = await SandboxReplica(self._worker_client).read_versions(
            [repository.dot_git_path]
        )
        return versions[repository.dot_git_path] != ABSENT_VERSION

    def _may_have_own_changes(self, path: str) -> bool:
        """Return False for the git directory in a cached copy, which another sandbox left."""
        state_paths = (self._context.get_state_path(path, suffix) for suffix in ("jsonl", "json"))
        return bool(self._worker_client.place.directory) or any(map(Path.exists, state_paths))

    def _load_repositories(self, paths: Iterable[str]) -> list[HostRepository]:
        context = self._context
        repositories = (
            HostRepository.load(context.host_root, path)
            for path in paths
            if path == find_main_path(self._worker_client)
            or context.synced_versions.get(path) == DIRECTORY_VERSION
        )
        return [
            repository
            for repository in repositories
            if repository and not context.rules.is_hidden(repository.dot_git_path, True)
        ]

    def _forget_repository(self, path: str) -> None:
        for mapping in (self._host_repositories, self._syncs, self._bundled_replicas):
            mapping.pop(path, None)
        self._lost_paths.discard(path)

    def _add_bundled_replica(self, path: str) -> None:
        self._bundled_replicas[path] = SandboxGitReplica(self._create_sandbox_git(path))

    def _create_sandbox_git(self, path: str) -> SandboxGit:
        assert self._compartment, "`start` has not been called"
        return SandboxGit(self._compartment, path)

    def _create_sync(self, repository: HostRepository) -> RepositorySync:
        return RepositorySync(self._context, repository, self._create_sandbox_git(repository.path))

"""Synchronizes one repository of the host with its copy in the sandbox."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from seamkit.providers.portable.archive.content_versions import compute_digest
from seamkit.providers.portable.git.state import (
    HEAD,
    INDEX_PREFIX,
    REF_PREFIXES,
    SYMBOLIC_PREFIX,
)
from seamkit.providers.workspace.git.base_log import BaseLog, load_legacy_refs
from seamkit.providers.workspace.git.commands import GitError, HostGit, SandboxGit
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.host_writer import GitChangeRecord
from seamkit.providers.workspace.git.protected_content import ContentChecker
from seamkit.providers.workspace.git.puller import CREATED_BY_SANDBOX, MISSING_OBJECT, GitPull
from seamkit.providers.workspace.git.pusher import GitPush, SkipWorktreePlanner
from seamkit.providers.workspace.git.replicas import HostGitReplica, SandboxGitReplica
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.rules import SyncRules

MARKER = "marker"
MODIFIED_BY_HOST = "modified-by-host"

_LEGACY_PREFIXES = (HEAD, "refs/heads/", "refs/tags/", INDEX_PREFIX)


@dataclass(frozen=True, slots=True)
class SyncContext:
    """What the repositories of one sandbox share."""

    host_root: str
    rules: SyncRules
    synced_versions: Mapping[str, str]
    """A live view of the files that both replicas have."""
    state_directory: Path
    ref_namespace: str
    record_changes: Callable[[GitChangeRecord], None]
    notify: Callable[[str], None]

    def is_synced(self, path: str) -> bool:
        """Return whether the sandbox has the host's file, and not a filtered version of it."""
        return path in self.synced_versions and path not in self.rules.exposed_paths

    def get_state_path(self, repository_path: str, suffix: str) -> Path:
        digest = compute_digest([os.fsencode(repository_path)])
        return self.state_directory / f"git-{digest[:12]}.{suffix}"


class RepositorySync:
    """Call one of the `start_` methods first. All methods raise the errors of `replicas`."""

    def __init__(
        self, context: SyncContext, repository: HostRepository, sandbox_git: SandboxGit
    ) -> None:
        self.host = HostGitReplica(
            HostGit(repository.working_tree, repository.gitdir, repository.common_directory)
        )
        self.sandbox = SandboxGitReplica(sandbox_git)
        self.is_pull_deferred = self.is_push_deferred = False
        self._context = context
        self._path = sandbox_git.repository_path
        self._log = BaseLog(context.get_state_path(self._path, "jsonl"))
        self._checker = ContentChecker(
            self.host, repository, context.rules, context.synced_versions
        )
        self._flag_planner = SkipWorktreePlanner(
            self.host, self.sandbox, repository, context.is_synced
        )
        self._properties: dict[str, str] = {}
        self._pulled_counts: tuple[int, int] | None = None
        self._rejections: dict[str, str] = {}

    @property
    def belongs_to_sandbox(self) -> bool:
        """Whether the sandbox created the repository, and the user has not changed it."""
        return CREATED_BY_SANDBOX in self._properties and MODIFIED_BY_HOST not in self._properties

    async def start_after_export(self) -> None:
        """Treat each difference as a change on the host."""
        await self._refresh_both()
        await self._reset_bases(self.sandbox.values, self.sandbox.values)

    async def start_after_creation(self) -> None:
        """Treat each difference as a change in the sandbox."""
        await self._refresh_both()
        self._properties[CREATED_BY_SANDBOX] = "true"
        await self._reset_bases(self.host.values, self.host.values)

    async def start_from_log(self) -> None:
        state = await run_host_io(self._log.load)
        self._properties = state["properties"]
        self.sandbox.marker = self._properties.get(MARKER, "")
        self.host.reset_base(state["host"])
        self.sandbox.reset_base(state["sandbox"])

    async def start_with_existing_copy(self) -> None:
        """The copy keeps its HEAD and index, and its refs are only fast-forwarded."""
        await self._refresh_both()
        host_base = {k: v for k, v in self.host.values.items() if not k.startswith(REF_PREFIXES)}
        sandbox_base = dict(self.sandbox.values)
        if (legacy_path := self._context.get_state_path(self._path, "json")).exists():
            legacy_base = await run_host_io(self._load_legacy_base, legacy_path)
            host_base, sandbox_base = (
                {key: value for key, value in base.items() if not key.startswith(_LEGACY_PREFIXES)}
                | legacy_base
                for base in (host_base, sandbox_base)
            )
        await self._reset_bases(host_base, sandbox_base)

    async def pull(self, report: SyncReport, *, is_forced: bool = False) -> None:
        """With `is_forced`, retry the rejected changes even if neither repository has changed."""
        await self.sandbox.refresh()
        if not (changed_keys := self.sandbox.list_changed_keys()):
            self.is_pull_deferred = False
            return
        dot_git_path = os.path.join(self._path, ".git")
        if rule_name := self._context.rules.find_rule_denying_git_write(dot_git_path):
            report.skipped[dot_git_path] = f"the rule {rule_name} protects it"
            return
        await self._refresh_host()
        if is_forced or self.is_pull_deferred or self._get_change_counts() != self._pulled_counts:
            if not all(key.startswith(INDEX_PREFIX) for key in changed_keys):
                await self.sandbox.refresh()  # Detects a removal of `.git` that was in progress.
            await self._run_pull(report)
        self._report_rejections(self._rejections, report)
        missing_keys = [
            key
            for key, reason in self._rejections.items()
            if reason == MISSING_OBJECT and key.startswith((HEAD, "refs/"))
        ]
        if missing_keys:
            raise GitError(f"{missing_keys[0]!r} is corrupt in the sandbox: {MISSING_OBJECT}")

    async def push(self, report: SyncReport) -> None:
        await self._refresh_host()
        if not self.sandbox.values:
            await self.sandbox.refresh()
        push = GitPush(self.host, self.sandbox)
        try:
            await push.run(self._flag_planner, self._context.state_directory)
        finally:
            await self._save_bases()
        self.is_push_deferred = bool(push.deferred_keys)
        self._report_rejections(push.rejections, report)

    async def check_host_unmodified(self) -> bool:
        """Return `belongs_to_sandbox`, for the host's current state."""
        await self._refresh_host()
        return self.belongs_to_sandbox

    async def _run_pull(self, report: SyncReport) -> None:
        context = self._context
        pull = GitPull(
            self.host,
            self.sandbox,
            self._checker,
            self._properties,
            self._get_ref_namespace(),
            context.state_directory,
            context.record_changes,
        )
        try:
            await pull.run()
        finally:
            for note in pull.notes:
                context.notify(note)
            await self._save_bases()
        self.host.collect_changes()
        self._pulled_counts = self._get_change_counts()
        self._rejections = pull.rejections
        self.is_pull_deferred = bool(pull.deferred_keys)
        report.refs += pull.updated_refs
        if pull.has_unsigned_commits:
            context.notify(
                "commit.gpgsign is set, but commits made in the sandbox are not signed. "
                "To sign the last one, run `git commit --amend --no-edit` on the host."
            )

    def _report_rejections(self, rejections: Mapping[str, str], report: SyncReport) -> None:
        for key, reason in rejections.items():
            if key != "ORIG_HEAD":
                report.skipped[os.path.join(self._path, ".git", key)] = reason

    def _get_change_counts(self) -> tuple[int, int]:
        return self.host.change_count, self.sandbox.change_count

    def _get_ref_namespace(self) -> str:
        git = self.host.git
        if self._path and git.gitdir != git.common_directory:
            # A linked worktree shares its refs with the main worktree.
            return f"{self._context.ref_namespace}/worktrees/{os.path.basename(git.gitdir)}"
        return self._context.ref_namespace

    async def _refresh_host(self) -> None:
        await self.host.refresh()
        if self.belongs_to_sandbox and self.host.list_changed_keys():
            self._properties[MODIFIED_BY_HOST] = "true"

    async def _refresh_both(self) -> None:
        await self.sandbox.refresh(renew_marker=True)
        await self.host.refresh()

    async def _reset_bases(self, host: Mapping[str, str], sandbox: Mapping[str, str]) -> None:
        self.host.reset_base(host)
        self.sandbox.reset_base(sandbox)
        self._properties[MARKER] = self.sandbox.marker
        sections = {"host": host, "sandbox": sandbox, "properties": self._properties}
        await run_host_io(self._log.replace, sections)

    async def _save_bases(self) -> None:
        if self.host.unsaved_base or self.sandbox.unsaved_base:
            sections = {"host": self.host.unsaved_base, "sandbox": self.sandbox.unsaved_base}
            await run_host_io(self._log.append, sections | {"properties": self._properties})
            self.host.unsaved_base, self.sandbox.unsaved_base = {}, {}

    def _load_legacy_base(self, path: Path) -> dict[str, str]:
        """The file has no index, so the tree of its HEAD is the base of the staged state."""
        refs = load_legacy_refs(path)
        base = {name: value for name, value in refs.items() if name.startswith(_LEGACY_PREFIXES)}
        target = refs.get("current", "")
        base[HEAD] = SYMBOLIC_PREFIX + target if target.startswith("refs/") else target
        if HEAD in refs:
            listing = os.fsdecode(self.host.git.run_blocking("ls-tree", "-r", "-z", refs[HEAD]))
            for mode, object_id, name in re.findall(r"(\d+) \w+ (\w+)\t([^\0]+)\0", listing):
                base[INDEX_PREFIX + name] = f"{mode} {object_id} 0"
        return base

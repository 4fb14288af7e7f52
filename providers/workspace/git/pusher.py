"""Applies the changes in the host's repository to the sandbox's copy."""

from collections.abc import Callable, Mapping
from pathlib import Path

from seamkit.providers.portable.git.state import (
    FLAG_SET,
    HOST_REF_PREFIX,
    INDEX_PREFIX,
    SKIP_WORKTREE_PREFIX,
)
from seamkit.providers.portable.git.state_writer import CHANGED, LOCKED
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.merge import advance_bases, plan_merge, resolve_fast_forwards
from seamkit.providers.workspace.git.objects import copy_objects, list_object_ids
from seamkit.providers.workspace.git.replicas import HostGitReplica, SandboxGitReplica
from seamkit.providers.workspace.host_io import run_host_io


class SkipWorktreePlanner:
    """Flags the tracked files that only the host has. Git would treat them as deleted."""

    def __init__(
        self,
        host: HostGitReplica,
        sandbox: SandboxGitReplica,
        repository: HostRepository,
        is_synced: Callable[[str], bool],
    ) -> None:
        self._host, self._sandbox = host, sandbox
        self._repository = repository
        self._is_synced = is_synced
        self._flagged_names: set[str] = set()

    def plan_flags(self, pushed_values: Mapping[str, str]) -> dict[str, str]:
        """Return the flags to change, but none that a command in the sandbox set. This blocks."""
        staged = self._host.reader.staged
        names = staged.skip_worktree_names.union(
            self._repository.find_unsynced_names(staged.entries, self._is_synced)
        )
        self._flagged_names |= names
        flags = {}
        for name in list(self._flagged_names):
            key, flag = SKIP_WORKTREE_PREFIX + name, FLAG_SET if name in names else ""
            entry = pushed_values.get(
                INDEX_PREFIX + name, self._sandbox.get_value(INDEX_PREFIX + name)
            )
            if entry.endswith(" 0") and self._sandbox.get_value(key) != flag:
                flags[key] = flag
            elif not flag:
                self._flagged_names.remove(name)
        return flags


class GitPush:
    """One push. The host's value wins a conflict, except on a branch or a tag."""

    def __init__(self, host: HostGitReplica, sandbox: SandboxGitReplica) -> None:
        self.rejections: dict[str, str] = {}
        self.deferred_keys: set[str] = set()
        self._host, self._sandbox = host, sandbox

    async def run(self, flag_planner: SkipWorktreePlanner, temporary_directory: Path) -> None:
        values, diverged_keys = await run_host_io(self._plan_values, flag_planner)
        if not values and not diverged_keys:
            return
        object_ids = {id for key, value in values.items() for id in list_object_ids(key, value)}
        await copy_objects(self._host, self._sandbox, object_ids, temporary_directory)
        failures = await self._sandbox.apply_values(values)
        for key in values:
            if failures.get(key) in (LOCKED, CHANGED):
                self.deferred_keys.add(key)
            elif key in failures:
                self.rejections[key] = f"git failed in the sandbox: {failures[key]!r}"
            elif not key.startswith((SKIP_WORKTREE_PREFIX, HOST_REF_PREFIX)):
                advance_bases(key, self._host, self._sandbox)
        for key in diverged_keys:
            if (tracking_ref := _get_tracking_ref(key)) not in failures:
                self._host.set_base(key, self._host.get_value(key))
            if tracking_ref in values:
                self.rejections[key] = (
                    f"it moved on both sides. In the sandbox, the host's is {tracking_ref}"
                )

    def _plan_values(self, flag_planner: SkipWorktreePlanner) -> tuple[dict[str, str], list[str]]:
        """Return the values to write, and the keys of the refs that have diverged."""
        plan = plan_merge(self._host, self._sandbox)
        resolve_fast_forwards(plan, self._host, self._sandbox, lambda _: True, self._host.git)
        diverged_keys = []
        for key in plan.conflicts:
            value = self._host.get_value(key)
            if not key.startswith(("refs/heads/", "refs/tags/")):
                plan.values[key] = value
                continue
            diverged_keys.append(key)
            if value.isalnum():
                plan.values[_get_tracking_ref(key)] = value
        return plan.values | flag_planner.plan_flags(plan.values), diverged_keys


def _get_tracking_ref(name: str) -> str:
    return HOST_REF_PREFIX + name.removeprefix("refs/")

"""Applies the changes in the sandbox's copy of a repository to the host's."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from seamkit.providers.portable.git.state import (
    COMMIT_FILES,
    CONFIG_PREFIX,
    HEAD,
    INDEX_PREFIX,
    OPERATION_DIRECTORIES,
    SHALLOW,
    STASH,
    SYMBOLIC_PREFIX,
    RepositoryLost,
)
from seamkit.providers.portable.git.state_writer import CHANGED, LOCKED, apply_changes
from seamkit.providers.workspace.git.commands import translate_git_errors
from seamkit.providers.workspace.git.host_writer import (
    GitChangeRecord,
    create_record,
    retain_displaced_objects,
    save_operation_directory,
    save_refs,
)
from seamkit.providers.workspace.git.lfs import pull_lfs_objects
from seamkit.providers.workspace.git.merge import (
    MergePlan,
    advance_bases,
    plan_merge,
    resolve_fast_forwards,
)
from seamkit.providers.workspace.git.objects import copy_objects, list_object_ids, list_tips
from seamkit.providers.workspace.git.protected_content import ContentChecker
from seamkit.providers.workspace.git.replicas import (
    HostGitReplica,
    HostRepositoryLost,
    SandboxGitReplica,
)
from seamkit.providers.workspace.git.validation import (
    find_rejected_settings,
    is_well_formed,
    list_other_checked_out_branches,
)
from seamkit.providers.workspace.host_io import run_host_io

CREATED_BY_SANDBOX = "created-by-sandbox"
"""A property of a repository. The others are the keys of the URLs that the sandbox added."""
MISSING_OBJECT = "it names an object that is missing or has the wrong type"

_CONFLICT = "it changed on both sides, and the host's value is kept"


class GitPull:
    """One pull. A change that is rejected keeps its base, so that a later pull retries it."""

    def __init__(
        self,
        host: HostGitReplica,
        sandbox: SandboxGitReplica,
        checker: ContentChecker,
        properties: dict[str, str],
        ref_namespace: str,
        state_directory: Path,
        record_changes: Callable[[GitChangeRecord], None],
    ) -> None:
        self.rejections: dict[str, str] = {}
        """The reason for each key that was not written."""
        self.deferred_keys: set[str] = set()
        self.updated_refs: list[str] = []
        self.notes: list[str] = []
        self.has_unsigned_commits = False
        self._host, self._sandbox = host, sandbox
        self._checker = checker
        self._properties = properties
        self._ref_namespace = ref_namespace
        self._state_directory = state_directory
        self._record_changes = record_changes
        self._plan = MergePlan()
        self._unsaveable_keys: set[str] = set()

    async def run(self) -> None:
        self._plan = plan_merge(self._sandbox, self._host)
        self._reject_malformed_values()
        keys = [*self._plan.values, *self._plan.conflicts]
        if not keys:
            return
        try:
            with translate_git_errors():
                if SHALLOW in self._plan.values:  # The objects are checked against it.
                    await run_host_io(self._write_values, {SHALLOW: self._plan.values.pop(SHALLOW)})
                await self._copy_objects(keys, self._state_directory)
                await run_host_io(self._check_and_write)
        except RepositoryLost:
            raise HostRepositoryLost from None

    def _reject(self, key: str, reason: str) -> None:
        self.rejections[key] = reason
        self._plan.values.pop(key, None)
        if key in self._plan.conflicts:
            self._plan.conflicts.remove(key)

    def _reject_malformed_values(self) -> None:
        for key in [*self._plan.values, *self._plan.conflicts]:
            if not is_well_formed(key, self._sandbox.get_value(key)):
                self._reject(key, "its name or value is not valid")
                self._unsaveable_keys.add(key)
            elif key == SHALLOW and CREATED_BY_SANDBOX not in self._properties:
                self._reject(key, "the depth of the host's history is not changed")

    def _list_object_ids(self, key: str) -> list[str]:
        object_ids = list_object_ids(key, self._sandbox.get_value(key))
        if key == STASH:
            host_ids = list_object_ids(key, self._host.get_value(key))
            return [object_id for object_id in object_ids if object_id not in host_ids]
        return object_ids

    async def _copy_objects(self, keys: list[str], directory: Path) -> None:
        object_ids = {key: self._list_object_ids(key) for key in keys}
        all_ids = {object_id for ids in object_ids.values() for object_id in ids}
        object_types = await copy_objects(self._sandbox, self._host, all_ids, directory)
        if all_ids:
            await pull_lfs_objects(self._sandbox.git, self._host.git.common_directory)
        for key, ids in object_ids.items():
            allowed_types = _get_allowed_types(key)
            if any(object_types.get(object_id) not in allowed_types for object_id in ids):
                self._reject(key, MISSING_OBJECT)
                self._unsaveable_keys.add(key)

    def _check_and_write(self) -> None:
        # If the host's ref is unchanged, the sandbox has seen it and may have merged it.
        resolve_fast_forwards(
            self._plan,
            self._sandbox,
            self._host,
            lambda key: not self._host.is_changed(key),
            self._host.git,
        )
        conflicts = list(self._plan.conflicts)
        self._reject_settings()
        self._reject_protected_content()
        self._reject_checked_out_branches()
        self._write_values(self._plan.values)
        self.rejections |= dict.fromkeys(conflicts, _CONFLICT)
        self._save_rejected_refs()
        for key in conflicts:
            self._sandbox.set_base(key, self._sandbox.get_value(key))

    def _reject_settings(self) -> None:
        values = {k: v for k, v in self._plan.values.items() if k.startswith(CONFIG_PREFIX)}
        if values:
            settings = self._host.git.read_settings()
            for key, reason in find_rejected_settings(values, settings, self._properties).items():
                self._reject(key, reason)

    def _reject_protected_content(self) -> None:
        self._checker.refresh_rules()
        tips_by_key = {}
        for key, value in list(self._plan.values.items()):
            if not key.startswith(INDEX_PREFIX):
                tips_by_key[key] = self._list_object_ids(key)
            elif reason := self._checker.check_staged_value(key, value):
                self._reject(key, reason)
        commits = self._checker.list_new_commits({t for ids in tips_by_key.values() for t in ids})
        if not commits:
            return
        is_first_import = CREATED_BY_SANDBOX in self._properties and not list_tips(
            self._host.values
        )
        if self._checker.check_commits(commits, is_first_import=is_first_import):
            for key, tips in tips_by_key.items():
                commits = self._checker.list_new_commits(tips)
                if reason := self._checker.check_commits(commits, is_first_import=is_first_import):
                    self._reject(key, reason)
        if any(key.startswith((HEAD, "refs/heads/")) for key in self._plan.values):
            signing = self._host.git.read_settings().get("commit.gpgsign", "")
            self.has_unsigned_commits = signing.lower() in ("true", "yes", "on", "1")

    def _reject_checked_out_branches(self) -> None:
        branches = {key: key for key in self._plan.values if key.startswith("refs/heads/")}
        if (head := self._plan.values.get(HEAD, "")).startswith(SYMBOLIC_PREFIX):
            branch = branches[HEAD] = head.removeprefix(SYMBOLIC_PREFIX)
            will_exist = self._plan.values.get(branch, self._host.get_value(branch))
            if self._sandbox.get_value(branch) and not will_exist:
                self._reject(HEAD, f"the host does not have {branch}")
        if branches:
            others = list_other_checked_out_branches(self._host.git, self._host.get_value(HEAD))
            for key, branch in branches.items():
                if branch.casefold() in others:
                    self._reject(key, f"{branch} is checked out in another worktree of the host")
        # The host's HEAD stays on its branch, so that branch must not be deleted.
        own_branch = self._host.get_value(HEAD).removeprefix(SYMBOLIC_PREFIX)
        is_head_kept = HEAD in self.rejections or self._host.is_changed(HEAD)
        if is_head_kept and self._plan.values.get(own_branch) == "":
            self._reject(own_branch, "it is checked out on the host")

    def _write_values(self, values: Mapping[str, str]) -> None:
        if not values:
            return
        changes = {key: [self._host.get_value(key), value] for key, value in values.items()}
        if os.path.lexists(f"{self._host.git.gitdir}/index.lock"):
            self.deferred_keys.update(values)
            return
        self.notes += [
            save_operation_directory(
                self._host.git, name, self._ref_namespace, self._state_directory
            )
            for name in OPERATION_DIRECTORIES
            if name in values
        ]
        self._record_changes(create_record(self._host.git, changes))
        retain_displaced_objects(self._host.git, changes)
        failures = apply_changes(self._host.reader, changes)
        for key in changes:
            if key not in failures:
                advance_bases(key, self._sandbox, self._host)
                if key.startswith("refs/") and values[key]:
                    self.updated_refs.append(key)
                elif key.startswith(CONFIG_PREFIX) and key.endswith(".url"):
                    self._properties[key] = "added"
            elif failures[key] in (LOCKED, CHANGED):
                self.deferred_keys.add(key)
            else:
                self.rejections[key] = f"the host's git failed: {failures[key]!r}"

    def _save_rejected_refs(self) -> None:
        refs: dict[str, str] = {}
        for key in self.rejections.keys() - self._unsaveable_keys:
            if key.startswith((INDEX_PREFIX, *COMMIT_FILES)):
                continue
            name = f"{self._ref_namespace}/{key.removeprefix('refs/')}"
            if object_ids := self._list_object_ids(key):
                refs |= {f"{name}/{id}" if key == STASH else name: id for id in object_ids}
                self.rejections[key] += f". On the host, the sandbox's is {name}"
        if refs:
            save_refs(self._host.git, self._ref_namespace, refs)
            self.updated_refs += refs


def _get_allowed_types(key: str) -> tuple[str, ...]:
    if key.startswith(INDEX_PREFIX):
        return ("blob",)
    if key.startswith("refs/tags/"):
        return ("commit", "tag", "tree", "blob")
    return ("commit", "tag") if key in COMMIT_FILES else ("commit",)

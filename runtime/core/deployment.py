"""A sandbox's resources on one provider: the worker, the workspace and the main compartment."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import CannotEnforce, ConfigError, SandboxLost, SeamkitError
from seamkit.capabilities.grant import Grant, Layout, PathRule
from seamkit.capabilities.guards import Enforcer
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.provider import Launch
from seamkit.capabilities.settings import Limits, PolicySettings
from seamkit.config import Config
from seamkit.policies.policy import Policy
from seamkit.providers.client.bootstrap import get_python_arguments
from seamkit.providers.client.compartment import Compartment, start_compartment
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.local import Local
from seamkit.providers.portable.protocol.messages.supervisor import CacheEntryMessage
from seamkit.providers.seams.filesystem.seam import WorkerFileSystem
from seamkit.providers.seams.launcher import CommandLauncher
from seamkit.providers.seams.shell import ShellSeam
from seamkit.providers.seams.subprocess import SubprocessSeam
from seamkit.providers.workspace.git.configuration import generate_global_files
from seamkit.state import copy_cache
from seamkit.state.detached import DEFAULT_TTL, Ref, make_ref
from seamkit.state.paths import get_state_directory
from seamkit.state.sandboxes import HostState
lazy from seamkit.providers.portable.git.repository import (
    find_code_paths,
    find_repository_directories,
)
lazy from seamkit.providers.workspace.checkpoints.manager import CheckpointManager
lazy from seamkit.providers.workspace.git.discovery import find_workspace_prefix
lazy from seamkit.providers.workspace.host_io import run_host_io
lazy from seamkit.providers.workspace.sync.engine import WorkspaceSync
lazy from seamkit.providers.workspace.undo.log import UndoLog
lazy from seamkit.providers.workspace.undo.replica import UndoableReplica

UNSYNCED_RETENTION_SECONDS = 24 * 3600
"""How long a sandbox's files are kept if their changes could not be copied back to the host."""


class Deployment:
    main_compartment: Compartment
    """Runs direct calls and the built-in plugins."""

    def __init__(
        self,
        config: Config,
        policy: Policy,
        deployment_id: str,
        workspace: Path | None,
        ref: Ref | None = None,
    ) -> None:
        """With `ref`, attach to the files that an earlier deployment kept."""
        self.config, self.policy = config, policy
        self.host_workspace = workspace
        self.ttl = config.ttl or DEFAULT_TTL
        settings = config.policy
        launch = Launch(
            deployment_id,
            get_python_arguments(),
            get_state_directory(),
            workspace,
            settings.limits,
            settings.disposable,
            self.ttl if ref else config.ttl,
            ref["state"] if ref else None,
            denies=_get_host_denies(config, policy, workspace),
            writable=policy.get_writable_paths(),
            workspace_alias=_get_workspace_alias(config, workspace),
        )
        if workspace and config.provider != Local(mount=True):
            prefix = find_workspace_prefix(str(workspace))
            cache_key = copy_cache.compute_cache_key(
                config.provider, workspace, prefix, launch.denies
            )
            launch = replace(launch, repository_prefix=prefix, cache_key=cache_key)
        self.worker_client = WorkerClient(config.provider, launch, settings.unenforced)
        self.workspace_sync: WorkspaceSync | None = None
        """None unless the target has a copy of the host's workspace."""
        self.sandbox_id = deployment_id
        """The id of the undo log. After a swap it differs from `deployment_id`."""
        self._host_state = HostState(deployment_id, self.ttl)
        self._is_attaching = ref is not None

    @property
    def is_local(self) -> bool:
        return isinstance(self.config.provider, Local)

    @cached_property
    def checkpoints(self) -> CheckpointManager:
        return CheckpointManager(self.main_compartment, self._host_state.acquire_lease())

    async def open(self) -> None:
        """Start the worker and the main compartment. Call `aclose` even if this fails."""
        worker_client = self.worker_client
        self._host_state.resume_lease()
        with ThreadPoolExecutor(1) as executor:  # Runs git while the worker starts.
            git_config = executor.submit(
                generate_global_files, self.host_workspace, worker_client.launch.denies
            )
            await worker_client.open(self.policy.get_literal_paths())
        _require_enforced_limits(self.config.policy, worker_client.layout)
        if self.config.env.expose and not (self.host_workspace and worker_client.layout.is_private):
            raise ConfigError(
                "it requires a private copy of the workspace. Remove provider.mount and "
                "provider.directory, or use env.pass.",
                key="env.expose",
            )
        grant = self.policy.create_grant(worker_client.layout)
        if self.host_workspace and not worker_client.place.shared:
            await self._start_workspace_sync(self.host_workspace, grant)
            if worker_client.layout.mounted_paths:  # They need masks, unlike the rest of a copy.
                grant = self.policy.create_grant(worker_client.layout)
        await worker_client.protect_paths(grant, git_config.result())
        self.main_compartment = await start_compartment(worker_client, grant)
        if self.workspace_sync:
            compartment = Compartment(worker_client, replace(grant, hosts=()), is_internal=True)
            await self.workspace_sync.enable_git_sync(compartment)

    async def _start_workspace_sync(self, workspace: Path, grant: Grant) -> None:
        directory = self._host_state.acquire_lease()
        await run_host_io(self._host_state.mark_unsynced, json.dumps(self.create_ref()))
        undo_log = UndoLog(get_state_directory(), self.sandbox_id, str(workspace))
        self.worker_client.close_callbacks.append(undo_log.close)
        self.workspace_sync = WorkspaceSync(
            self.worker_client,
            workspace,
            grant.denies,
            directory,
            grant.write,
            exposed_keys=self.config.env.expose,
            host_replica=UndoableReplica(undo_log),
            record_git_changes=undo_log.record_git,
        )
        cache_key, index_path = self.worker_client.launch.cache_key, None
        if cache_key:
            index_path = copy_cache.find_index_path(cache_key, self.worker_client.session.cache_id)
        can_mount = hasattr(self.config.provider, "mount")
        await self.workspace_sync.start(self._is_attaching, index_path, can_mount=can_mount)

    async def _offer_copy_to_cache(self, workspace_sync: WorkspaceSync) -> None:
        """Save the index of a synchronized copy, so that closing can move it to the cache."""
        worker_client = self.worker_client
        key, cache_id = worker_client.launch.cache_key, copy_cache.generate_cache_id()
        if not (key and self.host_workspace) or worker_client.place.directory:
            return
        with suppress(SeamkitError):  # Without a cached copy, the next sandbox is only slower.
            index_path = await run_host_io(
                copy_cache.create_record, key, cache_id, self.host_workspace
            )
            await workspace_sync.save_cache_index(index_path)
            stale_keys = copy_cache.find_stale_keys(self.config.provider)
            worker_client.cache_entry = CacheEntryMessage(
                key=key, cache_id=cache_id, stale_keys=stale_keys
            )

    def _update_cache_records(self) -> None:
        """Remove the records of the copies that the target does not have."""
        if entry := self.worker_client.cache_entry:
            is_cached = self.worker_client.is_copy_cached
            copy_cache.remove_records(entry["stale_keys"] if is_cached else [entry["key"]])

    def create_ref(self) -> Ref:
        return make_ref(self.config.provider, self.worker_client.launch)

    def create_launcher(
        self, compartment: Compartment, grant: Grant, enforcer: Enforcer, limits: Limits
    ) -> CommandLauncher:
        # The host's variables in env.pass may be secret, so other plugins do not receive them.
        is_direct = compartment is self.main_compartment or compartment.grant.account
        passed_names = self.config.env.passed if is_direct else ()
        env = {name: os.environ[name] for name in passed_names if name in os.environ}
        if grant.hosts and compartment.proxy_port:
            env |= compartment.proxy.create_environment(enforcer)
        env |= {**self.config.env.set, **grant.secrets}
        return CommandLauncher(compartment, enforcer, limits, env)

    def create_context(
        self, compartment: Compartment, grant: Grant, enforcer: Enforcer, llm: LLM
    ) -> Context:
        """Return seams whose calls are authorized by `enforcer` and run in `compartment`."""
        launcher = self.create_launcher(compartment, grant, enforcer, self.config.policy.limits)
        return Context(
            fs=WorkerFileSystem(compartment, enforcer),
            subprocess=SubprocessSeam(launcher),
            shell=ShellSeam(launcher, self.config.shell.init),
            llm=llm,
            workspace=compartment.layout.workspace,
            tmp=grant.tmp,
            secrets=grant.secrets,
        )

    async def aclose(self, retention_seconds: float | None = None) -> None:
        """Copy changes back and stop the worker. Keep the files for `retention_seconds`, if set."""
        workspace_sync, self.workspace_sync = self.workspace_sync, None
        self.worker_client.begin_closing()
        try:
            if workspace_sync:
                await self.worker_client.kill_all_processes()
                if await workspace_sync.aclose():
                    self._host_state.mark_synced()
                    if not retention_seconds:
                        await self._offer_copy_to_cache(workspace_sync)
        except SandboxLost:
            raise
        except BaseException as error:
            retention_seconds = max(retention_seconds or 0, UNSYNCED_RETENTION_SECONDS)
            remedy = (
                "The sandbox's files are kept for a day. "
                f"To recover them, attach to {json.dumps(self.create_ref())}"
            )
            self.worker_client.notify(f"changes could not be copied back ({error}). {remedy}")
            error.add_note(remedy)
            raise
        finally:
            try:
                await self.worker_client.aclose(retention_seconds)
                self._update_cache_records()
            finally:
                await self._host_state.release_lease(retention_seconds)


def _get_workspace_alias(config: Config, workspace: Path | None) -> str | None:
    alias = config.workspace_alias
    return str(alias) if alias and alias != workspace and alias.resolve() == workspace else None


def _get_host_denies(
    config: Config, policy: Policy, workspace: Path | None
) -> tuple[PathRule, ...]:
    """Return deny rules on host paths, for sync and for a provider that mounts the masks."""
    if not workspace or config.provider == Local(mount=True):
        return ()
    root, home = str(workspace), str(Path.home())
    return policy.compile_path_rules(
        root, home, find_repository_directories(root), find_code_paths(root, home)
    )


def _require_enforced_limits(settings: PolicySettings, layout: Layout) -> None:
    limits = settings.limits
    by_rule = {"memory": limits.memory, "cpus": limits.cpus, "process-count": limits.processes}
    for rule, limit in by_rule.items():
        if limit and rule not in layout.enforced | settings.unenforced:
            raise CannotEnforce(
                f"the limit '{rule}' cannot be enforced: the target gives the sandbox no cgroup "
                f"for it. Use the docker provider or a delegated cgroup, or add {rule} to "
                "policy.unenforced.",
                rule=rule,
            )


def resolve_host_workspace(config: Config) -> Path | None:
    """Return the workspace's real path on the host, or None if the sandbox starts empty.

    Only the local provider defaults to the current directory, so that no file leaves the machine
    unless `workspace` is set.
    """
    if config.workspace:
        if not config.workspace.is_dir():
            raise ConfigError(f"{config.workspace} is not a directory", key="workspace")
        return config.workspace.resolve()
    if not isinstance(config.provider, Local):
        return None
    try:
        cwd = Path.cwd()
    except FileNotFoundError:
        raise ConfigError("the current directory has been deleted", key="workspace") from None
    if Path.home().resolve().is_relative_to(cwd):
        raise ConfigError(
            f"workspace is unset, and the current directory {cwd} contains the home directory. "
            "Set workspace, or change to the project's directory.",
            key="workspace",
        )
    return cwd

"""Opening the sandbox: its state directory, user, workspace and isolation."""

from __future__ import annotations

import contextlib
import os
import time

from seamkit.providers.portable.git import repository
from seamkit.providers.portable.granted_paths import create_if_missing
from seamkit.providers.portable.paths import is_within
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.supervisor import (
    TAKEOVER_TIMEOUT,
    OpenReply,
    OpenRequest,
)
from seamkit.providers.worker import processes, system_paths, users
from seamkit.providers.worker.copy_cache import open_copy_cache
from seamkit.providers.worker.copy_volume import CopyVolume
from seamkit.providers.worker.environment import WorkerEnvironment
from seamkit.providers.worker.isolation import namespaces
from seamkit.providers.worker.isolation.accounts import AccountFiles
from seamkit.providers.worker.isolation.cgroups import Cgroups
from seamkit.providers.worker.isolation.copy_mounts import CopyMounts
from seamkit.providers.worker.masks.ownership import OwnershipMasker
from seamkit.providers.worker.private_copy import PrivateCopy
from seamkit.providers.worker.state_directory import (
    DIRECTORY_PREFIX,
    StateDirectory,
    list_sandboxes,
)
from seamkit.providers.worker.supervisor.resources import SandboxResources
from seamkit.providers.worker.supervisor.sandbox import (
    Sandbox,
    expand_path,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from seamkit.providers.portable.protocol.notices import Notice

UNSAVED_WORK_TTL = 24 * 3600
"""Seconds for which a workspace that exists only in the state directory outlives a lost link."""


def open_sandbox(
    request: OpenRequest, resources: SandboxResources, send_notice: Callable[[Notice], None]
) -> tuple[Sandbox, OpenReply]:
    """Set up what all compartments share. Everything acquired is recorded in `resources`."""
    place = request["place"]
    environment = _create_environment(request, resources)
    state_directory, host_directory = environment.state_directory, place["host_directory"]
    # A new copy is empty, so the host's workspace is inspected instead, before the copy covers it.
    source = host_directory or environment.workspace
    if environment.is_container:
        readable_paths, env = system_paths.inspect_container(source, state_directory.path)
    else:
        readable_paths, env = system_paths.inspect_machine(source, environment.home)
    shell = system_paths.find_shell(env["PATH"])
    volume = resources.copy_volume
    git_code_paths = [] if volume else repository.find_code_paths(source, environment.home)
    resolve_path: Callable[[str], str] = volume.resolve_path if volume else os.path.realpath
    real_paths = {
        path: resolve_path(expand_path(path, source, environment.home))
        for path in request["paths_to_resolve"]
    }
    # Only now, so that no symlink that an earlier sandbox left has affected the paths above.
    cache_id = _claim_cached_copy(request, environment, resources)
    isolation = _set_up_isolation(request, environment, resources, shell)
    copy_mounts = environment.copy_mounts
    workspace = environment.workspace
    env.update(USER=environment.user_name, LOGNAME=environment.user_name, HOME=environment.home)
    if not environment.owner[0] and not environment.is_disposable:
        env["TAR_OPTIONS"] = "--no-same-owner"  # Root without capabilities cannot chown.
    environment.ownership = _create_ownership_masker(request, environment)
    if volume and volume.link_path in readable_paths:
        readable_paths.remove(volume.link_path)
    readable_paths = [*readable_paths, state_directory.public_directory]
    sandbox = Sandbox(environment, isolation, readable_paths, send_notice)
    return sandbox, OpenReply(
        workspace=workspace,
        user_home=environment.home,
        system_paths=readable_paths,
        repository_directories=_find_git_directories(request, environment, resources.copy),
        git_code_paths=[_rebase_path(path, source, workspace) for path in git_code_paths],
        compartments_directory=state_directory.compartments_directory,
        has_private_tmp=isolation.has_namespaces,
        env=env,
        shell=shell,
        real_paths={
            **sandbox.resolve_paths(request["paths_to_resolve"]),
            **{path: _rebase_path(real, source, workspace) for path, real in real_paths.items()},
        },
        enforced=sorted(isolation.enforced),
        is_resumed=state_directory.is_resumed,
        git_objects_directory=copy_mounts.objects_directory if copy_mounts else None,
        cache_id=cache_id,
        in_place_paths=resources.copy.in_place_paths if resources.copy else [],
    )


def _rebase_path(path: str, old_root: str, new_root: str) -> str:
    return new_root + path[len(old_root) :] if is_within(path, old_root) else path


def _find_git_directories(
    request: OpenRequest, environment: WorkerEnvironment, copy: PrivateCopy | None
) -> list[str]:
    # A copy's `.git` file is ignored: it could name the host's git directory, which points back.
    if environment.copy_mounts:
        return environment.copy_mounts.git_directories
    if copy:
        return [copy.git_directory] if copy.git_directory else []
    provider_directories = request["place"]["repository_directories"]
    return provider_directories or repository.find_repository_directories(environment.workspace)


def _claim_cached_copy(
    request: OpenRequest, environment: WorkerEnvironment, resources: SandboxResources
) -> str | None:
    """Replace a new copy with the cached one, if there is one, and return its id."""
    if resources.copy_volume:
        return resources.copy_volume.cache_id
    if request["place"]["state_directory"] or environment.is_container:
        return None
    state_path = environment.state_directory.path
    cache = resources.copy_cache = open_copy_cache(os.path.dirname(state_path))
    environment.cache_directory = cache.path if cache else None
    if cache and resources.copy and request["cache_key"] and not request["resume"]:
        return cache.claim_copy(request["cache_key"], resources.copy.path, state_path)
    return None


def _create_ownership_masker(
    request: OpenRequest, environment: WorkerEnvironment
) -> OwnershipMasker | None:
    place = request["place"]
    # In a disposable container root keeps its capabilities, which override ownership.
    if not place["masks_by_ownership"] or (environment.is_disposable and not environment.owner[0]):
        return None
    host_directories = [environment.workspace, *place["repository_directories"]]
    masker = OwnershipMasker(
        environment.owner,
        environment.groups,
        host_directories if place["is_shared"] else [],
        place["copy_volume"]["path"] if place["copy_volume"] else None,
    )
    masker.remove_stale_masks()
    return masker


def _create_environment(request: OpenRequest, resources: SandboxResources) -> WorkerEnvironment:
    place, resume = request["place"], request["resume"]
    if not place["state_directory"]:
        list_sandboxes(should_remove=lambda _, expires_at: expires_at < time.time())
    state_directory = StateDirectory(request["sandbox_id"], place["state_directory"], resume=resume)
    resources.state_directory = state_directory
    # Set first, so that a failure below does not delete the files of a resumed sandbox.
    resources.ttl = request["ttl"] or (None if place["directory"] else UNSAVED_WORK_TTL)
    owner = _resolve_owner(request, state_directory)
    # A task image's user gets the supplementary groups that `docker run` would give it.
    has_groups = request["is_disposable"] and ":" not in (place["user"] or ":")
    groups = os.getgrouplist(owner.name, owner.ids[1]) if has_groups else []
    if place["directory"]:
        workspace = _prepare_directory(request, place["directory"], owner)
    else:
        resources.copy_volume = CopyVolume(place["copy_volume"]) if place["copy_volume"] else None
        resources.copy = _prepare_copy(request, state_directory, resources.copy_volume, owner.ids)
        resources.host_directory, workspace = place["host_directory"], resources.copy.path
    if not os.path.isdir(workspace):
        resources.ttl = None
        if resume:
            message = f"the sandbox's files at {workspace} are gone"
            raise WorkerError(ErrorCode.SANDBOX_LOST, message)
        raise WorkerError(ErrorCode.PROVIDER_ERROR, f"{workspace} is not a directory in the target")
    workspace = os.path.realpath(workspace)
    if place["is_container"] and place["is_shared"]:
        users.require_mapped_owner(workspace)
    state_directory.set_ttl(resources.ttl or TAKEOVER_TIMEOUT)
    return WorkerEnvironment(
        is_container=place["is_container"],
        is_disposable=request["is_disposable"],
        unenforced=request["unenforced"],
        owner=owner.ids,
        groups=groups,
        user_name=owner.name,
        home=owner.home,
        workspace=workspace,
        workspace_alias=request["workspace_alias"],
        state_directory=state_directory,
    )


def _resolve_owner(request: OpenRequest, state_directory: StateDirectory) -> users.Owner:
    place = request["place"]
    directory = place["directory"]
    if directory and place["masks_by_ownership"] and not (place["user"] or place["is_shared"]):
        return users.resolve_unmasked_owner(directory, state_directory.path)
    return users.resolve_owner(place["user"], directory or place["host_directory"])


def _prepare_directory(request: OpenRequest, directory: str, owner: users.Owner) -> str:
    """Return the path of the provider's `directory`, after creating it if it is to be filled."""
    path = expand_path(directory, owner.home, owner.home)
    if request["is_workspace_copied"] and not request["resume"]:
        with contextlib.suppress(OSError):  # The caller reports it as missing.
            create_if_missing(os.path.realpath(path), owner.ids, is_file=False)
    return path


def _prepare_copy(
    request: OpenRequest,
    state_directory: StateDirectory,
    volume: CopyVolume | None,
    owner: tuple[int, int],
) -> PrivateCopy:
    host_directory = request["place"]["host_directory"]
    if host_directory and is_within(state_directory.path, host_directory):
        raise WorkerError(
            ErrorCode.PROVIDER_ERROR,
            f"the workspace {host_directory} cannot be copied, because it would contain its own "
            f"copy in {state_directory.path}. Use a subdirectory, or set provider.mount: true.",
        )
    copy = PrivateCopy(
        state_directory.path, request["repository_prefix"], volume.path if volume else None
    )
    if request["resume"]:
        copy.load_record()
    else:
        is_public = request["is_disposable"] and request["place"]["is_container"]
        # In a task image, other users' commands start in the workspace too.
        if volume:
            volume.claim_content(owner)
        copy.create_directories(owner, 0o755 if is_public or volume else 0o700)
        if volume:
            volume.create_link(copy.path)
    return copy


def _set_up_isolation(
    request: OpenRequest, environment: WorkerEnvironment, resources: SandboxResources, shell: str
) -> namespaces.Isolation:
    provider_enforces = set(request["place"]["enforces"])
    accounts = AccountFiles(environment.owner, environment.user_name, shell)
    if environment.is_container:
        accounts.append_missing_entries(
            environment.state_directory.compartments_directory + "/main/home"
        )
    cgroups = Cgroups(
        DIRECTORY_PREFIX + request["sandbox_id"], request["limits"], provider_enforces
    )
    resources.cgroups = cgroups
    host_directory = request["place"]["host_directory"]
    copy_mounts = None
    if host_directory and resources.copy:
        state_path = environment.state_directory.path
        copy_mounts = CopyMounts(resources.copy, host_directory, state_path, environment.owner)
        resources.copy_mounts = copy_mounts
    isolation = namespaces.set_up_isolation(
        environment, provider_enforces, cgroups, accounts, copy_mounts
    )
    resources.isolation = isolation
    if copy_mounts and isolation.has_namespaces:
        environment.workspace = copy_mounts.host_directory
        environment.copy_mounts = copy_mounts
    processes.disable_tracing()
    return isolation

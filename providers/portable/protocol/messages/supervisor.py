"""The operations that the supervisor handles itself: the sandbox's lifecycle and compartments."""

from __future__ import annotations

from seamkit.providers.portable.path_rules import PathRuleMessage
from seamkit.providers.portable.protocol.base import (
    AbsolutePath,
    Empty,
    NulFreeText,
    Operation,
    TypedDict,
)
from seamkit.providers.portable.protocol.messages.git_export import GitFiles

TAKEOVER_TIMEOUT = 12
"""Seconds that a new worker waits for the previous one to release the sandbox."""

MAX_CACHE_AGE = 14 * 24 * 3600
"""Seconds after which a cached copy that no sandbox has used is removed."""


class CopyVolumeMessage(TypedDict):
    path: str
    link_path: str | None
    is_cached: bool


class PlaceMessage(TypedDict):
    """The part of a `capabilities.provider.Place` that the worker needs."""

    directory: str | None
    is_shared: bool
    copy_volume: CopyVolumeMessage | None
    masks_by_ownership: bool
    host_directory: str | None
    repository_directories: list[str]
    user: str | None
    is_container: bool
    enforces: list[str]
    state_directory: str | None


class LimitsMessage(TypedDict):
    """The limits that cgroups enforce. None is unlimited."""

    memory: int | None
    cpus: float | None
    processes: int | None


class AccountMessage(TypedDict):
    name: str
    ids: list[int]
    """The uid, the gid, then the supplementary gids."""
    home: str


class GrantMessage(TypedDict):
    """A `capabilities.grant.Grant` without its secrets and hosts, which stay on the host."""

    compartment: str
    read: list[str]
    write: list[str]
    private: list[str]
    home: str
    tmp: str
    denies: list[PathRuleMessage]
    account: AccountMessage | None
    proxy_port: int | None


class OpenRequest(TypedDict):
    sandbox_id: str
    place: PlaceMessage
    resume: bool
    """Reuse the files of an earlier worker."""
    is_workspace_copied: bool
    workspace_alias: str | None
    repository_prefix: str
    cache_key: str | None
    is_disposable: bool
    ttl: float | None
    idle_timeout: float | None
    """Seconds without a frame from the host after which the worker exits. None is no timeout."""
    unenforced: list[str]
    limits: LimitsMessage
    paths_to_resolve: list[str]


class OpenReply(TypedDict):
    """The fields of a `capabilities.grant.Layout`."""

    workspace: AbsolutePath
    user_home: AbsolutePath
    system_paths: list[AbsolutePath]
    repository_directories: list[AbsolutePath]
    git_code_paths: list[AbsolutePath]
    compartments_directory: AbsolutePath
    has_private_tmp: bool
    env: dict[NulFreeText, NulFreeText]
    shell: NulFreeText
    real_paths: dict[str, AbsolutePath]
    enforced: list[str]
    is_resumed: bool
    """/tmp and HOME are those of an earlier worker."""
    git_objects_directory: AbsolutePath | None
    cache_id: str | None
    """The id with which the workspace was stored, if it is a cached copy."""
    in_place_paths: list[str]
    """The paths that an earlier worker was given in `MOUNT_IN_PLACE`."""


OPEN = Operation("open", OpenRequest, OpenReply)
"""Create or resume the sandbox. It precedes every operation below but `LIST_SANDBOXES`."""


class ListSandboxesRequest(TypedDict):
    ids_to_remove: list[str]
    cache_keys_to_remove: list[str] | None
    """If set, remove these cached copies, and the stale ones."""


class SandboxEntry(TypedDict):
    sandbox_id: str
    expires_at: float | None
    """A Unix time, or None while a worker holds the lease."""


class ListSandboxesReply(TypedDict):
    sandboxes: list[SandboxEntry]


LIST_SANDBOXES = Operation("list_sandboxes", ListSandboxesRequest, ListSandboxesReply)
"""Remove the given sandboxes unless they are in use, and list those that remain."""


class PathsRequest(TypedDict):
    paths: list[str]


class ResolvePathsReply(TypedDict):
    real_paths: dict[str, AbsolutePath]


RESOLVE_PATHS = Operation("resolve_paths", PathsRequest, ResolvePathsReply)


MOUNT_IN_PLACE = Operation("mount_in_place", PathsRequest, Empty)
"""Mount directories of the host's workspace, given as relative paths, in a local copy."""


class MountGitObjectsReply(TypedDict):
    mount_points: dict[str, AbsolutePath]


MOUNT_GIT_OBJECTS = Operation("mount_git_objects", PathsRequest, MountGitObjectsReply)
"""Mount object directories of the host read-only, below `OpenReply.git_objects_directory`."""


class FindAccountRequest(TypedDict):
    user: str


class FindAccountReply(TypedDict):
    account: AccountMessage | None
    """None if compartments already run as that user."""


FIND_ACCOUNT = Operation("find_account", FindAccountRequest, FindAccountReply)


class ProtectPathsRequest(TypedDict):
    rules: list[PathRuleMessage]
    roots: list[str]
    writable_paths: list[str]
    git_files: GitFiles


PROTECT_PATHS = Operation("protect_paths", ProtectPathsRequest, Empty)
"""Mask the paths below `roots` that match `rules`, until the sandbox closes."""


class StartCompartmentRequest(TypedDict):
    compartment_id: int
    grant: GrantMessage
    is_masked: bool


START_COMPARTMENT = Operation("start_compartment", StartCompartmentRequest, Empty)


class StopCompartmentRequest(TypedDict):
    compartment_id: int
    directory_name: str | None
    """If set, also remove this directory, which holds the compartment's HOME and tmp."""


STOP_COMPARTMENT = Operation("stop_compartment", StopCompartmentRequest, Empty)

KILL_ALL_PROCESSES = Operation("kill_all_processes", Empty, Empty)


class CacheEntryMessage(TypedDict):
    key: str
    cache_id: str
    stale_keys: list[str]
    """The keys of other entries, which are no longer needed."""


class CloseRequest(TypedDict):
    ttl: float | None
    """Seconds for which to keep the sandbox's files. None removes them."""
    cache_entry: CacheEntryMessage | None
    """If set, and `ttl` is not, move the copy to the cache if it is large enough."""


class CloseReply(TypedDict):
    is_cached: bool


CLOSE = Operation("close", CloseRequest, CloseReply)
"""Kill every process, reply, and exit."""

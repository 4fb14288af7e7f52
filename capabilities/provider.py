"""The provider interface: start the worker in a target, and return its stdin and stdout.

A provider is a dataclass whose fields are its keys in the config. Other packages add theirs
under the entry point group `seamkit.providers`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from seamkit.capabilities.grant import PathRule
from seamkit.capabilities.settings import Limits, Protection


@dataclass(frozen=True, slots=True)
class Launch:
    id: str
    """The sandbox's id, in lower-case hex."""
    arguments: tuple[str, ...]
    """The arguments that make Python 3.8 or later in the target run the worker."""
    state_directory: Path
    """On the host. It may not exist yet."""
    workspace: Path | None = None
    """The host's directory, if the config names one."""
    limits: Limits = field(default_factory=Limits)
    disposable: bool = False
    ttl: float | None = None
    """Seconds for which the files must outlive the link. None removes them with it."""
    state: Mapping[str, str] | None = None
    """An earlier link's `Place.state`. Reconnect to those files, or raise `SandboxLost`."""
    attaching: bool = False
    """`state` came from a ref, so the files may have expired or be in use by another client."""
    denies: tuple[PathRule, ...] = ()
    """Compiled for the host's workspace, for a provider that can mount only at creation."""
    unenforced: frozenset[Protection] = frozenset()
    """For such a provider: the protections that `policy.unenforced` waives."""
    writable: tuple[str, ...] | None = None
    """For such a provider: `allow.write`, absolute or relative. None is the whole workspace."""
    workspace_alias: str | None = None
    """The workspace's path as configured, if it passes through a symlink."""
    repository_prefix: str = ""
    """The workspace's relative path in a repository that contains it. A copy keeps that path."""
    cache_key: str | None = None
    """Equal only for sandboxes that may reuse each other's copy. None disables the cache."""


@dataclass(frozen=True, slots=True)
class CopyVolume:
    """A directory that the provider dedicates to the private copy."""

    path: str
    link_path: str | None = None
    """Where the worker puts a symlink to the workspace."""
    is_cached: bool = False
    """The provider keeps the directory for later sandboxes with the same `Launch.cache_key`."""


@dataclass(frozen=True, slots=True)
class Place:
    """What a provider knows of the target that it reached."""

    directory: str | None = None
    """The workspace in the target. If None, the worker makes an empty one."""
    shared: bool = False
    """`directory` is the host's workspace itself, so nothing needs copying."""
    repository: tuple[str, ...] = ()
    """A linked worktree's git directories, if the provider mounted them. They name the workspace
    by its path on the host, so the worker cannot tell that they belong to it."""
    git_code: tuple[str, ...] = ()
    """The paths in a shared workspace from which the host's git loads code, as target paths."""
    user: str | None = None
    """The user that compartments run as if the worker starts as root: a name, "uid" or
    "uid:gid". If None, the workspace's owner."""
    container: bool = False
    """The target is dedicated to the sandbox: all of it is readable, and its env is inherited."""
    enforces: frozenset[Protection] = frozenset()
    """What the provider enforces around the worker."""
    scratch: str | None = None
    """The worker's state directory in the target. If None, it uses a temporary directory."""
    env: Mapping[str, str] = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    """How to find this target again. It is stored in refs, so it must contain no secret."""
    identity: str | None = None
    """Equal only for targets that trust each other, such as containers of one image id. The host
    caches the worker's bytecode under it. If None, the target compiles the worker at each start."""
    host_directory: str | None = None
    """The host's workspace, if the worker runs on the host and works on a copy. The copy is
    mounted at this path if the worker has namespaces."""
    copy_volume: CopyVolume | None = None
    """If None, a private copy is in the worker's state directory."""
    masks_by_ownership: bool = False
    """The worker may change the owner of any file but those of a `shared` workspace."""


class Link(Protocol):
    """The worker's stdin and stdout. One task sends and one receives."""

    @property
    def place(self) -> Place: ...

    def send_nowait(self, data: bytes) -> int:
        """Send what fits without blocking, and return the byte count. Returning 0 is valid."""

    async def send(self, data: bytes) -> None:
        """Raises OSError if the link is lost."""

    async def receive(self) -> bytes:
        """Return the next bytes of the worker's stdout, or b"" once the link has ended."""

    async def diagnose(self) -> str:
        """Return why the link ended: the end of the worker's stderr, or the transport's error."""

    async def aclose(self) -> None:
        """Close the link. It must be idempotent, and return promptly even after a stall."""


class Provider(Protocol):
    async def connect(self, launch: Launch) -> Link:
        """Start the worker.

        Raises:
            ProviderError: with the cause and the remedy.
            SandboxLost: `launch.state` names files that are gone.
            SandboxInUse: `launch.attaching`, and another client holds them.
            CannotEnforce: a limit or a mask cannot be applied.
        """


@dataclass(frozen=True, slots=True)
class Remains:
    """A sandbox that exists in a target."""

    id: str
    state: Mapping[str, str]
    attached: bool
    expires: float | None


@runtime_checkable
class Keeper(Protocol):
    """A provider that creates a resource for each sandbox, such as a container."""

    async def release(self, launch: Launch) -> None:
        """Release the sandbox's resource. `launch` selects one of three cases:

        - `launch.attaching`: another client holds the files. Leave them unchanged.
        - `launch.ttl` is set: keep the files for that many seconds. For a container, this is
          called before the link closes, while the files still exist.
        - Otherwise: remove the files. This is called after the link closes.
        """

    async def sandboxes(self) -> list[Remains]:
        """Return the sandboxes that seamkit created, and no other resource."""

"""The facts about an open sandbox that every part of the worker reads."""

from __future__ import annotations

from seamkit.providers.worker.isolation.copy_mounts import CopyMounts
from seamkit.providers.worker.masks.ownership import OwnershipMasker
from seamkit.providers.worker.state_directory import StateDirectory


class WorkerEnvironment:
    """Built while the sandbox opens, and never modified after that."""

    def __init__(
        self,
        *,
        is_container: bool,
        is_disposable: bool,
        unenforced: list[str],
        owner: tuple[int, int],
        groups: list[int],
        user_name: str,
        home: str,
        workspace: str,
        workspace_alias: str | None,
        state_directory: StateDirectory,
    ) -> None:
        self.is_container = is_container
        self.is_disposable = is_disposable
        self.unenforced = unenforced
        """The protections that `policy.unenforced` waives."""
        self.owner = owner
        """The uid and gid that compartments run as."""
        self.groups = groups
        """The supplementary gids that compartments run with."""
        self.user_name = user_name
        self.home = home
        self.workspace = workspace
        self.workspace_alias = workspace_alias
        """A path that leads to the workspace through symlinks, which compartments get too."""
        self.state_directory = state_directory
        self.ownership: OwnershipMasker | None = None
        """None unless masks can be applied by ownership."""
        self.copy_mounts: CopyMounts | None = None
        """None unless the workspace is a copy that is mounted at the host's path."""
        self.cache_directory: str | None = None
        """The directory of the cached copies, which no compartment may read."""

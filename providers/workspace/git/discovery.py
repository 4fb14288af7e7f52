"""Finds the host's repositories that a workspace has or is a part of. Every function blocks."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from seamkit.providers.portable.git.repository import (
    find_common_directory,
    find_git_directory,
)
from seamkit.providers.portable.git.tracked import find_repository_root
from seamkit.providers.portable.paths import is_within


@dataclass(frozen=True, slots=True)
class HostRepository:
    path: str
    """The working tree, relative to the workspace: "", "lib" or "../.."."""
    working_tree: str
    gitdir: str
    common_directory: str
    prefix: str = ""
    """If the workspace is a subdirectory of the working tree, its path there: "apps/web/"."""

    @classmethod
    def load(cls, workspace: str, path: str) -> Self | None:
        """Return the repository at `path`, or None if there is none. `workspace` is a real path."""
        working_tree = os.path.normpath(os.path.join(workspace, path))
        if os.path.realpath(working_tree) != working_tree:  # A sandbox can create a symlink.
            return None
        gitdir = find_git_directory(working_tree)
        if not gitdir or not os.path.isfile(f"{gitdir}/HEAD"):
            return None
        gitdir = os.path.realpath(gitdir)
        is_enclosing = not is_within(working_tree, workspace)
        return cls(
            path=path,
            working_tree=working_tree,
            gitdir=gitdir,
            common_directory=find_common_directory(gitdir),
            prefix=f"{os.path.relpath(workspace, working_tree)}/" if is_enclosing else "",
        )

    @property
    def workspace(self) -> str:
        """The absolute path of the workspace on the host."""
        relative_path = self.prefix or os.path.relpath("/", f"/{self.path}")
        return os.path.normpath(os.path.join(self.working_tree, relative_path))

    @property
    def dot_git_path(self) -> str:
        """Relative to the workspace."""
        return os.path.join(self.path, ".git")

    def get_workspace_path(self, name: str) -> str | None:
        """Return the path in the workspace of the index entry `name`, or None if it is outside."""
        if self.prefix:
            return name[len(self.prefix) :] if name.startswith(self.prefix) else None
        return f"{self.path}/{name}" if self.path else name

    def find_unsynced_names(
        self, names: Iterable[str], is_synced: Callable[[str], bool]
    ) -> list[str]:
        """Return the index entries whose files are absent from the copy, but were not deleted.

        They must be marked skip-worktree, or git in the sandbox would treat them as deleted.
        """
        return [
            name
            for name in names
            if (path := self.get_workspace_path(name)) is None
            or (not is_synced(path) and os.path.lexists(f"{self.working_tree}/{name}"))
        ]


def find_workspace_prefix(workspace: str) -> str:
    """Return the path of `workspace` in an enclosing repository, such as "apps/web", or ""."""
    root = find_repository_root(workspace)
    return "" if root == workspace else os.path.relpath(workspace, root)

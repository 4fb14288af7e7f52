"""Notices: messages that the worker sends without a request. The `kind` field is the tag.

A `path` of type `str` is for display: it is relative to the workspace if it lies inside it.
"""

from __future__ import annotations

import sys

from seamkit.providers.portable.protocol.base import TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal


class ExemptPathsNotice(TypedDict):
    """The complete set of paths that match a deny rule and are exempt from it."""

    kind: Literal["exempt_paths"]
    paths: list[str]


MAX_CHANGED_PATH_COUNT = 2000


class WorkspaceChangedNotice(TypedDict):
    """What may have changed in a copied workspace since the previous such notice."""

    kind: Literal["workspace_changed"]
    entries: list[str]
    subtrees: list[str]
    """As in `ChangeSet`. Together with `entries`, at most `MAX_CHANGED_PATH_COUNT` paths."""
    has_git_changes: bool
    working_trees: list[str]
    """The directories whose `.git` may have changed."""
    path_count: int
    """How many paths changed, including those in new directories."""
    has_unwatched_subtrees: bool


class GrantCreationFailedNotice(TypedDict):
    """A path that is granted for writing does not exist and cannot be created."""

    kind: Literal["grant_creation_failed"]
    path: str
    error: str


class GrantReplacedNotice(TypedDict):
    """A granted path was replaced, and running jobs keep the compartment on the old inode."""

    kind: Literal["grant_replaced"]


class NewMatchNotice(TypedDict):
    """A path that matches `rule` appeared after the sandbox opened, and is masked."""

    kind: Literal["new_match"]
    path: str
    rule: str


class MaskFailedNotice(TypedDict):
    kind: Literal["mask_failed"]
    path: str
    error: str


# Python 3.8 cannot evaluate the union. Only the host's decoder needs it at run time.
if TYPE_CHECKING or sys.version_info >= (3, 10):
    UserNotice = GrantCreationFailedNotice | GrantReplacedNotice | NewMatchNotice | MaskFailedNotice
    """A notice that the host shows to the user."""

    Notice = ExemptPathsNotice | WorkspaceChangedNotice | UserNotice


def escape_unprintable(text: str) -> str:
    """Escape control characters: the sandbox chooses file names, and notices reach a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

"""The supervisor's operations for watching a copied workspace."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Empty, Operation, TypedDict


class WatchWorkspaceRequest(TypedDict):
    excluded_paths: list[str]
    """The directories that are not synchronized, relative to the workspace."""
    git_directories: list[str]
    """Absolute paths. Those outside the workspace are watched in addition to it."""


class WatchWorkspaceReply(TypedDict):
    has_unwatched_subtrees: bool
    """Some changes cause no event, so they are reported only on request."""


WATCH_WORKSPACE = Operation("watch_workspace", WatchWorkspaceRequest, WatchWorkspaceReply)
"""Send a `WorkspaceChangedNotice` for the changes that follow, until the worker exits."""

REPORT_CHANGES = Operation("report_changes", Empty, Empty)
"""Send the notice for every change so far, and then reply."""

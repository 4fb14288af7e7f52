"""The parts of a tree that may have changed."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

ROOT = ""
"""As a subtree: the whole tree, as after an event overflow or where events are unavailable."""


class ChangeSet:
    """Paths are relative to the tree's root. A path may be listed although it did not change."""

    def __init__(self, entries: Iterable[str] = (), subtrees: Iterable[str] = ()) -> None:
        self.entries = set(entries)
        """Paths that were created, modified or removed. Says nothing about their descendants."""
        self.subtrees = set(subtrees)
        """Paths that must be compared recursively, such as a new or renamed directory."""

    def __bool__(self) -> bool:
        return bool(self.entries or self.subtrees)

    def update(self, other: ChangeSet) -> None:
        self.entries |= other.entries
        self.subtrees |= other.subtrees

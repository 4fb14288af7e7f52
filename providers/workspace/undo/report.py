"""The result of an undo."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class UndoReport:
    """Paths are relative to the workspace."""

    id: str
    """The sandbox, undo or restore whose changes were reverted."""
    undo_id: str | None = None
    """`seamkit undo` with this id reverts the undo. None if the undo changed nothing."""
    restored: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    git: list[str] = field(default_factory=list)
    """The restored git state, such as ".git/HEAD", ".git/refs/heads/main", ".git/index/a.py"."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each path or item of git state that was not restored."""

"""The result of a sync."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Conflict:
    """A path that changed in both replicas. The host's version is kept."""

    path: str
    saved: Path | None
    """The host file with the sandbox's version. None if that was a deletion or a directory."""


@dataclass(slots=True)
class SyncReport:
    """Paths are relative to the workspace. `sent` and `received` include deleted paths."""

    sent: list[str] = field(default_factory=list)
    received: list[str] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each change that was not transferred."""
    held: dict[str, Path | None] = field(default_factory=dict)
    """For each change that a rule holds for review, the host file with the sandbox's version.
    None if the change is a deletion or a directory."""
    refs: list[str] = field(default_factory=list)
    """The refs in the host's repository that were updated to the sandbox's commits."""
    bundles: dict[str, Path] = field(default_factory=dict)
    """For each repository that exists only in the sandbox, the git bundle with its commits."""

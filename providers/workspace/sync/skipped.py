"""The paths that one direction of the sync does not transfer."""

from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.workspace.report import SyncReport


class SkippedPaths:
    """Reports a path once, for as long as it is skipped for the same reason."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self._previous_reasons: dict[str, str] = {}

    def start_examination(self, changes: ChangeSet) -> None:
        """Forget the paths in `changes`, unless `add` is called for them again."""
        paths = self.reasons.keys() & changes.entries
        if subtrees := changes.subtrees:
            paths.update(
                path
                for path in self.reasons
                if ROOT in subtrees or not subtrees.isdisjoint(list_path_prefixes(path))
            )
        self._previous_reasons = {path: self.reasons.pop(path) for path in paths}

    def add(self, path: str, reason: str, report: SyncReport) -> None:
        if reason not in (self.reasons.get(path), self._previous_reasons.get(path)):
            report.skipped[path] = reason
        self.reasons[path] = reason

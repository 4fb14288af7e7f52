"""Changes that a rule holds for review. They are saved on the host, and outlive the sandbox."""

from collections.abc import Mapping
from pathlib import Path

from seamkit.providers.workspace.conflicts import save_conflict_copies
from seamkit.providers.workspace.replica import Replica
from seamkit.providers.workspace.report import SyncReport


class HeldChanges:
    def __init__(self, sandbox: Replica, state_directory: Path) -> None:
        self._sandbox = sandbox
        self._state_directory = state_directory
        self._saved_versions: dict[str, str] = {}

    async def save_changes(self, changes: Mapping[str, str], report: SyncReport) -> None:
        """Save and report each version once."""
        if not changes:
            return
        file_paths = [path for path, version in changes.items() if ":" in version]
        versions = {**changes, **await self._sandbox.read_versions(file_paths)}
        versions = {
            path: version
            for path, version in versions.items()
            if version != self._saved_versions.get(path)
        }
        file_versions = {path: version for path, version in versions.items() if ":" in version}
        for path in sorted(versions.keys() - file_versions.keys()):
            report.held[path] = None
            self._saved_versions[path] = versions[path]
        if file_versions:
            directory, result = await save_conflict_copies(
                self._sandbox, file_versions, self._state_directory
            )
            report.held |= {path: directory / path for path in result.applied_versions}
            self._saved_versions |= result.applied_versions

"""Detects changes to plugin code that no mask protects, so that it is not started again."""

import os
from collections.abc import Sequence
from pathlib import Path

from seamkit.capabilities.errors import ConfigError


class CodeFingerprint:
    def __init__(self) -> None:
        self._paths: Sequence[Path] = ()
        self._stat_signatures: dict[Path, tuple[int, int]] = {}

    def record_paths(self, paths: Sequence[Path]) -> None:
        self._paths, self._stat_signatures = paths, _read_stat_signatures(paths)

    def require_unchanged(self) -> None:
        if changes := _read_stat_signatures(self._paths).items() ^ self._stat_signatures.items():
            path, _ = max(changes)
            raise ConfigError(
                f"{path} has changed since its plugin was loaded, possibly by a sandboxed command. "
                "If you made the change, unload the plugin and load it again."
            )


def _read_stat_signatures(roots: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    """Map each path under `roots` to its inode and its ctime, which a process cannot set."""
    signatures = {}
    for root in filter(os.path.lexists, roots):
        for path in (root, *root.rglob("*")):
            status = path.lstat()
            signatures[path] = (status.st_ino, status.st_ctime_ns)
    return signatures

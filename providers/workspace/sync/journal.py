"""The base versions, stored on the host so that another process can resume the sync.

The file is a header followed by one JSON line per update. A transfer is recorded before it starts,
so that after an interruption the journal lists the paths whose state must be checked.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION
from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.portable.fs.regular_files import write_all
from seamkit.providers.portable.json_lines import InvalidLine, decode_line, encode_line
from seamkit.providers.workspace.formats import decode_state, encode_state

MIN_COMPACTION_ROW_COUNT = 2000
"""The file is compacted when its updates have more rows than this, and than the base versions."""


class _Update(TypedDict):
    """One line of the file. `base` is merged into the state, and any other key replaces a value."""

    pending: Mapping[str, str]
    destination: NotRequired[str]
    base: NotRequired[Mapping[str, str]]
    inode: NotRequired[int]
    found: NotRequired[dict[str, str]]


class SyncJournal:
    """Every method blocks."""

    def __init__(self, path: Path, host_root: str) -> None:
        self.base_versions: dict[str, str] = {}
        """The last version of each path that both replicas had. It is updated in place."""
        self.pending_versions: dict[str, str] = {}
        """The versions that an unfinished transfer may have written to `pending_destination`."""
        self.pending_destination = ""
        """The `name` of a replica."""
        self.root_inode = 0
        """The inode of the workspace directory in the sandbox."""
        self.initial_signatures: dict[str, str] = {}
        """The stat signatures of the sandbox's preexisting paths that have not been synced."""
        self._path = path
        self._host_root = host_root
        self._appended_row_count = 0
        self._children: dict[str, set[str]] = {}
        """For each directory, its members that have a base version or such a descendant."""

    @property
    def is_compaction_due(self) -> bool:
        """Whether the next `record_synced` rewrites the whole file."""
        return self._appended_row_count > max(MIN_COMPACTION_ROW_COUNT, 2 * len(self.base_versions))

    def list_descendants(self, directory: str) -> list[str]:
        """Return the paths below `directory` that have a base version."""
        paths = list(self._children.get(directory, ()))
        for path in paths:
            if path in self._children:
                paths += self._children[path]
        return [path for path in paths if path in self.base_versions]

    def load(self) -> None:
        """Replay the file if it exists, and then compact it."""
        if self._path.exists():
            header, *lines = self._path.read_bytes().split(b"\n")
            self._validate_header(header)
            for line in lines:
                try:
                    update = decode_line(line)
                except InvalidLine:
                    continue  # A full disk truncated this update.
                self._apply_update(update)
        self._compact_file()

    def record_initial_signatures(self, stat_signatures: Mapping[str, str]) -> None:
        self.initial_signatures = dict(stat_signatures)
        self._compact_file()

    def record_pending(self, destination: str, versions: Mapping[str, str]) -> None:
        """Record that a transfer of `versions` to the replica `destination` is about to start."""
        self._append_update(_Update(destination=destination, pending=versions))

    def record_synced(self, versions: Mapping[str, str]) -> None:
        """Make `versions` the base versions of their paths, and clear the pending transfer."""
        if self.is_compaction_due:
            self._compact_file()
        self._append_update(_Update(base=versions, pending={}, inode=self.root_inode))

    def _validate_header(self, header: bytes) -> None:
        recovery_hint = "Delete it to have every difference saved as a conflict."
        workspace = decode_state(self._path, header, {"workspace": str}, recovery_hint)["workspace"]
        if workspace != self._host_root:
            raise ProviderError(
                f"this sandbox is a copy of {workspace}, not of {self._host_root}. "
                "Attach with the same workspace."
            )

    def _apply_update(self, update: _Update) -> None:
        self.initial_signatures = update.get("found", self.initial_signatures)
        for path, version in update.get("base", {}).items():
            self.initial_signatures.pop(path, None)
            if version == ABSENT_VERSION:
                self.base_versions.pop(path, None)
                self._unlink_path(path)
            else:
                self.base_versions[path] = version
                self._link_path(path)
        self.pending_versions = dict(update["pending"])
        self.pending_destination = update.get("destination", "")
        self.root_inode = update.get("inode", self.root_inode)

    def _link_path(self, path: str) -> None:
        while path:
            parent = path.rpartition("/")[0]
            if parent in self._children:
                self._children[parent].add(path)
                return
            self._children[parent] = {path}
            path = parent

    def _unlink_path(self, path: str) -> None:
        while path and path not in self._children and path not in self.base_versions:
            parent = path.rpartition("/")[0]
            siblings = self._children.get(parent, set())
            siblings.discard(path)
            if siblings:
                return
            self._children.pop(parent, None)
            path = parent

    def _append_update(self, update: _Update) -> None:
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            write_all(fd, _encode_update(update))
        finally:
            os.close(fd)
        self._appended_row_count += 1 + len(update.get("base", ())) + len(update["pending"])
        self._apply_update(update)

    def _compact_file(self) -> None:
        header = encode_state({"workspace": self._host_root})
        snapshot = _Update(
            base=self.base_versions,
            pending=self.pending_versions,
            destination=self.pending_destination,
            inode=self.root_inode,
            found=self.initial_signatures,
        )
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file(str(self._path), [header, _encode_update(snapshot)], 0o600)
        self._appended_row_count = 0


def _encode_update(update: _Update) -> bytes:
    """Put the newline first, so that a truncated update cannot corrupt the next one."""
    return b"\n" + encode_line(update).removesuffix(b"\n")

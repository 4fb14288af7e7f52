"""Extraction without staging, into a copy that no other process uses yet."""

from __future__ import annotations

import errno

from seamkit.providers.portable.archive.extractor import ArchiveExtractor
from seamkit.providers.portable.archive.records import MORE, Record
from seamkit.providers.portable.fs.removal import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class DirectExtractor(ArchiveExtractor):
    """Creates each member under its final name, which only a directory may already have.

    A file with less content than its declared size is dropped.
    """

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._remaining_size = 0

    def remove_trees(self, paths: Iterable[str]) -> None:
        """Remove `paths`, including read-only directories. Raise `OSError` if one remains."""
        for path in paths:
            parent_fd, name = self._root.resolve_parent(path)
            remove_tree(name, dir_fd=parent_fd, force=True)
            if self._root.lstat(path):
                message = "A file of an earlier sandbox cannot be removed"
                raise OSError(errno.EACCES, message, self._root.get_absolute_path(path))

    def _add_record(self, record: Record) -> None:
        super()._add_record(record)
        if record.kind != MORE:
            self._remaining_size = record.size
        self._remaining_size -= len(record.body)

    def _finish_file(self) -> None:
        if self._current_fd is not None:
            super()._finish_file()
            if self._remaining_size:
                self._discard_file()

    def _allocate_staging_path(self, path: str, *, is_directory: bool) -> tuple[str, bool]:
        self._ensure_staging_directory(path.rpartition("/")[0])
        return path, False

    def _commit_changes(self) -> None:
        """Every member is in place, and directories stay writable for later transfers."""

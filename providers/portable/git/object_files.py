"""The immutable files in a git directory: loose objects, packs and Git LFS objects."""

from __future__ import annotations

import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

OBJECTS_DIRECTORY = "objects"
LFS_DIRECTORY = "lfs/objects"
LFS_OBJECT_REGEX = r"([0-9a-f]{2})/([0-9a-f]{2})/\1\2[0-9a-f]{60}"
"""A path in `LFS_DIRECTORY`. The file's name is the SHA-256 of its content."""
GIT_OBJECT_REGEX = r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[\w-]+\.(?:pack|idx|promisor)"
"""A path in `OBJECTS_DIRECTORY`."""


def list_object_files(directory: str, path_regex: str) -> Iterator[str]:
    """Yield the relative paths that match `path_regex`. No symlink in `directory` is followed."""
    pattern = re.compile(path_regex)
    for parent, _, names in os.walk(directory):
        prefix = f"{parent}/"[len(directory) + 1 :]
        yield from (prefix + name for name in names if pattern.fullmatch(prefix + name))

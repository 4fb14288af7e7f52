"""The kernel grants an inode, not a name, so an allowed path must exist and keep its inode."""

from __future__ import annotations

import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable


def looks_like_file(configured_path: str) -> bool:
    """Return True for `report.md`, and False for `out`, `.cache`, `v1.2`, `conf.d` or `a.old/`."""
    return bool(re.search(r"[^/]\.(?!d$)[A-Za-z]\w*$", configured_path))


def create_if_missing(path: str, owner: tuple[int, int], *, is_file: bool = False) -> None:
    """Create `path` empty, with its parents, unless it exists or passes through a symlink."""
    if os.path.lexists(path) or os.path.realpath(path) != path:
        return
    create_if_missing(os.path.dirname(path), owner)
    if is_file:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
    else:
        os.mkdir(path)
    if not os.geteuid():
        os.lchown(path, *owner)


def get_inodes(paths: Iterable[str]) -> dict[str, int | None]:
    """Return the inode number of each path, or None if it is missing."""
    inodes: dict[str, int | None] = {}
    for path in paths:
        try:
            inodes[path] = os.lstat(path).st_ino
        except OSError:
            inodes[path] = None
    return inodes

"""The sandbox's `core.excludesFile`, with the user's patterns and the untracked hidden files."""

from __future__ import annotations

import os
import re

from seamkit.providers.portable.git.repository import find_repository
from seamkit.providers.portable.paths import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def write_excludes_file(
    file_path: str, user_patterns: str, hidden_paths: Iterable[str], workspace: str
) -> None:
    """Overwrite the file in place, because compartments may have it mounted."""
    lines = sorted({_format_pattern(path, workspace) for path in hidden_paths})
    content = os.fsencode(user_patterns + "\n" + "".join(lines))
    fd = os.open(file_path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW)
    try:
        os.fchmod(fd, 0o644)
        os.write(fd, content)
        os.ftruncate(fd, len(content))
    finally:
        os.close(fd)


def _format_pattern(path: str, workspace: str) -> str:
    """Git anchors a pattern at the root of the current working tree."""
    repository = find_repository(os.path.dirname(path))
    worktree = repository.worktree if repository else workspace
    if path == worktree or not is_within(path, worktree):
        return ""
    escaped = re.sub(r"([\\*?\[ ])", r"\\\1", os.path.relpath(path, worktree))
    return "/" + re.sub("[\r\n]", "?", escaped) + "\n"

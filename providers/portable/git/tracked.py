"""The paths in git's index. Git ignores none of them, whatever .gitignore says."""

from __future__ import annotations

import os
from functools import lru_cache

from seamkit.providers.portable.git.index import MAX_INDEX_SIZE, InvalidIndexError, read_names
from seamkit.providers.portable.git.repository import find_repository


def read_tracked_paths(workspace: str) -> frozenset[str]:
    """Return the tracked paths and their parent directories, relative to `workspace`.

    The result is empty if there is no valid index.
    """
    repository = find_repository(workspace)
    if repository is None:
        return frozenset()
    try:
        signature = get_index_signature(repository.git_directory)
    except OSError:
        return frozenset()
    prefix = os.path.join(workspace, "")[len(os.path.join(repository.worktree, "")) :]
    return _load_paths(repository.git_directory, prefix, signature)


def find_repository_root(workspace: str) -> str:
    """Return the working tree that `workspace` is a subdirectory of, or else `workspace`.

    A repository counts only if it tracks files in `workspace` and has the same owner.
    """
    repository = find_repository(workspace)
    if repository is None or repository.worktree == workspace or not read_tracked_paths(workspace):
        return workspace
    has_same_owner = os.stat(repository.git_directory).st_uid == os.stat(workspace).st_uid
    return repository.worktree if has_same_owner else workspace


def get_index_signature(git_directory: str) -> tuple[int, ...]:
    """Return a value that changes whenever the index is written, or raise `OSError`."""
    status = os.lstat(f"{git_directory}/index")
    return status.st_ino, status.st_ctime_ns, status.st_size


@lru_cache(maxsize=8)
def _load_paths(git_directory: str, prefix: str, signature: tuple[int, ...]) -> frozenset[str]:
    """`signature` is only a part of the cache key."""
    try:
        joined_names = b"\0".join(read_names(git_directory)) + b"\0"
    except InvalidIndexError:
        return frozenset()
    # Decoding all names at once is faster. A sparse directory's name ends in "/".
    names = os.fsdecode(joined_names.replace(b"/\0", b"\0")).split("\0")
    if prefix:
        names = [name[len(prefix) :] for name in names if name.startswith(prefix)]
    paths = set(names)
    total_size = 0
    for directory in {path.rpartition("/")[0] for path in names}:
        while directory and directory not in paths:
            paths.add(directory)
            total_size += len(directory)
            directory = directory.rpartition("/")[0]
        if total_size > MAX_INDEX_SIZE:  # The parents of a name are quadratic in its length.
            return frozenset()
    paths.discard("")
    return frozenset(paths)

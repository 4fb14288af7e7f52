"""Selects the directories that a local sandbox uses in place, because copying them is too slow."""

import os
from collections import Counter
from collections.abc import Collection, Iterable

from seamkit.providers.portable.git.repository import find_repository
from seamkit.providers.portable.git.tracked import read_tracked_paths
from seamkit.providers.portable.paths import is_within, is_within_any

MAX_COPIED_DIRECTORY_SIZE = 1 << 30


def find_large_directories(
    host_root: str, file_sizes: Iterable[tuple[str, int]], repositories: Collection[str]
) -> list[str]:
    """Return the outermost untracked directories over `MAX_COPIED_DIRECTORY_SIZE`.

    It uses the results of a scan, and walks no directory. All paths are relative to `host_root`.

    Args:
        file_sizes: The path and the size of each entry that would be copied.
        repositories: The directories that contain a `.git`.
    """
    selected_paths: list[str] = []
    for path, size in sorted(_sum_directory_sizes(file_sizes).items()):
        if (
            size > MAX_COPIED_DIRECTORY_SIZE
            and not is_within_any(path, selected_paths)
            and not any(is_within(repository, path) for repository in repositories)
            and _is_untracked(f"{host_root}/{path}")
        ):
            selected_paths.append(path)
    return selected_paths


def _sum_directory_sizes(file_sizes: Iterable[tuple[str, int]]) -> Counter[str]:
    direct_sizes: Counter[str] = Counter()
    for path, size in file_sizes:
        direct_sizes[path.rpartition("/")[0]] += size
    total_sizes: Counter[str] = Counter()
    if direct_sizes.total() > MAX_COPIED_DIRECTORY_SIZE:
        for directory, size in direct_sizes.items():
            while directory:
                total_sizes[directory] += size
                directory = directory.rpartition("/")[0]
    return total_sizes


def _is_untracked(directory: str) -> bool:
    repository = find_repository(directory)
    if repository is None or not os.path.exists(f"{repository.git_directory}/index"):
        return True
    # An index that cannot be parsed has no paths, and shows nothing to be untracked.
    tracked_paths = read_tracked_paths(repository.worktree)
    relative_path = os.path.relpath(directory, repository.worktree)
    return bool(tracked_paths) and relative_path not in tracked_paths

"""Functions on absolute POSIX paths."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Iterator

_MAX_SYMLINK_DEPTH = 40  # The kernel's limit.


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is below it. Symlinks are not resolved."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def is_within_any(path: str, directories: Iterable[str]) -> bool:
    return any(is_within(path, directory) for directory in directories)


def add_trailing_slash(directory: str) -> str:
    """Return `directory` with exactly one "/" at its end."""
    return directory.rstrip("/") + "/"


def iterate_parents(path: str) -> Iterator[str]:
    """Yield each parent directory of `path`, from the nearest to "/"."""
    while path != "/":
        path = os.path.dirname(path)
        yield path


def iterate_symlinks(path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the path and the target of each symlink that the resolution of `path` follows."""
    parent = "/"
    components = path.split("/")
    for index, component in enumerate(components):
        if component in ("", "."):
            continue
        prefix = (
            os.path.dirname(parent) if component == ".." else add_trailing_slash(parent) + component
        )
        if os.path.islink(prefix) and depth < _MAX_SYMLINK_DEPTH:
            target = os.readlink(prefix)
            yield prefix, target
            yield from iterate_symlinks(
                os.path.join(parent, target, *components[index + 1 :]), depth + 1
            )
            return
        parent = prefix


def list_paths_excluding(excluded: Collection[str], directory: str = "/") -> list[str]:
    """Return the smallest list of paths that covers `directory` without the `excluded` paths."""
    if directory in excluded:
        return []
    if not any(is_within(path, directory) for path in excluded):
        return [directory]
    names = os.listdir(directory) if os.access(directory, os.R_OK) else []
    children = [os.path.join(directory, name) for name in sorted(names)]
    return [path for child in children for path in list_paths_excluding(excluded, child)]

"""Lexical operations on absolute POSIX paths. No I/O, since a path may be another machine's."""

import posixpath
from collections.abc import Iterable

from seamkit.providers.portable.paths import is_within, is_within_any


def get_outermost_paths(paths: Iterable[str]) -> tuple[str, ...]:
    """Return, sorted, the paths that do not lie below another of `paths`."""
    roots: list[str] = []
    for path in sorted(set(paths)):
        if not is_within_any(path, roots):
            roots.append(path)
    return tuple(roots)


def intersect_roots(requested_roots: Iterable[str], allowed_roots: Iterable[str]) -> list[str]:
    """Return the roots of the trees that are both requested and allowed."""
    return [
        max(requested, allowed, key=len)
        for allowed in allowed_roots
        for requested in requested_roots
        if is_within(requested, allowed) or is_within(allowed, requested)
    ]


def get_absolute_path(path: str, directory: str, home: str) -> str:
    """Return `path` normalized, with `~` expanded to `home`, and joined to `directory`."""
    if path == "~" or path.startswith("~/"):
        path = home + path[1:]
    return "/" + posixpath.normpath(posixpath.join(directory, path)).lstrip("/")


def get_display_path(path: str, workspace: str) -> str:
    """Return `path` relative to `workspace` if it lies there, and otherwise unchanged."""
    return posixpath.relpath(path, workspace) if is_within(path, workspace) else path


def split_components(path: str) -> tuple[str, ...]:
    return tuple(component for component in path.split("/") if component not in ("", "."))

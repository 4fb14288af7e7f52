"""Walking a tree in sorted order, parents first, without following symlinks."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from seamkit.providers.portable.git.gitignore import IgnoreRules


def walk_tree(
    root: str,
    *,
    is_hidden: Callable[[str], bool],
    on_skipped: Callable[[str], object],
    ignore_rules: IgnoreRules | None = None,
    on_ignored: Callable[[str], object] | None = None,
    include_filter: Callable[[str], bool] | None = None,
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the path and the entry of everything below the real directory `root`.

    Yielded paths and callback arguments are absolute, and a directory's path ends in "/".

    Args:
        is_hidden: returns whether a rule hides a path, which is then not yielded or entered.
        on_skipped: called with each hidden path and each directory that cannot be read.
        ignore_rules: the gitignore rules that `root` inherits, if ignored paths are omitted.
        on_ignored: called with each path that `ignore_rules` omits.
        include_filter: if it returns False, the path and its subtree are silently omitted.
    """
    stack = [_scan_directory(root, ignore_rules)]
    while stack:
        entries, rules = stack[-1]
        for path, entry in entries:
            is_directory = path[-1] == "/"
            if include_filter and not include_filter(path):
                continue
            if rules and rules.match(entry.path, is_directory):
                if on_ignored:
                    on_ignored(path)
                continue
            if is_hidden(path):
                on_skipped(path)
                continue
            yield path, entry
            if is_directory:
                try:
                    stack.append(_scan_directory(entry.path, rules))
                    break
                except FileNotFoundError:
                    pass
                except OSError:
                    on_skipped(path)
        else:
            stack.pop()


def _scan_directory(
    directory: str, rules: IgnoreRules | None
) -> tuple[Iterator[tuple[str, os.DirEntry[str]]], IgnoreRules | None]:
    with os.scandir(directory) as scan:
        entries = {
            entry.path + "/" if entry.is_dir(follow_symlinks=False) else entry.path: entry
            for entry in scan
        }
    if rules:
        rules = rules.enter_directory(directory, [entry.name for entry in entries.values()])
    return iter(sorted(entries.items())), rules

"""The handlers of `glob` and `grep`."""

from __future__ import annotations

import os
import re
from contextlib import closing
from itertools import islice

from seamkit.providers.portable.fs.regular_files import open_regular
from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.git.gitignore import IgnoreRules
from seamkit.providers.portable.paths import add_trailing_slash
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages.files import (
    GLOB,
    GREP,
    MAX_SKIPPED_PATHS,
    GlobBatch,
    GlobRequest,
    GrepRequest,
    PathPattern,
)
from seamkit.providers.worker.calls import CallContext, handles
from seamkit.providers.worker.operations.files.line_matcher import LineMatcher
from seamkit.providers.worker.operations.files.parallel_search import search_in_parallel
from seamkit.providers.worker.operations.files.resolution import resolve_path
from seamkit.providers.worker.operations.files.result_stream import BATCH_SIZE, ResultStream

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_GIT_SUFFIXES = ("/.git/", "/.git")


@handles(GLOB)
def find_paths(call: CallContext, request: GlobRequest) -> Empty:
    root = resolve_path(request["path"])
    skipped = _SkippedPaths()
    with ResultStream(call, request["timeout"]) as stream:
        paths = (
            path for path, _ in _walk_search_root(call, root, request, skipped) if path[-1] != "/"
        )
        is_last = False
        while not is_last:
            batch = GlobBatch(paths=list(islice(paths, BATCH_SIZE)), skipped_paths=skipped.drain())
            is_last = len(batch["paths"]) < BATCH_SIZE
            if batch["paths"] or batch["skipped_paths"]:
                stream.send_batch(batch, is_last=is_last)
    return Empty()


@handles(GREP)
def find_lines(call: CallContext, request: GrepRequest) -> Empty:
    root = resolve_path(request["path"])
    skipped = _SkippedPaths()
    with ResultStream(call, request["timeout"]) as stream:
        root_is_directory = os.path.isdir(root)
        if not root_is_directory:
            os.close(open_regular(root)[0])  # An unreadable root is an error, not a skipped path.
            paths = iter([root])
        elif call.is_read_denied(root + "/"):
            paths = iter(())
        else:
            entries = _walk_search_root(call, root, request, skipped)
            paths = (path for path, entry in entries if entry.is_file(follow_symlinks=False))
        matcher = LineMatcher(request["line_pattern"], root_is_directory=root_is_directory)
        must_report_directory = root_is_directory
        with closing(search_in_parallel(paths, matcher, request["timeout"])) as chunks:
            for chunk in chunks:
                if skipped_paths := skipped.drain():
                    stream.send_batch(matcher.create_batch(skipped_paths))
                stream.send_encoded(chunk)
                must_report_directory = False
        if (skipped_paths := skipped.drain()) or must_report_directory:
            stream.send_batch(matcher.create_batch(skipped_paths), is_last=True)
    return Empty()


class _SkippedPaths:
    """The paths that the walk has skipped since the last batch."""

    def __init__(self) -> None:
        self._paths: list[str] = []

    def add(self, path: str) -> None:
        if len(self._paths) < MAX_SKIPPED_PATHS:
            self._paths.append(path)

    def drain(self) -> list[str]:
        paths, self._paths = self._paths, []
        return paths


def _walk_search_root(
    call: CallContext, root: str, request: GlobRequest | GrepRequest, skipped: _SkippedPaths
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    pattern = request["path_pattern"]
    return walk_tree(
        root,
        is_hidden=call.is_read_denied,
        on_skipped=skipped.add,
        ignore_rules=None
        if request["include_ignored"]
        else IgnoreRules.load_inherited(root, call.workspace),
        include_filter=build_path_filter(root, pattern) if pattern else _is_not_git_directory,
    )


def _is_not_git_directory(path: str) -> bool:
    return not path.endswith(_GIT_SUFFIXES)


def build_path_filter(root: str, pattern: PathPattern) -> Callable[[str], bool]:
    """Return a filter for the files that `pattern` selects and the directories that may hold one.

    The filter takes absolute paths below `root`. A directory's path ends in "/".
    """
    fullmatch = re.compile(pattern["regex"]).fullmatch
    matches_basename, is_negated = pattern["matches_basename"], pattern["is_negated"]
    prefix, max_depth = pattern["prefix"], pattern["max_depth"]
    root_length = len(add_trailing_slash(root))

    def is_file_included(path: str) -> bool:
        start = path.rfind("/") + 1 if matches_basename else root_length
        return (fullmatch(path[start:]) is None) is is_negated

    def is_directory_included(path: str) -> bool:
        if is_negated:
            return is_file_included(path[:-1])
        relative_path = path[root_length:]
        if max_depth is not None and relative_path.count("/") >= max_depth:
            return False
        return relative_path.startswith(prefix) or prefix.startswith(relative_path)

    def is_included(path: str) -> bool:
        is_selected = is_directory_included(path) if path[-1] == "/" else is_file_included(path)
        return is_selected and not path.endswith(_GIT_SUFFIXES)

    return is_included

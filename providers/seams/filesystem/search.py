"""`glob` and `grep`: the worker streams its results, and the guards filter them.

The limit is applied after the guards, so that `truncated` reveals nothing about denied files.
"""

import errno
from collections.abc import Iterable

from seamkit.capabilities.errors import create_file_error
from seamkit.capabilities.fs import Match, ResultList
from seamkit.providers.client.decoding import MAX_PATH_LENGTH, ProtocolError
from seamkit.providers.portable.paths import add_trailing_slash
from seamkit.providers.portable.protocol.messages.files import (
    GLOB,
    GREP,
    MAX_SKIPPED_PATHS,
    GlobBatch,
    GlobRequest,
    GrepBatch,
    GrepRequest,
)
from seamkit.providers.seams.filesystem.authorization import PathAuthorizer
from seamkit.providers.seams.filesystem.batches import require_equal_lengths, stream_batches


async def find_paths(
    authorizer: PathAuthorizer, request: GlobRequest, limit: int
) -> ResultList[str]:
    compartment = authorizer.compartment
    results: _SearchResults[str] = _SearchResults(
        request["path"]["authorized"], compartment.layout.workspace
    )
    async with stream_batches(compartment, GLOB, request, GlobBatch) as batches:
        async for batch in batches:
            results.add_skipped(batch["skipped_paths"])
            for path in batch["paths"]:
                display_path = results.validate_and_format(path)
                if not await authorizer.is_allowed("read", path):
                    results.add_skipped([path])
                elif len(results.items) == limit:
                    return results.finish(truncated=True)
                else:
                    results.items.append(display_path)
    return results.finish(truncated=False)


async def find_lines(
    authorizer: PathAuthorizer, request: GrepRequest, limit: int
) -> ResultList[Match]:
    """Raise `IsADirectory` if the root is a directory that is not authorized as one."""
    compartment, root = authorizer.compartment, request["path"]["authorized"]
    results: _SearchResults[Match] = _SearchResults(root, compartment.layout.workspace)
    is_root_authorized = is_file_allowed = False
    previous_path, display_path = None, ""
    async with stream_batches(compartment, GREP, request, GrepBatch) as batches:
        async for batch in batches:
            if batch["root_is_directory"] and not is_root_authorized:
                if not await authorizer.is_allowed("read", root + "/"):
                    raise create_file_error(errno.EISDIR, "A rule covers the directory", root)
                is_root_authorized = True
            results.add_skipped(batch["skipped_paths"])
            columns = batch["paths"], batch["line_numbers"], batch["lines"]
            require_equal_lengths(*columns)
            for path, line_number, line in zip(*columns, strict=True):
                if path != previous_path:
                    previous_path, display_path = path, results.validate_and_format(path)
                    is_file_allowed = await authorizer.is_allowed("read", path)
                if not is_file_allowed:
                    continue  # Reporting the file as skipped would reveal that it matched.
                if len(results.items) == limit:
                    return results.finish(truncated=True)
                results.items.append(Match(display_path, line_number, line))
    return results.finish(truncated=False)


class _SearchResults[T]:
    def __init__(self, root: str, workspace: str) -> None:
        self.items: ResultList[T] = ResultList()
        self._skipped_paths: set[str] = set()
        self._root, self._root_prefix = root, add_trailing_slash(root)
        self._workspace_prefix = add_trailing_slash(workspace)

    def validate_and_format(self, path: str) -> str:
        """Check a path from the worker. Return it relative to the workspace, if it is inside."""
        is_within_root = path.startswith(self._root_prefix) or path == self._root
        if not is_within_root or "/../" in path + "/" or len(path) > 2 * MAX_PATH_LENGTH:
            raise ProtocolError(path, f"a path within {self._root}")
        return path.removeprefix(self._workspace_prefix)

    def add_skipped(self, paths: Iterable[str]) -> None:
        for display_path in map(self.validate_and_format, paths):
            if len(self._skipped_paths) < MAX_SKIPPED_PATHS:
                self._skipped_paths.add(display_path)

    def finish(self, *, truncated: bool) -> ResultList[T]:
        self.items.truncated = truncated
        self.items.skipped = tuple(sorted(self._skipped_paths))
        return self.items

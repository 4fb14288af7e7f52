"""Reading metadata and listing directories."""

import posixpath
import stat
from operator import attrgetter
from typing import Literal

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.fs import FileInfo, ResultList
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.client.errors import NeedsExecutor
from seamkit.providers.portable.paths import add_trailing_slash
from seamkit.providers.portable.protocol.messages.files import (
    LIST,
    LIST_IN_EXECUTOR,
    STAT,
    EntryBatch,
    PathRequest,
    StatRequest,
)
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath
from seamkit.providers.seams.filesystem.authorization import PathAuthorizer
from seamkit.providers.seams.filesystem.batches import require_equal_lengths, stream_batches

MAX_ENTRIES = 2_000_000
_MAX_MODE = 0o177777
_KINDS_BY_FILE_TYPE: dict[int, Literal["file", "directory", "symlink", "other"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


async def stat_path(
    authorizer: PathAuthorizer, path: AuthorizedPath, follow_symlinks: bool
) -> FileInfo:
    request = StatRequest(path=path, follow_symlinks=follow_symlinks)
    reply = (await authorizer.compartment.call(STAT, request)).value
    directory, name = posixpath.split(path["authorized"])
    return _build_file_info(
        add_trailing_slash(directory), name, reply["mode"], reply["size"], reply["modified_time"]
    )


async def list_directory(authorizer: PathAuthorizer, path: AuthorizedPath) -> ResultList[FileInfo]:
    compartment, request = authorizer.compartment, PathRequest(path=path)
    prefix = add_trailing_slash(path["authorized"])
    entries: ResultList[FileInfo] = ResultList()
    skipped_paths: list[str] = []

    def add_batch(batch: EntryBatch) -> None:
        columns = batch["names"], batch["modes"], batch["sizes"], batch["modified_times"]
        require_equal_lengths(*columns)
        entries.extend([_build_file_info(prefix, *row) for row in zip(*columns, strict=True)])
        skipped_paths.extend([prefix + name for name in batch["skipped_names"]])
        if len(entries) + len(skipped_paths) > MAX_ENTRIES:
            raise InvalidArgument(
                f"{path['authorized']} has more than {MAX_ENTRIES:,} entries. Use glob."
            )

    try:
        add_batch((await compartment.call(LIST, request)).value)
    except NeedsExecutor:
        async with stream_batches(compartment, LIST_IN_EXECUTOR, request, EntryBatch) as batches:
            async for batch in batches:
                add_batch(batch)
    entries.sort(key=attrgetter("name"))
    workspace_prefix = add_trailing_slash(compartment.layout.workspace)
    entries.skipped = tuple(sorted(path.removeprefix(workspace_prefix) for path in skipped_paths))
    return entries


def _build_file_info(
    directory_prefix: str, name: str, mode: int, size: int, modified_time: float
) -> FileInfo:
    if "/" in name or name in (".", ".."):
        raise ProtocolError(name, "a file name")
    if not 0 <= mode <= _MAX_MODE:
        raise ProtocolError(mode, "a file mode")
    kind = _KINDS_BY_FILE_TYPE.get(stat.S_IFMT(mode), "other")
    return FileInfo(name, directory_prefix + name, kind, size, stat.S_IMODE(mode), modified_time)

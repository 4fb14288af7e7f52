"""Creating, removing and moving directory entries.

Every member of a tree is authorized before the tree is removed or moved.
"""

import os
import posixpath
from collections.abc import Awaitable, Callable

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.fs import StrPath
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.portable.paths import is_within
from seamkit.providers.portable.protocol.messages.files import (
    LIST_MEMBERS,
    MKDIR,
    MOVE,
    REMOVE,
    MemberBatch,
    MoveRequest,
    PathRequest,
    RemoveRequest,
    TreeChangeReply,
)
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath
from seamkit.providers.seams.filesystem.authorization import PathAuthorizer
from seamkit.providers.seams.filesystem.batches import stream_batches


async def make_directory(authorizer: PathAuthorizer, path: AuthorizedPath) -> None:
    await authorizer.compartment.call(MKDIR, PathRequest(path=path))


async def remove_path(authorizer: PathAuthorizer, path: AuthorizedPath, recursive: bool) -> None:
    async def authorize_member(suffix: str) -> None:
        await authorizer.authorize_path("write", path["authorized"] + suffix)

    require_removable(authorizer.compartment, path["authorized"])
    request = RemoveRequest(path=path, recursive=recursive, members_authorized=False)
    if (await authorizer.compartment.call(REMOVE, request)).value["status"] == "done":
        return
    if recursive:
        await _authorize_tree(authorizer, path, authorize_member)
    else:
        await authorize_member("/")
    request = RemoveRequest(path=path, recursive=recursive, members_authorized=True)
    _require_done((await authorizer.compartment.call(REMOVE, request)).value)


async def move_path(
    authorizer: PathAuthorizer, source: AuthorizedPath, destination: AuthorizedPath
) -> None:
    async def authorize_member(suffix: str) -> None:
        await authorizer.authorize_path("read", source["authorized"] + suffix)
        await authorizer.authorize_path("write", source["authorized"] + suffix)
        await authorizer.authorize_path("write", destination["authorized"] + suffix)

    require_removable(authorizer.compartment, source["authorized"], destination["authorized"])
    # It may be readable at `destination`.
    await authorizer.authorize_path("read", source["authorized"])
    request = MoveRequest(source=source, destination=destination, members_authorized=False)
    if (await authorizer.compartment.call(MOVE, request)).value["status"] == "done":
        return
    await _authorize_tree(authorizer, source, authorize_member)
    request = MoveRequest(source=source, destination=destination, members_authorized=True)
    _require_done((await authorizer.compartment.call(MOVE, request)).value)


def require_removable(compartment: Compartment, *paths: StrPath) -> None:
    """Raise `InvalidArgument` if a path contains the workspace, or ends in "." or ".."."""
    for path in paths:
        normalized_path = posixpath.normpath(compartment.get_absolute_path(path))
        if is_within(compartment.layout.workspace, normalized_path):
            raise InvalidArgument(
                f"{normalized_path} is or contains the workspace, which cannot be removed, moved "
                "or replaced. Use a path inside the workspace."
            )
        # "link/." is the symlink's target, which the caller rarely intends to remove.
        if posixpath.basename(os.fspath(path).rstrip("/")) in (".", ".."):
            raise InvalidArgument(f"{path} ends in . or ..: use the directory's own name.")


async def _authorize_tree(
    authorizer: PathAuthorizer,
    root: AuthorizedPath,
    authorize_member: Callable[[str], Awaitable[None]],
) -> None:
    """Call `authorize_member` with "/" for `root`, and with the path suffix of each member."""
    await authorize_member("/")
    async with stream_batches(
        authorizer.compartment, LIST_MEMBERS, PathRequest(path=root), MemberBatch
    ) as batches:
        async for batch in batches:
            for suffix in batch["path_suffixes"]:
                if not suffix.startswith("/"):
                    raise ProtocolError(suffix, "a path suffix that starts with /")
                await authorize_member(suffix)


def _require_done(reply: TreeChangeReply) -> None:
    if reply["status"] != "done":
        raise ProtocolError(reply, "the status done")

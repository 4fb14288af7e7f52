"""The worker's side of building a git directory, and of returning its Git LFS objects."""

from __future__ import annotations

import json
import os
import re
import stat
from contextlib import suppress

from seamkit.providers.portable.fs.nofollow import open_nofollow, read_file
from seamkit.providers.portable.fs.regular_files import open_regular, read_chunks, write_all
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.git.index import MAX_INDEX_SIZE, IndexFile, sha1
from seamkit.providers.portable.git.object_files import (
    GIT_OBJECT_REGEX,
    LFS_DIRECTORY,
    LFS_OBJECT_REGEX,
    OBJECTS_DIRECTORY,
    list_object_files,
)
from seamkit.providers.portable.git.repository import find_common_directory, find_git_directory
from seamkit.providers.portable.git.stat_data import update_stat_data
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages.git_export import (
    GIT_FINISH_EXPORT,
    GIT_LIST_LFS_OBJECTS,
    GIT_PREPARE_EXPORT,
    GIT_READ_LFS_OBJECT,
    FinishExportInput,
    FinishExportRequest,
    ListLfsObjectsRequest,
    PrepareExportReply,
    PrepareExportRequest,
    ReadLfsObjectRequest,
)
from seamkit.providers.worker.calls import CallContext, handles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_KEPT_DIRECTORY_REGEX = r"objects(?:/pack|/[0-9a-f]{2})?|lfs|lfs/objects(?:/[0-9a-f]{2}){0,2}"
_KEPT_FILE_REGEX = f"{OBJECTS_DIRECTORY}/(?:{GIT_OBJECT_REGEX})|{LFS_DIRECTORY}/{LFS_OBJECT_REGEX}"


@handles(GIT_PREPARE_EXPORT)
def prepare_export(call: CallContext, request: PrepareExportRequest) -> PrepareExportReply:
    gitdir = request["gitdir"]
    os.close(open_nofollow(os.path.dirname(gitdir)))  # A symlink would redirect the removal.
    if os.path.isdir(gitdir) and not os.path.islink(gitdir):  # It may be a mount point.
        lines = []
        for path in _remove_all_but_objects(gitdir, ""):
            call.poll_frames()
            lines.append(f"{path} {_compute_file_digest(f'{gitdir}/{path}')}\n")
        if lines:
            call.send("".join(lines).encode())
    else:
        remove_tree(gitdir)
    directories = request["search_path"].split(os.pathsep)
    return PrepareExportReply(
        has_git_lfs=any(os.access(f"{directory}/git-lfs", os.X_OK) for directory in directories)
    )


@handles(GIT_FINISH_EXPORT)
def finish_export(call: CallContext, request: FinishExportRequest) -> Empty:
    details: FinishExportInput = json.loads(b"".join(iter(call.receive, b"")))
    for path in details["stale_objects"]:
        remove_tree(f"{request['gitdir']}/{path}")
    if request["index_checksum"]:
        dirty_names = set(map(os.fsencode, details["dirty_names"]))
        with suppress(FileExistsError):  # The index is locked, and git will refresh it.
            _update_index(request, dirty_names)
    return Empty()


@handles(GIT_LIST_LFS_OBJECTS)
def list_lfs_objects(call: CallContext, request: ListLfsObjectsRequest) -> Empty:
    directory = _get_lfs_directory(call, request["repository_path"])
    listing = "".join(f"{path}\n" for path in list_object_files(directory, LFS_OBJECT_REGEX))
    if listing:
        call.send(listing.encode())
    return Empty()


@handles(GIT_READ_LFS_OBJECT)
def read_lfs_object(call: CallContext, request: ReadLfsObjectRequest) -> Empty:
    directory = _get_lfs_directory(call, request["repository_path"])
    fd, _ = open_regular(f"{directory}/{request['object_path']}")
    try:
        for chunk in read_chunks(fd):
            call.poll_frames()
            call.send(chunk)
    finally:
        os.close(fd)
    return Empty()


def _compute_file_digest(path: str) -> str:
    fd, _ = open_regular(path)
    try:
        digest = sha1()
        for chunk in read_chunks(fd):
            digest.update(chunk)
        return str(digest.hexdigest())
    finally:
        os.close(fd)


def _get_lfs_directory(call: CallContext, repository_path: str) -> str:
    working_tree = os.path.normpath(os.path.join(call.workspace, repository_path))
    gitdir = find_git_directory(working_tree) or f"{working_tree}/.git"
    return f"{find_common_directory(gitdir)}/{LFS_DIRECTORY}"


def _remove_all_but_objects(gitdir: str, prefix: str) -> Iterator[str]:
    """Yield the relative path of each object file that is kept, with its default mode."""
    _set_mode(f"{gitdir}/{prefix}", 0o755)
    for name in os.listdir(f"{gitdir}/{prefix}"):
        path = prefix + name
        absolute_path = f"{gitdir}/{path}"
        status = os.lstat(absolute_path)
        is_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if stat.S_ISDIR(status.st_mode) and re.fullmatch(_KEPT_DIRECTORY_REGEX, path):
            yield from _remove_all_but_objects(gitdir, f"{path}/")
        elif is_file and re.fullmatch(_KEPT_FILE_REGEX, path):
            _set_mode(absolute_path, 0o444)
            yield path
        else:
            remove_tree(absolute_path, force=True)
            remove_tree(absolute_path)  # Raises if something remains.


def _set_mode(path: str, mode: int) -> None:
    if stat.S_IMODE(os.lstat(path).st_mode) != mode:
        with suppress(PermissionError):  # Another user owns it, so no command has changed it.
            os.chmod(path, mode)


def _update_index(request: FinishExportRequest, dirty_names: set[bytes]) -> None:
    index_path = f"{request['gitdir']}/index"
    lock_path = f"{index_path}.lock"
    with open(lock_path, "xb", buffering=0) as lock_file:
        try:
            data = read_file(index_path, MAX_INDEX_SIZE) or b""
            if data.endswith(bytes.fromhex(request["index_checksum"])):
                data = _read_stat_data(data, request["working_tree"], dirty_names)
                write_all(lock_file.fileno(), data)
                if not os.geteuid():
                    status = os.stat(index_path)
                    with suppress(OSError):
                        os.fchown(lock_file.fileno(), status.st_uid, status.st_gid)
                os.rename(lock_path, index_path)
                return
        except BaseException:
            os.unlink(lock_path)
            raise
    os.unlink(lock_path)


def _read_stat_data(data: bytes, working_tree: str, dirty_names: set[bytes]) -> bytes:
    working_tree_fd = open_nofollow(working_tree)
    try:
        return update_stat_data(IndexFile(data), working_tree_fd, dirty_names)
    finally:
        os.close(working_tree_fd)

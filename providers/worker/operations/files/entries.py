"""The handlers that create, remove and move directory entries."""

from __future__ import annotations

import errno
import os
import stat

from seamkit.providers.portable.fs.atomic import (
    generate_temporary_path,
    make_directories,
    write_file,
)
from seamkit.providers.portable.fs.regular_files import create_os_error, open_regular, read_chunks
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.files import (
    MKDIR,
    MOVE,
    REMOVE,
    MoveRequest,
    PathRequest,
    RemoveRequest,
    TreeChangeReply,
)
from seamkit.providers.worker.calls import CallContext, handles
from seamkit.providers.worker.operations.files.resolution import resolve_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


@handles(MKDIR)
def make_directory(call: CallContext, request: PathRequest) -> Empty:
    make_directories(resolve_path(request["path"]))
    return Empty()


@handles(REMOVE)
def remove_path(call: CallContext, request: RemoveRequest) -> TreeChangeReply:
    real_path = resolve_path(request["path"], follow_symlinks=False)
    if not _is_directory(real_path):
        os.unlink(real_path)
    elif not request["members_authorized"]:
        return TreeChangeReply(status="needs_member_authorization")
    elif request["recursive"]:
        _require_unlinkable(real_path)
        remove_tree(real_path, check_cancelled=call.poll_frames)
    else:
        os.rmdir(real_path)
    return TreeChangeReply(status="done")


@handles(MOVE)
def move_path(call: CallContext, request: MoveRequest) -> TreeChangeReply:
    source = resolve_path(request["source"], follow_symlinks=False)
    destination = resolve_path(request["destination"], follow_symlinks=False)
    is_directory = _is_directory(source)
    if destination.startswith(source + "/"):
        raise WorkerError(ErrorCode.INVALID_ARGUMENT, f"cannot move {source} into itself.")
    if is_directory and not request["members_authorized"]:
        return TreeChangeReply(status="needs_member_authorization")
    if not is_directory and request["destination"]["requested"].endswith("/"):
        raise create_os_error(errno.EISDIR, request["destination"]["requested"])
    make_directories(os.path.dirname(destination))
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno in (errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST):
            raise create_os_error(error.errno, destination) from None
        if error.errno != errno.EXDEV:
            raise
        _move_across_mounts(call, source, destination)
    return TreeChangeReply(status="done")


def _is_directory(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _require_unlinkable(path: str) -> None:
    """Fail before a tree is emptied or copied if its root cannot be removed afterwards."""
    if os.path.ismount(path):
        raise create_os_error(errno.EBUSY, path)
    if not os.access(os.path.dirname(path), os.W_OK):
        raise create_os_error(errno.EACCES, path)


def _move_across_mounts(call: CallContext, source: str, destination: str) -> None:
    """Copy to a temporary path, rename the complete copy, and then remove `source`."""
    _require_unlinkable(source)
    is_directory = _is_directory(source)
    temporary_path = generate_temporary_path(os.path.dirname(destination))
    try:
        (_copy_tree if is_directory else _copy_file)(call, source, temporary_path)
        os.rename(temporary_path, destination)
    except BaseException:  # Including cancellation.
        remove_tree(temporary_path, force=True)
        raise
    if is_directory:
        remove_tree(source, check_cancelled=call.poll_frames)
    else:
        os.unlink(source)


def _copy_tree(call: CallContext, source: str, destination: str) -> None:
    def reject_unreadable(directory: str) -> None:
        raise create_os_error(errno.EACCES, directory)

    directory_suffixes = [""]
    os.mkdir(destination, 0o700)
    for path, _ in walk_tree(source, is_hidden=lambda _: False, on_skipped=reject_unreadable):
        call.poll_frames()
        suffix = path[len(source) :]
        if suffix.endswith("/"):
            os.mkdir(destination + suffix, 0o700)
            directory_suffixes.append(suffix)
        else:
            _copy_file(call, path, destination + suffix)
    for suffix in reversed(directory_suffixes):
        os.chmod(destination + suffix, stat.S_IMODE(os.lstat(source + suffix).st_mode))


def _copy_file(call: CallContext, source: str, destination: str) -> None:
    """Copy a symlink, or a regular file with its mode and times."""
    if os.path.islink(source):
        os.symlink(os.readlink(source), destination)
        return
    fd, status = open_regular(source)
    try:
        write_file(destination, _read_until_cancelled(call, fd), stat.S_IMODE(status.st_mode))
    finally:
        os.close(fd)
    os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))


def _read_until_cancelled(call: CallContext, fd: int) -> Iterator[bytes]:
    for chunk in read_chunks(fd):
        call.poll_frames()
        yield chunk

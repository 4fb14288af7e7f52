"""The worker's side of `upload` and `download`."""

from __future__ import annotations

import os
import re
import stat
from itertools import chain

from seamkit.providers.portable.archive.extractor import TEMPORARY_NAME_PATTERN, ArchiveExtractor
from seamkit.providers.portable.archive.packer import pack_members
from seamkit.providers.portable.archive.records import join_into_chunks
from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.portable.fs.regular_files import require_regular
from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.paths import add_trailing_slash
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.transfer import (
    DOWNLOAD_ARCHIVE,
    UPLOAD_ARCHIVE,
    UPLOAD_FILE,
    DownloadArchiveReply,
    DownloadArchiveRequest,
    UploadArchiveRequest,
    UploadFileRequest,
)
from seamkit.providers.worker.calls import CallContext, handles
from seamkit.providers.worker.operations.files.resolution import resolve_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


@handles(UPLOAD_FILE)
def upload_file(call: CallContext, request: UploadFileRequest) -> Empty:
    write_file(resolve_path(request["path"]), iter(call.receive, b""), request["mode"])
    return Empty()


@handles(UPLOAD_ARCHIVE)
def upload_archive(call: CallContext, request: UploadArchiveRequest) -> Empty:
    with ArchiveExtractor(resolve_path(request["path"])) as stage:
        stage.extract(iter(call.receive, b""))
    return Empty()


@handles(DOWNLOAD_ARCHIVE)
def download_archive(call: CallContext, request: DownloadArchiveRequest) -> DownloadArchiveReply:
    real_path = resolve_path(request["path"])
    status = os.lstat(real_path)
    if stat.S_ISDIR(status.st_mode):
        if call.is_read_denied(add_trailing_slash(real_path)):
            return DownloadArchiveReply(status="hidden_directory")
        members = chain([""], _iterate_visible_members(call, real_path))
        records = pack_members(real_path, ((member, member) for member in members))
    else:
        require_regular(status, real_path)
        records = pack_members(os.path.dirname(real_path), [(os.path.basename(real_path), "")])
    for chunk in join_into_chunks(records):
        call.poll_frames()
        call.send(chunk)
    return DownloadArchiveReply(status="done")


def _iterate_visible_members(call: CallContext, directory: str) -> Iterator[str]:
    """Yield the relative path of each member of `directory` that no rule hides."""

    def reject_unreadable(path: str) -> None:
        if not call.is_read_denied(path):
            raise WorkerError(ErrorCode.NO_PERMISSION, f"the directory {path} cannot be read")

    # The download's destination, and so its staging directory, can be inside `directory`.
    is_staging_path = re.compile(f"/{TEMPORARY_NAME_PATTERN}/?$").search
    prefix_length = len(add_trailing_slash(directory))
    for _, entry in walk_tree(
        directory,
        is_hidden=call.is_read_denied,
        on_skipped=reject_unreadable,
        include_filter=lambda path: not is_staging_path(path),
    ):
        yield entry.path[prefix_length:]

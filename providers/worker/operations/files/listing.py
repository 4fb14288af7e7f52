"""The handlers that read metadata and list directories."""

from __future__ import annotations

import errno
import os
from itertools import islice

from seamkit.providers.portable.fs.regular_files import create_os_error
from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages.files import (
    LIST,
    LIST_IN_EXECUTOR,
    LIST_MEMBERS,
    STAT,
    EntryBatch,
    MemberBatch,
    PathRequest,
    StatReply,
    StatRequest,
)
from seamkit.providers.worker.calls import CallContext, handles
from seamkit.providers.worker.operations.files.dispatch import require_executor
from seamkit.providers.worker.operations.files.resolution import resolve_path
from seamkit.providers.worker.operations.files.result_stream import BATCH_SIZE, ResultStream

_MAX_INLINE_ENTRIES = 999


@handles(STAT)
def stat_path(call: CallContext, request: StatRequest) -> StatReply:
    follow_symlinks = request["follow_symlinks"]
    real_path = resolve_path(request["path"], follow_symlinks=follow_symlinks)
    status = os.stat(real_path, follow_symlinks=follow_symlinks)
    return StatReply(mode=status.st_mode, size=status.st_size, modified_time=status.st_mtime)


@handles(LIST)
def list_small_directory(call: CallContext, request: PathRequest) -> EntryBatch:
    with os.scandir(resolve_path(request["path"])) as iterator:
        entries = list(islice(iterator, _MAX_INLINE_ENTRIES + 1))
    if len(entries) > _MAX_INLINE_ENTRIES:
        require_executor(in_executor=False)
    return _stat_entries(call, entries)


@handles(LIST_IN_EXECUTOR)
def stream_directory(call: CallContext, request: PathRequest) -> Empty:
    with os.scandir(resolve_path(request["path"])) as iterator, ResultStream(call) as stream:
        while entries := list(islice(iterator, BATCH_SIZE)):
            stream.send_batch(_stat_entries(call, entries))
    return Empty()


@handles(LIST_MEMBERS)
def stream_members(call: CallContext, request: PathRequest) -> Empty:
    """A masked directory cannot be read. It is streamed first, so the host can name its rule."""
    root = resolve_path(request["path"], follow_symlinks=False)
    unreadable_directories: list[str] = []
    members = walk_tree(root, is_hidden=lambda _: False, on_skipped=unreadable_directories.append)
    with ResultStream(call) as stream:
        while suffixes := [path[len(root) :] for path, _ in islice(members, BATCH_SIZE)]:
            stream.send_batch(MemberBatch(path_suffixes=suffixes))
    if unreadable_directories:
        raise create_os_error(errno.EACCES, unreadable_directories[0])
    return Empty()


def _stat_entries(call: CallContext, entries: list[os.DirEntry[str]]) -> EntryBatch:
    """Report only the name of a hidden entry, whether or not the kernel masks it."""
    names, statuses, skipped_names = [], [], []
    for entry in entries:
        suffix = "/" if entry.is_dir(follow_symlinks=False) else ""
        if call.is_read_denied(entry.path + suffix):
            skipped_names.append(entry.name + suffix)
            continue
        try:
            statuses.append(entry.stat(follow_symlinks=False))
        except FileNotFoundError:
            pass
        except PermissionError:
            skipped_names.append(entry.name + suffix)
        else:
            names.append(entry.name)
    return EntryBatch(
        names=names,
        modes=[status.st_mode for status in statuses],
        sizes=[status.st_size for status in statuses],
        modified_times=[status.st_mtime for status in statuses],
        skipped_names=skipped_names,
    )

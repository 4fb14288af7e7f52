"""The handlers that scan, read and change the workspace for sync and checkpoints."""

from __future__ import annotations

import os
import time
from itertools import chain

from seamkit.providers.portable.archive.attributes import set_attributes
from seamkit.providers.portable.archive.conditional_extractor import (
    ConditionalExtractor,
    VersionChanges,
)
from seamkit.providers.portable.archive.content_versions import read_version
from seamkit.providers.portable.archive.direct_extractor import DirectExtractor
from seamkit.providers.portable.archive.inspection import (
    find_ignored_paths,
    inspect_paths,
    list_subtrees,
    open_root,
    pack_small_changes,
)
from seamkit.providers.portable.archive.packer import pack_paths
from seamkit.providers.portable.archive.records import join_into_chunks
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.archive.scanner import scan_tree
from seamkit.providers.portable.json_lines import LineDecoder, encode_line
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.workspace import (
    MAX_BATCH_LINE_LENGTH,
    WORKSPACE_APPLY,
    WORKSPACE_ATTRIBUTES,
    WORKSPACE_IGNORED,
    WORKSPACE_INSPECT,
    WORKSPACE_LIST,
    WORKSPACE_PACK,
    WORKSPACE_POPULATE,
    WORKSPACE_SCAN,
    WORKSPACE_VERSIONS,
    ApplyRequest,
    ApplyResultBatch,
    AttributeBatch,
    ChangeBatch,
    InspectReply,
    InspectRequest,
    KnownStateBatch,
    ListReply,
    ListRequest,
    PathBatch,
    ScanBatch,
    ScanReply,
    ScanRequest,
    SignatureBatch,
    StateBatch,
    VersionBatch,
    split_into_batches,
)
from seamkit.providers.worker.calls import CallContext, handles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import TypeVar

    BatchT = TypeVar("BatchT")

_MAX_BUFFERED_SIZE = 4096
"""A shorter batch is probably the last one, so it is written together with the reply."""


@handles(WORKSPACE_SCAN)
def scan_workspace(call: CallContext, request: ScanRequest) -> ScanReply:
    result = scan_tree(
        call.workspace,
        request["previous_checksums"],
        use_gitignore=True,
        included_directories=set(_receive_paths(call)),
        check_cancelled=call.poll_frames,
    )
    for rows in split_into_batches(result.rows):
        paths, stat_signatures, sizes, ignored_flags = map(list, zip(*rows))
        batch = ScanBatch(
            paths=paths, stat_signatures=stat_signatures, sizes=sizes, ignored_flags=ignored_flags
        )
        _send_batch(call, batch)
    return ScanReply(root_inode=result.root_inode, checksums=result.checksums)


@handles(WORKSPACE_LIST)
def list_workspace(call: CallContext, request: ListRequest) -> ListReply:
    subtrees, excluded_paths = _receive_paths(call), set(request["excluded_paths"])

    def should_enter(directory: str) -> bool:
        call.poll_frames()
        return directory not in excluded_paths

    root, root_inode = open_root(call.workspace)
    with root:
        signatures = list_subtrees(root, subtrees, should_enter)
    for paths in split_into_batches(signatures):
        stat_signatures = [signatures[path] for path in paths]
        _send_batch(call, SignatureBatch(paths=paths, stat_signatures=stat_signatures))
    file_system = os.statvfs(call.workspace)
    free_size = file_system.f_bavail * file_system.f_frsize if file_system.f_blocks else None
    return ListReply(root_inode=root_inode, free_size=free_size, time_ns=time.time_ns())


@handles(WORKSPACE_INSPECT)
def inspect_workspace(call: CallContext, request: InspectRequest) -> InspectReply:
    known_states: dict[str, tuple[str, str]] = {}
    for batch in _InputStream(call).read_batches(KnownStateBatch):
        known_states.update(zip(batch["paths"], zip(batch["stat_signatures"], batch["versions"])))
    root, root_inode = open_root(call.workspace)
    with root:
        states = []
        for rows in split_into_batches(inspect_paths(root, known_states)):
            states += rows
            stat_signatures, versions = map(list, zip(*rows))
            _send_batch(call, StateBatch(stat_signatures=stat_signatures, versions=versions))
        if request["includes_content"]:
            states_by_path = dict(zip(known_states, states))
            call.reply_data = pack_small_changes(root, known_states, states_by_path)
    return InspectReply(root_inode=root_inode)


@handles(WORKSPACE_IGNORED)
def select_ignored_paths(call: CallContext, request: Empty) -> Empty:
    candidates = _receive_paths(call)
    with RootDirectory(call.workspace) as root:
        for paths in split_into_batches(find_ignored_paths(root, candidates)):
            _send_batch(call, PathBatch(paths=paths))
    return Empty()


@handles(WORKSPACE_ATTRIBUTES)
def update_attributes(call: CallContext, request: Empty) -> Empty:
    with RootDirectory(call.workspace) as root:
        for batch in _InputStream(call).read_batches(AttributeBatch):
            set_attributes(root, batch["updates"])
    return Empty()


@handles(WORKSPACE_POPULATE)
def populate_workspace(call: CallContext, request: Empty) -> Empty:
    input_stream = _InputStream(call)
    with DirectExtractor(call.workspace) as extractor:
        for batch in input_stream.read_batches(PathBatch):
            extractor.remove_trees(batch["paths"])
        extractor.extract(input_stream.read_remaining_chunks())
    return Empty()


@handles(WORKSPACE_VERSIONS)
def read_versions(call: CallContext, request: Empty) -> Empty:
    paths = _receive_paths(call)
    with RootDirectory(call.workspace) as root:
        for versions in split_into_batches(read_version(root, path) for path in paths):
            _send_batch(call, VersionBatch(versions=versions))
    return Empty()


@handles(WORKSPACE_PACK)
def pack_workspace_paths(call: CallContext, request: Empty) -> Empty:
    paths = _receive_paths(call)
    with RootDirectory(call.workspace) as root:
        for chunk in join_into_chunks(pack_paths(root, paths)):
            call.poll_frames()
            call.send(chunk)
    return Empty()


@handles(WORKSPACE_APPLY)
def apply_changes(call: CallContext, request: ApplyRequest) -> Empty:
    input_stream = _InputStream(call)
    new_versions: dict[str, str] = {}
    expected_versions: dict[str, str] = {}
    for batch in input_stream.read_batches(ChangeBatch):
        new_versions.update(zip(batch["paths"], batch["new_versions"]))
        expected_versions.update(zip(batch["paths"], batch["expected_versions"]))
    changes = VersionChanges(
        new_versions, expected_versions, preserves_mtimes=request["preserves_mtimes"]
    )
    with ConditionalExtractor(call.workspace, changes) as extractor:
        extractor.extract(input_stream.read_remaining_chunks())
    result = extractor.get_result()
    for items in split_into_batches(result.applied_versions.items()):
        _send_batch(call, ApplyResultBatch(applied_versions=dict(items), rejected_paths=[]))
    for paths in split_into_batches(result.rejected_paths):
        _send_batch(call, ApplyResultBatch(applied_versions={}, rejected_paths=paths))
    return Empty()


class _InputStream:
    """The input of a call: batches, an empty line, and then optional binary data."""

    def __init__(self, call: CallContext) -> None:
        self._chunks = chain([call.data], iter(call.receive, b""))
        self._decoder = LineDecoder(MAX_BATCH_LINE_LENGTH, ends_at_empty_line=True)

    def read_batches(self, batch_type: type[BatchT]) -> Iterator[BatchT]:
        """Yield the batches. The host is trusted, so `batch_type` is only for the type checker."""
        for chunk in self._chunks:
            yield from self._decoder.feed(chunk)
            if self._decoder.has_ended:
                return
        raise WorkerError(ErrorCode.INVALID_ARGUMENT, "the input ended before its last batch")

    def read_remaining_chunks(self) -> Iterator[bytes]:
        return chain([self._decoder.remainder], self._chunks)


def _receive_paths(call: CallContext) -> list[str]:
    return [path for batch in _InputStream(call).read_batches(PathBatch) for path in batch["paths"]]


def _send_batch(call: CallContext, batch: Mapping[str, object]) -> None:
    call.poll_frames()
    line = encode_line(batch)
    call.send(line, buffered=len(line) < _MAX_BUFFERED_SIZE)

"""Operations on the whole workspace, for sync and checkpoints. Paths are relative to it.

A list that grows with the workspace is streamed as JSON lines, each a batch message of at most
`BATCH_SIZE` rows. A row with several fields is split into columns, which are faster to encode and
to validate than one message per row. The host ends its batches with an empty line. The
start of its input is in the data of the request, so that a small call is a single frame.
"""

from __future__ import annotations

from itertools import islice

from seamkit.providers.portable.protocol.base import Empty, Operation, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import TypeVar

    RowT = TypeVar("RowT")

BATCH_SIZE = 200
MAX_BATCH_LINE_LENGTH = 8 << 20


def split_into_batches(rows: Iterable[RowT]) -> Iterator[list[RowT]]:
    iterator = iter(rows)
    while batch := list(islice(iterator, BATCH_SIZE)):
        yield batch


class PathBatch(TypedDict):
    paths: list[str]


class SignatureBatch(TypedDict):
    paths: list[str]
    stat_signatures: list[str]


class KnownStateBatch(TypedDict):
    paths: list[str]
    stat_signatures: list[str]
    versions: list[str]


class StateBatch(TypedDict):
    stat_signatures: list[str]
    versions: list[str]


class AttributeBatch(TypedDict):
    updates: list[tuple[str, str, int]]


class VersionBatch(TypedDict):
    versions: list[str]


class ScanBatch(TypedDict):
    paths: list[str]
    stat_signatures: list[str]
    sizes: list[int]
    ignored_flags: list[bool]


class ChangeBatch(TypedDict):
    paths: list[str]
    expected_versions: list[str]
    new_versions: list[str]


class ApplyResultBatch(TypedDict):
    applied_versions: dict[str, str]
    rejected_paths: list[str]


class ScanRequest(TypedDict):
    previous_checksums: list[str]


class ScanReply(TypedDict):
    root_inode: int
    checksums: list[str]


class ListRequest(TypedDict):
    excluded_paths: list[str]


class ListReply(TypedDict):
    root_inode: int
    free_size: int | None
    time_ns: int


class InspectRequest(TypedDict):
    includes_content: bool


class InspectReply(TypedDict):
    root_inode: int


class ApplyRequest(TypedDict):
    preserves_mtimes: bool


WORKSPACE_SCAN = Operation("workspace_scan", ScanRequest, ScanReply, in_executor=True)
"""Input: `PathBatch`, the git-ignored directories to enter. Output: `ScanBatch`."""

WORKSPACE_LIST = Operation("workspace_list", ListRequest, ListReply, in_executor=True)
"""Input: `PathBatch`, the subtrees. Output: `SignatureBatch`."""

WORKSPACE_INSPECT = Operation("workspace_inspect", InspectRequest, InspectReply, in_executor=True)
"""Input: `KnownStateBatch`. Output: `StateBatch`, in the order of the paths.

With `includes_content`, the reply's data is an archive of the changed paths, if that is small.
"""

WORKSPACE_IGNORED = Operation("workspace_ignored", Empty, Empty, in_executor=True)
"""Input: `PathBatch`, with "/" after a directory. Output: `PathBatch`, those that git ignores."""

WORKSPACE_ATTRIBUTES = Operation("workspace_attributes", Empty, Empty, in_executor=True)
"""Input: `AttributeBatch`."""

WORKSPACE_POPULATE = Operation("workspace_populate", Empty, Empty, in_executor=True)
"""Input: `PathBatch`, the trees to remove, and then an archive, which is not staged."""

WORKSPACE_VERSIONS = Operation("workspace_versions", Empty, Empty, in_executor=True)
"""Input: `PathBatch`. Output: `VersionBatch`, in the order of the paths."""

WORKSPACE_PACK = Operation("workspace_pack", Empty, Empty, in_executor=True)
"""Input: `PathBatch`. Output: an archive of those paths."""

WORKSPACE_APPLY = Operation("workspace_apply", ApplyRequest, Empty, in_executor=True)
"""Input: `ChangeBatch`, and then an archive. Output: `ApplyResultBatch`."""

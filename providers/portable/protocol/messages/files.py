"""Reading, writing, listing and searching files.

An operation with an `_IN_EXECUTOR` twin first runs in the compartment's own process, which takes
one round trip. If it would block that process, it fails with `ErrorCode.NEEDS_EXECUTOR` before
it has any effect, and the host sends the same request to the twin.

A result of unbounded length is streamed as JSON Lines, one batch message per line. A batch has
one list per column, which is several times faster to encode and decode than one object per row.
"""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Empty, Operation, TypedDict
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

MAX_SKIPPED_PATHS = 1000


class PathRequest(TypedDict):
    path: AuthorizedPath


class ReadReply(TypedDict):
    size: int
    has_content: bool
    """Whether the reply's data is the content. If not, the host uses `READ_STREAM`."""


READ = Operation("read", PathRequest, ReadReply, is_read_only=True)

READ_STREAM = Operation("read_stream", PathRequest, Empty, in_executor=True, is_read_only=True)
"""Stream the content of a file."""


class ReadLinesRequest(TypedDict):
    path: AuthorizedPath
    start: int
    """The 1-based number of the first line."""
    count: int
    max_bytes: int


class ReadLinesReply(TypedDict):
    """Describes the whole file. The reply's data is the requested lines."""

    total_lines: int
    size: int
    version: str


READ_LINES = Operation("read_lines", ReadLinesRequest, ReadLinesReply, is_read_only=True)
READ_LINES_IN_EXECUTOR = Operation(
    "read_lines_in_executor", ReadLinesRequest, ReadLinesReply, in_executor=True, is_read_only=True
)


class WriteRequest(TypedDict):
    """The input is the new content.

    The input of `WRITE` and `EDIT` is the request's data. Their twins send one byte when the path
    has been verified, and the host then streams the input.
    """

    path: AuthorizedPath
    expected_version: str | None


class WriteReply(TypedDict):
    version: str


WRITE = Operation("write", WriteRequest, WriteReply)
WRITE_IN_EXECUTOR = Operation("write_in_executor", WriteRequest, WriteReply, in_executor=True)


class EditRequest(TypedDict):
    """The input is the old text, which is `old_length` bytes long, followed by the new text."""

    path: AuthorizedPath
    old_length: int
    replace_all: bool


class EditReply(TypedDict):
    replacement_count: int
    previous_version: str
    version: str


EDIT = Operation("edit", EditRequest, EditReply)
EDIT_IN_EXECUTOR = Operation("edit_in_executor", EditRequest, EditReply, in_executor=True)


class StatRequest(TypedDict):
    path: AuthorizedPath
    follow_symlinks: bool


class StatReply(TypedDict):
    mode: int
    """`st_mode`: the file type and the permission bits."""
    size: int
    modified_time: float


STAT = Operation("stat", StatRequest, StatReply, is_read_only=True)


class EntryBatch(TypedDict):
    """Directory entries. The first four lists have one item per entry."""

    names: list[str]
    modes: list[int]
    sizes: list[int]
    modified_times: list[float]
    skipped_names: list[str]
    """Entries that are hidden or unreadable. A directory's name ends in "/"."""


LIST = Operation("list", PathRequest, EntryBatch, is_read_only=True)

LIST_IN_EXECUTOR = Operation(
    "list_in_executor", PathRequest, Empty, in_executor=True, is_read_only=True
)
"""Stream an `EntryBatch` per line."""

MKDIR = Operation("mkdir", PathRequest, Empty)


class MemberBatch(TypedDict):
    path_suffixes: list[str]
    """Each member's path after the root's. It starts with "/", and a directory's ends in "/"."""


LIST_MEMBERS = Operation("list_members", PathRequest, Empty, in_executor=True, is_read_only=True)
"""Stream a `MemberBatch` per line: every path below a directory, including hidden paths."""


class RemoveRequest(TypedDict):
    path: AuthorizedPath
    recursive: bool
    members_authorized: bool


class MoveRequest(TypedDict):
    source: AuthorizedPath
    destination: AuthorizedPath
    members_authorized: bool


class TreeChangeReply(TypedDict):
    """A directory is removed or moved only if the request sets `members_authorized`.

    So a file takes one round trip, and a protected path is never changed with its parent.
    """

    status: Literal["done", "needs_member_authorization"]


REMOVE = Operation("remove", RemoveRequest, TreeChangeReply, in_executor=True)
MOVE = Operation(
    "move", MoveRequest, TreeChangeReply, in_executor=True, creates_unchecked_paths=True
)


class PathPattern(TypedDict):
    """A compiled glob, for paths that are relative to the root of a search."""

    regex: str
    """Must match the whole path or, with `matches_basename`, its whole last component."""
    matches_basename: bool
    is_negated: bool
    """Select every file except those that match and those below a directory that matches."""
    prefix: str
    """Every selected path starts with this. It prunes the walk, as `max_depth` does."""
    max_depth: int | None
    """The most components that a selected path can have."""


class LinePattern(TypedDict):
    """A regular expression, and a prefilter that is much faster than it."""

    regex: str
    required_literals: list[list[str]]
    """A matching line contains at least one string of each list."""
    ignore_case: bool
    """The literals are lowercase, and are compared with the lowercased line."""


class GlobRequest(TypedDict):
    path: AuthorizedPath
    path_pattern: PathPattern
    include_ignored: bool
    timeout: float


class GlobBatch(TypedDict):
    paths: list[str]
    skipped_paths: list[str]
    """Paths that are hidden or unreadable. A directory's path ends in "/"."""


GLOB = Operation("glob", GlobRequest, Empty, in_executor=True, is_read_only=True)
"""Stream a `GlobBatch` per line, in path order, until the host cancels the call."""


class GrepRequest(TypedDict):
    path: AuthorizedPath
    line_pattern: LinePattern
    path_pattern: PathPattern | None
    include_ignored: bool
    timeout: float


class GrepBatch(TypedDict):
    """The first three lists have one item per matching line."""

    paths: list[str]
    line_numbers: list[int]
    lines: list[str]
    skipped_paths: list[str]
    root_is_directory: bool


GREP = Operation("grep", GrepRequest, Empty, in_executor=True, is_read_only=True)
"""Stream a `GrepBatch` per line, in path order. For a directory there is at least one."""

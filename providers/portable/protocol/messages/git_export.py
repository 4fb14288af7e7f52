"""Operations that build a git directory in the sandbox, and read its Git LFS objects."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Empty, Operation, TypedDict


class GitFiles(TypedDict):
    """The text of git's global files, for every compartment."""

    config: str
    ignore_patterns: str
    attributes: str


class PrepareExportRequest(TypedDict):
    gitdir: str
    search_path: str
    """The value of PATH for commands."""


class PrepareExportReply(TypedDict):
    has_git_lfs: bool


class FinishExportRequest(TypedDict):
    gitdir: str
    working_tree: str
    index_checksum: str
    """If the index has another, a command has replaced it, and it is not updated."""


class FinishExportInput(TypedDict):
    stale_objects: list[str]
    """The files to remove, relative to the git directory."""
    dirty_names: list[str]
    """The index entries that do not match their files on the host."""


class ListLfsObjectsRequest(TypedDict):
    repository_path: str
    """The working tree, relative to the workspace."""


class ReadLfsObjectRequest(TypedDict):
    repository_path: str
    object_path: str


GIT_PREPARE_EXPORT = Operation(
    "git_prepare_export", PrepareExportRequest, PrepareExportReply, in_executor=True
)
"""Remove all but the object files from `gitdir`. Output: a line "<path> <SHA-1>" for each."""

GIT_FINISH_EXPORT = Operation("git_finish_export", FinishExportRequest, Empty, in_executor=True)
"""Remove stale objects, and update the index's stat data. Input: `FinishExportInput` as JSON."""

GIT_LIST_LFS_OBJECTS = Operation("git_list_lfs_objects", ListLfsObjectsRequest, Empty)
"""Output: a line with the `object_path` of each."""

GIT_READ_LFS_OBJECT = Operation(
    "git_read_lfs_object", ReadLfsObjectRequest, Empty, in_executor=True
)
"""Output: the content."""

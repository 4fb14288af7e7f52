"""Copying a file or a tree between the host and the sandbox."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Empty, Operation, TypedDict
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal


class UploadFileRequest(TypedDict):
    path: AuthorizedPath
    mode: int


UPLOAD_FILE = Operation("upload_file", UploadFileRequest, Empty, in_executor=True)
"""Write the streamed input to a file, atomically."""


class UploadArchiveRequest(TypedDict):
    path: AuthorizedPath


UPLOAD_ARCHIVE = Operation("upload_archive", UploadArchiveRequest, Empty, in_executor=True)
"""Extract the streamed archive into a directory."""


class DownloadArchiveRequest(TypedDict):
    path: AuthorizedPath


class DownloadArchiveReply(TypedDict):
    status: Literal["done", "hidden_directory"]
    """With "hidden_directory", a rule hides the path as a directory, and nothing was streamed."""


DOWNLOAD_ARCHIVE = Operation(
    "download_archive",
    DownloadArchiveRequest,
    DownloadArchiveReply,
    in_executor=True,
    is_read_only=True,
)
"""Stream an archive of a file or a tree, without its hidden paths."""

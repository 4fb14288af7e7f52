"""The file system seam.

A relative path starts at the workspace, for which `/workspace` is an alias. Every method raises
`Denied` if a guard denies the real path, and a `FileError` if a system call in the target fails.
"""

import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

StrPath = str | os.PathLike[str]
ExpectedVersion = str | Mapping[str, str] | None
"""The version that a file must have, or versions by real path if the path may be a symlink."""


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str
    path: str
    """The absolute path in the target, with symlinks resolved."""
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: float


@dataclass(frozen=True, slots=True)
class Page:
    """A range of lines of a file. The other fields describe the whole file."""

    path: str
    data: bytes
    total_lines: int
    size: int
    version: str
    """Identifies the content. Pass it to `write_bytes` as `expect`."""


@dataclass(frozen=True, slots=True)
class WriteResult:
    path: str
    version: str


@dataclass(frozen=True, slots=True)
class EditResult:
    path: str
    replacements: int
    previous_version: str
    version: str


@dataclass(frozen=True, slots=True)
class Match:
    path: str
    line: int
    text: str


class ResultList[T](list[T]):
    """Search results, sorted. Paths inside the workspace are relative to it."""

    truncated: bool = False
    skipped: tuple[str, ...] = ()
    """The paths that were not searched because they are denied or unreadable."""


class FileSystem(Protocol):
    async def read_bytes(self, path: StrPath) -> bytes: ...

    async def read_text(
        self, path: StrPath, *, encoding: str = "utf-8", errors: str = "strict"
    ) -> str: ...

    async def read_lines(
        self, path: StrPath, *, start: int = 1, count: int = 2000, max_bytes: int = 1 << 20
    ) -> Page:
        """Read `count` lines from line `start`, without transferring the rest."""

    def read_stream(self, path: StrPath) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Read a file of any size in chunks."""

    async def write_bytes(
        self, path: StrPath, data: bytes, *, expect: ExpectedVersion = None
    ) -> WriteResult:
        """Write atomically, creating parent directories and preserving mode, owner and symlinks.

        Raises:
            FileChanged: the file exists and its version is not `expect`.
        """

    async def write_text(
        self, path: StrPath, text: str, *, encoding: str = "utf-8", expect: ExpectedVersion = None
    ) -> WriteResult: ...

    async def write_stream(
        self, path: StrPath, chunks: AsyncIterable[bytes] | Iterable[bytes]
    ) -> WriteResult:
        """Write a file of any size. The file changes only after the last chunk has arrived."""

    async def edit(
        self, path: StrPath, old: str | bytes, new: str | bytes, *, replace_all: bool = False
    ) -> EditResult:
        """Replace `old` with `new`. No byte outside a match changes.

        Raises:
            EditMismatch: `old` does not occur, or occurs more than once without `replace_all`.
        """

    async def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> FileInfo: ...

    async def exists(self, path: StrPath) -> bool: ...

    async def list(self, path: StrPath = ".") -> ResultList[FileInfo]:
        """Return the entries by name, without following symlinks. Hidden entries are `skipped`."""

    async def mkdir(self, path: StrPath) -> None:
        """Create a directory and its parents. An existing directory is not an error."""

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Remove a file, a symlink or a directory. If any member is denied, nothing is removed."""

    async def move(self, source: StrPath, destination: StrPath) -> None:
        """Rename, creating parents and replacing a file. If any member is denied, nothing moves."""

    async def glob(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        limit: int = 100_000,
        ignored: bool = False,
        timeout: float = 30,
    ) -> ResultList[str]:
        """Return the matching files below `path`. `ignored` includes files that git ignores."""

    async def grep(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        glob: str | None = None,
        limit: int = 10_000,
        ignored: bool = False,
        timeout: float = 30,
    ) -> ResultList[Match]:
        """Return the lines that match the regular expression `pattern`.

        Raises:
            TimedOut: the search took more than `timeout` seconds.
        """

    async def upload(self, source: StrPath, destination: StrPath) -> None:
        """Copy a file or tree of the host to `destination` in the sandbox."""

    async def download(self, source: StrPath, destination: StrPath) -> None:
        """Copy a file or tree of the sandbox to `destination` on the host."""

"""The `FileSystem` implementation for every provider."""

import errno
import os
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Concatenate

from seamkit.capabilities.errors import (
    FileError,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    NotFound,
)
from seamkit.capabilities.fs import (
    EditResult,
    ExpectedVersion,
    FileInfo,
    Match,
    Page,
    ResultList,
    StrPath,
    WriteResult,
)
from seamkit.capabilities.guards import Enforcer
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.portable.protocol.frames import MAX_DATA_SIZE
from seamkit.providers.portable.protocol.messages.files import GlobRequest, GrepRequest
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath
from seamkit.providers.seams.filesystem import contents, entries, listing, search
from seamkit.providers.seams.filesystem.authorization import (
    PathAccess,
    PathAuthorizer,
    run_authorized,
)
from seamkit.providers.seams.filesystem.contents import ByteChunks, coerce_bytes
lazy from seamkit.providers.seams.filesystem.globs import compile_glob, split_glob
lazy from seamkit.providers.seams.filesystem.regexes import compile_regex
lazy from seamkit.providers.seams.filesystem.transfer import download, upload

MAX_EDIT_TEXT_SIZE = 64 << 20
MAX_SEARCH_TIMEOUT = 86_400
_MAX_INTEGER = 1 << 60


class WorkerFileSystem:
    """Runs file operations in `compartment`, after `enforcer` has authorized them."""

    def __init__(self, compartment: Compartment, enforcer: Enforcer) -> None:
        self._compartment, self._enforcer = compartment, enforcer

    async def read_bytes(self, path: StrPath) -> bytes:
        return await self._run_operation("read_bytes", PathAccess(path, "read"), contents.read_file)

    async def read_text(
        self, path: StrPath, *, encoding: str = "utf-8", errors: str = "strict"
    ) -> str:
        data = await self._run_operation("read_text", PathAccess(path, "read"), contents.read_file)
        try:
            return data.decode(encoding, errors)
        except (UnicodeError, LookupError) as error:
            raise InvalidArgument(
                f"cannot read {path} as text: {error}. Set encoding or errors, or use read_bytes."
            ) from error

    async def read_lines(
        self, path: StrPath, *, start: int = 1, count: int = 2000, max_bytes: int = 1 << 20
    ) -> Page:
        _validate_range("start", start, 1)
        _validate_range("count", count, 0)
        _validate_range("max_bytes", max_bytes, 0, MAX_DATA_SIZE)
        return await self._run_operation(
            "read_lines", PathAccess(path, "read"), contents.read_lines, start, count, max_bytes
        )

    @asynccontextmanager
    async def read_stream(self, path: StrPath) -> AsyncIterator[AsyncIterator[bytes]]:
        async with AsyncExitStack() as stack:
            yield await self._run_operation(
                "read_stream", PathAccess(path, "read"), contents.open_read_stream, stack
            )

    async def write_bytes(
        self, path: StrPath, data: bytes, *, expect: ExpectedVersion = None
    ) -> WriteResult:
        return await self._run_operation(
            "write_bytes",
            PathAccess(path, "write"),
            contents.write_file,
            coerce_bytes(data),
            expect,
        )

    async def write_text(
        self, path: StrPath, text: str, *, encoding: str = "utf-8", expect: ExpectedVersion = None
    ) -> WriteResult:
        data = _encode_text(text, encoding)
        return await self._run_operation(
            "write_text", PathAccess(path, "write"), contents.write_file, data, expect
        )

    async def write_stream(self, path: StrPath, chunks: ByteChunks) -> WriteResult:
        return await self._run_operation(
            "write_stream", PathAccess(path, "write"), contents.write_stream, chunks
        )

    async def edit(
        self, path: StrPath, old: str | bytes, new: str | bytes, *, replace_all: bool = False
    ) -> EditResult:
        old = _encode_text(old) if isinstance(old, str) else coerce_bytes(old)
        new = _encode_text(new) if isinstance(new, str) else coerce_bytes(new)
        if not old:
            raise InvalidArgument("the text to replace is empty. To create a file, use write.")
        _validate_range("the size of old and new", len(old) + len(new), 1, MAX_EDIT_TEXT_SIZE)
        return await self._run_operation(
            "edit", PathAccess(path, "write"), contents.edit_file, old, new, bool(replace_all)
        )

    async def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> FileInfo:
        return await self._run_operation(
            "stat", PathAccess(path, "read"), listing.stat_path, bool(follow_symlinks)
        )

    async def exists(self, path: StrPath) -> bool:
        try:
            await self._run_operation(
                "exists", PathAccess(path, "read"), listing.stat_path, follow_symlinks=True
            )
        except FileError as error:
            if isinstance(error, NotFound | NotADirectory) or error.errno == errno.ELOOP:
                return False
            raise
        return True

    async def list(self, path: StrPath = ".") -> ResultList[FileInfo]:
        access = PathAccess(path, "read", is_directory=True)
        return await self._run_operation("list", access, listing.list_directory)

    async def mkdir(self, path: StrPath) -> None:
        access = PathAccess(path, "write", is_directory=True)
        await self._run_operation("mkdir", access, entries.make_directory)

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        # Check before the guards, whose denial would name a rule that is not the cause.
        entries.require_removable(self._compartment, path)
        await self._run_operation(
            "remove", PathAccess(path, "write"), entries.remove_path, bool(recursive)
        )

    async def move(self, source: StrPath, destination: StrPath) -> None:
        entries.require_removable(self._compartment, source, destination)
        await run_authorized(
            self._compartment,
            self._enforcer,
            "move",
            [PathAccess(source, "write"), PathAccess(destination, "write")],
            lambda authorizer, paths: entries.move_path(authorizer, paths[0], paths[1]),
        )

    async def glob(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        limit: int = 100_000,
        ignored: bool = False,
        timeout: float = 30,
    ) -> ResultList[str]:
        _validate_search_limits(limit, timeout)

        async def search_directory(directory: str, remainder: str) -> ResultList[str]:
            path_pattern = compile_glob("**" if directory and not remainder else remainder)

            def send_request(
                authorizer: PathAuthorizer, root: AuthorizedPath
            ) -> Awaitable[ResultList[str]]:
                request = GlobRequest(
                    path=root,
                    path_pattern=path_pattern,
                    include_ignored=bool(ignored),
                    timeout=timeout,
                )
                return search.find_paths(authorizer, request, limit)

            root = posixpath.join(os.fspath(path), directory)
            access = PathAccess(root, "read", is_directory=True)
            return await self._run_operation("glob", access, send_request)

        return await _search_from_literal_directory(pattern, search_directory)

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
        line_pattern = compile_regex(pattern)
        _validate_search_limits(limit, timeout)

        async def search_directory(directory: str, remainder: str) -> ResultList[Match]:
            path_pattern = (
                compile_glob(remainder, is_file_filter=not directory) if remainder else None
            )

            def send_request(
                authorizer: PathAuthorizer, root: AuthorizedPath
            ) -> Awaitable[ResultList[Match]]:
                request = GrepRequest(
                    path=root,
                    line_pattern=line_pattern,
                    path_pattern=path_pattern,
                    include_ignored=bool(ignored),
                    timeout=timeout,
                )
                return search.find_lines(authorizer, request, limit)

            root = posixpath.join(os.fspath(path), directory) if directory else path
            try:
                return await self._run_operation("grep", PathAccess(root, "read"), send_request)
            except IsADirectory:  # A rule for directories applies only once it is known to be one.
                access = PathAccess(root, "read", is_directory=True)
            return await self._run_operation("grep", access, send_request)

        return await _search_from_literal_directory(glob or "", search_directory)

    async def upload(self, source: StrPath, destination: StrPath) -> None:
        await upload(self._compartment, self._enforcer, source, destination)

    async def download(self, source: StrPath, destination: StrPath) -> None:
        await download(self._compartment, self._enforcer, source, destination)

    def _run_operation[**P, T](
        self,
        operation: str,
        access: PathAccess,
        action: Callable[Concatenate[PathAuthorizer, AuthorizedPath, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        """Authorize `access`, and then run `action(authorizer, path, *args, **kwargs)`."""
        return run_authorized(
            self._compartment,
            self._enforcer,
            operation,
            [access],
            lambda authorizer, paths: action(authorizer, paths[0], *args, **kwargs),
        )


async def _search_from_literal_directory[T](
    pattern: str, search_directory: Callable[[str, str], Awaitable[T]]
) -> T:
    """Make a glob's literal directory the search's root, even if it is a symlink or ignored."""
    directory, remainder = split_glob(pattern)
    try:
        return await search_directory(directory, remainder)
    except NotFound, NotADirectory:
        if not directory or directory.startswith("/") or ".." in directory.split("/"):
            raise
    # This returns no results, or raises if the search's own `path` does not exist.
    return await search_directory("", pattern)


def _validate_search_limits(limit: int, timeout: float) -> None:
    _validate_range("limit", limit, 0)
    if not 0 < timeout <= MAX_SEARCH_TIMEOUT:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {MAX_SEARCH_TIMEOUT}, not {timeout}"
        )


def _validate_range(name: str, value: int, minimum: int, maximum: int = _MAX_INTEGER) -> None:
    if not isinstance(value, int) or not minimum <= value <= maximum:
        has_maximum = maximum < _MAX_INTEGER
        bounds = f"from {minimum} to {maximum}" if has_maximum else f"of at least {minimum}"
        raise InvalidArgument(f"{name} must be an integer {bounds}, not {value!r:.40}")


def _encode_text(text: str, encoding: str = "utf-8") -> bytes:
    try:
        return str.encode(text, encoding)
    except (UnicodeError, LookupError, TypeError) as error:
        raise InvalidArgument(f"cannot encode the text as {encoding}: {error}") from None

"""The deepagents backend.

Its file tools call `sandbox.fs` instead of running commands, so the guards check each path.
"""

import base64
import functools
import posixpath
import re
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, Concatenate

from seamkit.capabilities.errors import (
    EditMismatch,
    InvalidArgument,
    IsADirectory,
    NoPermission,
    NotFound,
    SeamkitError,
    require_extra,
)
from seamkit.capabilities.fs import FileInfo
from seamkit.consumers import loops
from seamkit.consumers.backends.errors import EXIT_CANNOT_EXECUTE, format_error, is_fatal_error
from seamkit.consumers.backends.output import format_combined_output, sanitize_text
from seamkit.consumers.backends.protocols import AsyncSandbox

with require_extra("deepagents"):
    from deepagents.backends import protocol
    from deepagents.backends.sandbox import MAX_BINARY_BYTES, MAX_OUTPUT_BYTES
    from deepagents.backends.utils import _get_backend_read_file_type, compile_grep_include_glob

type Operation[**P, R] = Callable[Concatenate[AsyncSandbox, P], Coroutine[Any, Any, R]]

ARTIFACT_DIRECTORIES = ("large_tool_results", "conversation_history", "blobs")
"""The directories under "/" to which deepagents offloads content from the model's context."""
MAX_MATCHES = 10_000
MAX_TIMESTAMP = 2**37
"""An upper bound for a modification time, within the range of `datetime`."""
TRANSFER_ERROR_CODES = frozendict(
    {
        NotFound: protocol.FILE_NOT_FOUND,
        IsADirectory: protocol.IS_DIRECTORY,
        NoPermission: protocol.PERMISSION_DENIED,
    }
)


def _return_errors_as[**P, R](
    create_result: Callable[..., R],
) -> Callable[[Operation[P, R]], Operation[P, R]]:
    """Convert a non-fatal error to `create_result(error=...)`, which the model is shown."""

    def decorate(operation: Operation[P, R]) -> Operation[P, R]:
        @functools.wraps(operation)
        async def wrapper(sandbox: AsyncSandbox, /, *args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return await operation(sandbox, *args, **kwargs)
            except SeamkitError as error:
                if is_fatal_error(sandbox, error):
                    raise
                return create_result(error=sanitize_text(sandbox, _format_tool_error(error)))

        return wrapper

    return decorate


def _format_tool_error(error: SeamkitError) -> str:
    """Return a message with the same wording as deepagents' built-in backends."""
    if isinstance(error, NotFound):
        return f"File not found: {error.filename}"
    if isinstance(error, EditMismatch):
        is_absent = str(error).startswith("the text to replace is not")
        return f"String {'not found' if is_absent else 'appears multiple times'}: {error}"
    return format_error(error)


@_return_errors_as(lambda error: protocol.ExecuteResponse(error, EXIT_CANNOT_EXECUTE))
async def _execute_command(
    sandbox: AsyncSandbox, command: str, *, timeout: int | None = None
) -> protocol.ExecuteResponse:
    result = await sandbox.shell.run(command, timeout=timeout or None)
    output = format_combined_output(sandbox, result)
    return protocol.ExecuteResponse(output, result.status, result.truncated)


@_return_errors_as(protocol.LsResult)
async def _list_directory(sandbox: AsyncSandbox, path: str) -> protocol.LsResult:
    entries = await sandbox.fs.list(_map_artifact_path(sandbox, path))
    return protocol.LsResult(entries=[_convert_entry(sandbox, path, entry) for entry in entries])


def _convert_entry(sandbox: AsyncSandbox, directory: str, entry: FileInfo) -> protocol.FileInfo:
    path = _get_absolute_path(sandbox, posixpath.join(directory, entry.name))
    timestamp = min(max(entry.modified, 0), MAX_TIMESTAMP)
    return protocol.FileInfo(
        path=sanitize_text(sandbox, path),
        is_dir=entry.kind == "directory",
        size=entry.size,
        modified_at=datetime.fromtimestamp(timestamp, UTC).isoformat(),
    )


@_return_errors_as(protocol.ReadResult)
async def _read_file(
    sandbox: AsyncSandbox, file_path: str, offset: int = 0, limit: int = 2000
) -> protocol.ReadResult:
    if limit <= 0:
        return protocol.ReadResult(file_data=_create_text_data(""), no_lines_requested=True)
    if _get_backend_read_file_type(file_path) != "text":
        return await _read_binary_file(sandbox, file_path)
    path = _map_artifact_path(sandbox, file_path)
    start_line = max(offset, 0) + 1
    page = await sandbox.fs.read_lines(
        path, start=start_line, count=limit, max_bytes=MAX_OUTPUT_BYTES
    )
    if not page.size:
        return protocol.ReadResult(file_data=_create_text_data(""))
    if start_line > page.total_lines:
        raise InvalidArgument(f"offset {offset} exceeds the file's {page.total_lines} lines")
    content = page.data.decode(errors="replace")
    if len(page.data) == MAX_OUTPUT_BYTES and not content.endswith("\n"):
        complete_lines = content[: content.rfind("\n") + 1]
        content = complete_lines or content + " [the rest of this line is omitted]"
    content = content.removesuffix("\n")
    end_line = min(start_line + content.count("\n"), page.total_lines)
    content = sandbox.redact(content).replace("\r\n", "\n").removesuffix("\r")
    return protocol.ReadResult(
        file_data=_create_text_data(content),
        total_lines=page.total_lines,
        start_line=start_line,
        end_line=end_line,
        next_offset=end_line if end_line < page.total_lines else None,
    )


async def _read_binary_file(sandbox: AsyncSandbox, file_path: str) -> protocol.ReadResult:
    path = _map_artifact_path(sandbox, file_path)
    if (await sandbox.fs.stat(path)).size > MAX_BINARY_BYTES:
        reason = f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes"
        return protocol.ReadResult(error=f"File '{file_path}': {reason}")
    content = base64.b64encode(await sandbox.fs.read_bytes(path)).decode()
    return protocol.ReadResult(file_data=protocol.FileData(content=content, encoding="base64"))


def _create_text_data(content: str) -> protocol.FileData:
    return protocol.FileData(content=content, encoding="utf-8")


@_return_errors_as(protocol.WriteResult)
async def _write_file(sandbox: AsyncSandbox, file_path: str, content: str) -> protocol.WriteResult:
    await sandbox.fs.write_text(_map_artifact_path(sandbox, file_path), content)
    return protocol.WriteResult(path=file_path)


@_return_errors_as(protocol.EditResult)
async def _edit_file(
    sandbox: AsyncSandbox,
    file_path: str,
    old_string: str,
    new_string: str,
    replace_all: bool = False,
) -> protocol.EditResult:
    path = _map_artifact_path(sandbox, file_path)
    result = await sandbox.fs.edit(path, old_string, new_string, replace_all=replace_all)
    return protocol.EditResult(path=file_path, occurrences=result.replacements)


@_return_errors_as(protocol.DeleteResult)
async def _delete_path(sandbox: AsyncSandbox, file_path: str) -> protocol.DeleteResult:
    await sandbox.fs.remove(_map_artifact_path(sandbox, file_path), recursive=True)
    return protocol.DeleteResult(path=file_path)


@_return_errors_as(protocol.GlobResult)
async def _glob_files(
    sandbox: AsyncSandbox, pattern: str, path: str | None = None
) -> protocol.GlobResult:
    if not path:
        pattern = _strip_workspace_prefix(sandbox, pattern)
    root = await _resolve_search_root(sandbox, path)
    is_included = _compile_path_filter(root, pattern)
    candidates = await sandbox.fs.glob(_translate_glob(pattern), root, limit=MAX_MATCHES)
    file_paths = (_get_absolute_path(sandbox, candidate) for candidate in candidates)
    return protocol.GlobResult(
        matches=[
            protocol.FileInfo(path=sanitize_text(sandbox, file_path), is_dir=False)
            for file_path in file_paths
            if is_included(file_path)
        ],
        truncated=candidates.truncated,
        truncation_reason="budget" if candidates.truncated else None,
    )


@_return_errors_as(protocol.GrepResult)
async def _grep_files(
    sandbox: AsyncSandbox,
    pattern: str,
    path: str | None = None,
    glob: str | None = None,
    *,
    max_count: int | None = None,
    ignore_case: bool = False,
) -> protocol.GrepResult:
    if glob and not path:
        glob = _strip_workspace_prefix(sandbox, glob)
    if max_count is None:
        max_count = MAX_MATCHES
    root = await _resolve_search_root(sandbox, path)
    is_included = _compile_path_filter(root, glob)
    candidates = await sandbox.fs.grep(
        ("(?i)" if ignore_case else "") + re.escape(pattern),
        root,
        glob=_translate_glob(glob) if glob else None,
        # Matches that `is_included` discards must not count towards `max_count`.
        limit=max(max_count, MAX_MATCHES) if glob else max_count,
    )
    matches = [
        protocol.GrepMatch(
            path=sanitize_text(sandbox, file_path),
            line=match.line,
            text=sanitize_text(sandbox, match.text),
        )
        for match in candidates
        if is_included(file_path := _get_absolute_path(sandbox, match.path))
    ]
    return protocol.GrepResult(
        matches=matches[:max_count], truncated=candidates.truncated or len(matches) > max_count
    )


async def _resolve_search_root(sandbox: AsyncSandbox, path: str | None) -> str:
    _, real_path = await sandbox.locate(_map_artifact_path(sandbox, path or "."))
    return real_path


def _compile_path_filter(root: str, glob: str | None) -> Callable[[str], bool]:
    """Return a predicate that applies deepagents' matcher for `glob` to an absolute path.

    That matcher treats leading dots differently from `sandbox.fs`.
    """
    if not glob:
        return lambda path: True
    try:
        matches_glob = compile_grep_include_glob(glob)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    return lambda path: matches_glob(
        posixpath.basename(path) if path == root else posixpath.relpath(path, root)
    )


def _strip_workspace_prefix(sandbox: AsyncSandbox, glob: str) -> str:
    """Anchor an absolute `glob` at the workspace.

    Models write absolute patterns because deepagents' built-in sandboxes search "/" by default.
    """
    for root in (sandbox.layout.workspace, "/workspace"):
        if glob.startswith(root + "/"):
            return glob.removeprefix(root)
    return glob


def _translate_glob(glob: str) -> str:
    """Return a pattern for `sandbox.fs` that matches a superset of deepagents' `glob`.

    In deepagents, a pattern without "/" matches at any depth, and a leading "/" is the search root.
    """
    return "./" + glob.lstrip("/") if "/" in glob else "**/" + glob


async def _upload_files(
    sandbox: AsyncSandbox, files: list[tuple[str, bytes]]
) -> list[protocol.FileUploadResponse]:
    responses = [protocol.FileUploadResponse(path) for path, _ in files]
    for response, (path, data) in zip(responses, files, strict=True):
        try:
            await sandbox.fs.write_bytes(_map_transfer_path(sandbox, path), data)
        except (OSError, InvalidArgument) as error:
            response.error = _format_transfer_error(error)
    return responses


async def _download_files(
    sandbox: AsyncSandbox, paths: list[str]
) -> list[protocol.FileDownloadResponse]:
    responses = [protocol.FileDownloadResponse(path) for path in paths]
    for response in responses:
        try:
            path = _map_transfer_path(sandbox, response.path)
            response.content = await sandbox.fs.read_bytes(path)
        except (OSError, InvalidArgument) as error:
            response.error = _format_transfer_error(error)
    return responses


def _format_transfer_error(error: Exception) -> str:
    """Return deepagents' code for `error`, or its message if there is no such code."""
    for error_class, code in TRANSFER_ERROR_CODES.items():
        if isinstance(error, error_class):
            return code
    return format_error(error)


def _map_transfer_path(sandbox: AsyncSandbox, path: str) -> str:
    if not path.startswith("/"):
        raise InvalidArgument(protocol.INVALID_PATH)
    return _map_artifact_path(sandbox, path)


def _map_artifact_path(sandbox: AsyncSandbox, path: str) -> str:
    """Map a path in `ARTIFACT_DIRECTORIES` into `sandbox.tmp`, because "/" is not writable."""
    is_artifact = path.startswith("/") and path.split("/")[1] in ARTIFACT_DIRECTORIES
    return sandbox.tmp + path if is_artifact else path


def _get_absolute_path(sandbox: AsyncSandbox, path: str) -> str:
    return posixpath.join(sandbox.layout.workspace, path)


def _create_methods[**P, R](
    operation: Operation[P, R],
) -> tuple[Callable[Concatenate[Any, P], R], Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]]:
    """Return a blocking method and an async method that call `operation`.

    Both have its signature, which deepagents inspects to detect optional parameters.
    """

    @functools.wraps(operation)
    def call_sync(self: DeepAgentsBackend, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._sandbox_loop.run_sync(lambda: operation(self._sandbox, *args, **kwargs))

    @functools.wraps(operation)
    async def call_async(self: DeepAgentsBackend, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._sandbox_loop.run_async(lambda: operation(self._sandbox, *args, **kwargs))

    return call_sync, call_async


class DeepAgentsBackend(protocol.SandboxBackendProtocol):
    """A backend for `create_deep_agent(backend=...)`. `box` may be async or blocking."""

    def __init__(self, box: loops.AnySandbox) -> None:
        self._sandbox_loop = loops.SandboxLoop(box)
        self._sandbox: AsyncSandbox = self._sandbox_loop.box

    @property
    def id(self) -> str:
        return self._sandbox.id

    execute, aexecute = _create_methods(_execute_command)
    ls, als = _create_methods(_list_directory)
    read, aread = _create_methods(_read_file)
    write, awrite = _create_methods(_write_file)
    edit, aedit = _create_methods(_edit_file)
    delete, adelete = _create_methods(_delete_path)
    glob, aglob = _create_methods(_glob_files)
    grep, agrep = _create_methods(_grep_files)
    upload_files, aupload_files = _create_methods(_upload_files)
    download_files, adownload_files = _create_methods(_download_files)

"""The `files` plugin: read, write, edit, list, glob and grep."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import (
    FileChanged,
    InvalidArgument,
    IsADirectory,
    NotADirectory,
    NotFound,
)
from seamkit.capabilities.fs import FileInfo, Page, ResultList
from seamkit.capabilities.manifest import Filesystem, Manifest
from seamkit.capabilities.tools import Image, ToolResult, tool

MANIFEST = Manifest(
    "files",
    permissions=("fs.read", "fs.write", "image.read"),
    filesystem=Filesystem(read=("*",), write=("*",)),
)

MAX_BODY_LENGTH = 28_500
"""In characters. With the trailing notices, a result stays within a tool's limit of 30,000."""
MAX_LINE_LENGTH = 2000
MAX_IMAGE_SIZE = 5_000_000
_PAGE_BYTES = 4 * (MAX_BODY_LENGTH + MAX_LINE_LENGTH)
_MAX_RESULTS = 1000
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a[^\0]{0,1000}\0",
    "image/webp": rb"(?s)RIFF....WEBP",
}
_GREP_SYNTAX_HINTS = {
    r"\\\|": r"Note that \| matches a bar: write a|b for either.",
    r"\\[<>]": r"A word boundary is \b.",
    r"\\n|\n": "Each line is matched on its own.",
}
"""Advice for syntax that has a different meaning in other grep implementations."""
_TILDE_ADVICE = "~ is not expanded here: give the full path, which `echo ~` shows."


@tool(read_only=True, idempotent=True)
async def read(ctx: Context, path: str, offset: int = 1, limit: int = 2000) -> str | ToolResult:
    """Read a text file, as numbered lines, or look at a PNG, JPEG, GIF or WebP image.

    A relative `path` starts at the workspace. Shows up to `limit` lines from line `offset`,
    counting from 1. The number and tab before each line are not part of the file.
    """
    if offset < 0 or limit < 1:
        raise InvalidArgument("offset is a line number, from 1, and limit must be at least 1.")
    start = max(offset, 1)
    try:
        page = await ctx.fs.read_lines(
            path, start=start, count=min(limit, MAX_BODY_LENGTH), max_bytes=_PAGE_BYTES
        )
    except IsADirectory:
        raise IsADirectory(
            f"{_format_path(path)} is a directory. Use list to see its entries."
        ) from None
    except NotFound:
        raise _build_not_found_error(path) from None
    _get_known_versions(ctx)[page.path] = page.version
    for media_type, signature in _IMAGE_SIGNATURES.items():
        if start == 1 and re.match(signature, page.data):
            return await _read_image(ctx, path, page.size, media_type)
    if start == 1 and page.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (
            f"{_format_path(path)} is UTF-16 text, not UTF-8. "
            "Show it with `iconv -f UTF-16 -t UTF-8`."
        )
    if b"\0" in page.data[:8000]:
        return (
            f"{_format_path(path)} is a binary file of {_format_size(page.size)}. "
            "Inspect it with a command."
        )
    if not page.size:
        return f"{_format_path(path)} is empty."
    if start > page.total_lines:
        line_count = _format_count(page.total_lines, "line")
        raise InvalidArgument(
            f"offset {start} is past the end: {_format_path(path)} has {line_count}."
        )
    if b"\r\n" in page.data:
        _get_crlf_paths(ctx).add(page.path)
    return _format_page(page, start)


@tool(idempotent=True)
async def write(ctx: Context, path: str, content: str) -> str:
    """Create a file, with its directories, or replace all of its content.

    Refuses if the file has changed since you read it. To change part of a file, use edit.
    """
    if path.startswith("~/") and not await ctx.fs.exists("~"):
        # The obvious command to delete a directory named ~ deletes the home directory.
        raise InvalidArgument(_TILDE_ADVICE)
    try:
        result = await ctx.fs.write_text(path, content, expect=_get_known_versions(ctx))
    except FileChanged:
        raise FileChanged(
            f"{_format_path(path)} has changed since you last read or wrote it, so it was not "
            "written. Read it again, then write or edit."
        ) from None
    _get_known_versions(ctx)[result.path] = result.version
    text = f"Wrote {_format_size(len(content.encode()))} to {_format_path(path)}."
    if result.path in _get_crlf_paths(ctx) and "\n" in content and "\r\n" not in content:
        text += " Its lines ended in CRLF, which read does not show, and now end in LF."
    _get_crlf_paths(ctx).discard(result.path)
    return text


@tool
async def edit(ctx: Context, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace the text `old` with `new` in a file, and leave the rest as it is.

    `old` must match exactly, with its indentation and without line numbers. It must occur once,
    unless `replace_all` is set. The file keeps its own line ends.
    """
    if old and old == new:
        raise InvalidArgument("old and new are the same, so nothing would change.")
    try:
        result = await ctx.fs.edit(path, old, new, replace_all=replace_all)
    except NotFound:
        raise _build_not_found_error(path) from None
    # An edit does not show the model other changes to the file, so a stale version stays stale.
    if _get_known_versions(ctx).get(result.path) == result.previous_version:
        _get_known_versions(ctx)[result.path] = result.version
    return f"Made {_format_count(result.replacements, 'replacement')} in {_format_path(path)}."


@tool(name="list", read_only=True, idempotent=True)
async def list_directory(ctx: Context, path: str = ".") -> str:
    """List one directory, with the size of each file. The name of a directory ends in /."""
    try:
        entries = await ctx.fs.list(path)
    except NotADirectory:
        raise NotADirectory(
            f"{_format_path(path)} is not a directory. Use read for a file."
        ) from None
    except NotFound:
        raise _build_not_found_error(path) from None
    empty_message = "Nothing to show." if entries.skipped else f"{_format_path(path)} is empty."
    return _format_results(
        entries, map(_format_entry, entries), empty_message, "Use glob to find the others."
    )


@tool(read_only=True, idempotent=True)
async def glob(ctx: Context, pattern: str, path: str = ".", ignored: bool = False) -> str:
    """Find files by name beneath the directory `path`.

    In `pattern`, * and ? match within a name, ** matches any directories, and {a,b} either:
    `*.md` looks only in `path` itself, `**/*.{md,txt}` everywhere beneath it. Files that git
    ignores are left out unless `ignored` is set.
    """
    paths = await ctx.fs.glob(pattern, path, limit=_MAX_RESULTS, ignored=ignored)
    empty_message = f"No files match.{_get_glob_hints(pattern, ignored)}"
    if "/" not in pattern:
        empty_message += f" To look in subdirectories too, use **/{_format_path(pattern)}"
    return _format_results(
        paths, map(_format_path, paths), empty_message, "Narrow the pattern or the path."
    )


@tool(read_only=True, idempotent=True)
async def grep(
    ctx: Context, pattern: str, path: str = ".", glob: str | None = None, ignored: bool = False
) -> str:
    """Find the lines that match a Python regular expression, as file:line:text.

    Start `pattern` with (?i) to ignore case. `path` is a directory or a file. `glob` selects the
    files, as in `*.py` or `src/**/*.{ts,tsx}`. Binary files are left out, and so are files that
    git ignores unless `ignored` is set.
    """
    matches = await ctx.fs.grep(pattern, path, glob=glob, limit=_MAX_RESULTS, ignored=ignored)
    lines = (f"{_format_path(match.path)}:{match.line}:{match.text}" for match in matches)
    hints = [hint for syntax, hint in _GREP_SYNTAX_HINTS.items() if re.search(syntax, pattern)]
    empty_message = " ".join(["No matches.", *hints])
    if (
        glob
        and not matches
        and not await ctx.fs.grep("", path, glob=glob, limit=1, ignored=ignored)
    ):
        empty_message = "No matches: the glob, which starts from path, selects no text file."
        empty_message += _get_glob_hints(glob, ignored)
    return _format_results(
        matches, lines, empty_message, "Narrow the pattern, the path or the glob."
    )


TOOLS = (read, write, edit, list_directory, glob, grep)


def _get_known_versions(ctx: Context) -> dict[str, str]:
    """Return the version of each file that the model last read or wrote, by real path."""
    versions: dict[str, str] = ctx.state.setdefault("versions", {})
    return versions


def _get_crlf_paths(ctx: Context) -> set[str]:
    """Return the real paths of the files that had CRLF line endings when the model read them."""
    paths: set[str] = ctx.state.setdefault("crlf", set())
    return paths


def _build_not_found_error(path: str) -> NotFound:
    advice = _TILDE_ADVICE if path.startswith("~") else "Use list or glob to find the right name."
    return NotFound(f"{_format_path(path)} does not exist. {advice}")


def _get_glob_hints(pattern: str, ignored: bool) -> str:
    hints = r" [ab] is a or b: for a bracket in a name, write \[." if "[" in pattern else ""
    return hints if ignored else f"{hints} Files that git ignores were excluded."


async def _read_image(ctx: Context, path: str, size: int, media_type: str) -> ToolResult:
    text = f"{_format_path(path)} is an image ({media_type}, {_format_size(size)})."
    if size > MAX_IMAGE_SIZE:
        raise InvalidArgument(
            f"{text} The limit is {_format_size(MAX_IMAGE_SIZE)}: read a smaller copy."
        )
    return ToolResult(text, images=(Image(await ctx.fs.read_bytes(path), media_type),))


def _format_page(page: Page, start: int) -> str:
    """Return the lines, numbered from `start`, and the offset of the next page if there is one."""
    text = page.data.decode("utf-8-sig" if start == 1 else "utf-8", "replace")
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    if len(page.data) == _PAGE_BYTES and len(lines) > 1:
        lines.pop()  # It may be incomplete.
    output_lines = _take_within_length(
        f"{line_number:>6}\t{_truncate_line(line)}" for line_number, line in enumerate(lines, start)
    )
    end = start + len(output_lines) - 1
    if end < page.total_lines:
        output_lines.append(
            f"[Lines {start}-{end} of {page.total_lines}. Continue with offset={end + 1}.]"
        )
    return "\n".join(output_lines)


def _truncate_line(line: str) -> str:
    if len(line) <= MAX_LINE_LENGTH:
        return line
    notice = f"[line truncated at {MAX_LINE_LENGTH} characters; grep shows other parts of it]"
    return f"{line[:MAX_LINE_LENGTH]}… {notice}"


def _format_results(
    results: ResultList[Any], lines: Iterable[str], empty_message: str, truncation_advice: str
) -> str:
    output_lines = _take_within_length(lines)
    if results.truncated or len(output_lines) < len(results):
        total = f"more than {len(results)}" if results.truncated else len(results)
        output_lines.append(f"[The first {len(output_lines)} of {total}. {truncation_advice}]")
    text = "\n".join(output_lines or [empty_message])
    return f"{text}\n{_format_skipped(results.skipped)}" if results.skipped else text


def _format_skipped(paths: Sequence[str]) -> str:
    items = _take_within_length(map(_format_path, paths[:20]), max_length=800)
    if len(items) < len(paths):
        items.append(f"{len(paths) - len(items)} more")
    return f"[Skipped, as denied or unreadable: {', '.join(items)}]"


def _take_within_length(lines: Iterable[str], max_length: int = MAX_BODY_LENGTH) -> list[str]:
    """Return the leading lines that fit in `max_length` characters, with their separators."""
    fitting_lines, length = [], 0
    for line in lines:
        length += len(line) + 1
        if length > max_length:
            break
        fitting_lines.append(line)
    return fitting_lines


def _format_entry(info: FileInfo) -> str:
    if info.kind == "directory":
        return _format_path(info.name + "/")
    detail = {"file": _format_size(info.size), "symlink": "symlink"}.get(info.kind, "special file")
    return f"{_format_path(info.name)}  ({detail})"


def _format_path(path: str) -> str:
    """Return `path` as a JSON string if a model could not reproduce it from plain text."""
    is_legible = path.isprintable() and unicodedata.is_normalized("NFC", path)
    return path if is_legible and path == path.strip() and path[:1] != '"' else json.dumps(path)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_size(size: int) -> str:
    return _format_count(size, "byte")

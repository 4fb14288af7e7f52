"""Formats the difference between two versions of a file as a patch for `git apply`."""

import base64
import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from seamkit.providers.workspace.checkpoints.line_matching import AnchoredMatcher

SYMLINK_MODE = "120000"
CONTEXT_LINE_COUNT = 3

_BINARY_LINE_SIZE = 52
_ESCAPES = {"\t": r"\t", "\n": r"\n", '"': r"\"", "\\": r"\\"}


class Blob(NamedTuple):
    mode: str
    """The octal git mode, such as "100644"."""
    content: bytes

    @property
    def object_id(self) -> str:
        blob = b"blob %d\0%s" % (len(self.content), self.content)
        return hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def format_file_patch(path: str, old: Blob | None, new: Blob | None) -> Iterator[str]:
    """Yield the lines of the patch. None means that the file does not exist."""
    if old == new:
        return
    if old and new and (old.mode == SYMLINK_MODE) != (new.mode == SYMLINK_MODE):
        yield from format_file_patch(path, old, None)
        yield from format_file_patch(path, None, new)
        return
    old_name, new_name = _quote_path(f"a/{path}"), _quote_path(f"b/{path}")
    yield f"diff --git {old_name} {new_name}\n"
    yield from _format_header(old, new)
    old_content, new_content = (blob.content if blob else b"" for blob in (old, new))
    if old_content == new_content:
        return
    if not (_is_text(old_content) and _is_text(new_content)):
        yield from (
            "GIT binary patch\n",
            *_format_binary_literal(new_content),
            *_format_binary_literal(old_content),
        )
        return
    name_suffix = "\t\n" if " " in path and old_name[0] != '"' else "\n"
    yield f"--- {old_name}{name_suffix}" if old else "--- /dev/null\n"
    yield f"+++ {new_name}{name_suffix}" if new else "+++ /dev/null\n"
    yield from _format_hunks(_split_lines(old_content), _split_lines(new_content))


def _format_header(old: Blob | None, new: Blob | None) -> Iterator[str]:
    object_ids = "..".join(blob.object_id if blob else "0" * 40 for blob in (old, new))
    if old and new and old.mode == new.mode:
        yield f"index {object_ids} {old.mode}\n"
        return
    if old:
        yield f"old mode {old.mode}\n" if new else f"deleted file mode {old.mode}\n"
    if new:
        yield f"new mode {new.mode}\n" if old else f"new file mode {new.mode}\n"
    if not (old and new and old.content == new.content):
        yield f"index {object_ids}\n"


def _quote_path(path: str) -> str:
    if re.fullmatch(r"[ !#-\[\]-~]*", path):
        return path
    escaped = (
        _ESCAPES.get(chr(byte), chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
        for byte in os.fsencode(path)
    )
    return f'"{"".join(escaped)}"'


def _is_text(content: bytes) -> bool:
    """Content that is not UTF-8 is treated as binary, so that the patch is always valid text."""
    try:
        return "\0" not in content.decode()
    except UnicodeDecodeError:
        return False


def _split_lines(content: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", content.decode())


def _format_binary_literal(content: bytes) -> Iterator[str]:
    yield f"literal {len(content)}\n"
    compressed = zlib.compress(content)
    for offset in range(0, len(compressed), _BINARY_LINE_SIZE):
        chunk = compressed[offset : offset + _BINARY_LINE_SIZE]
        # The size of the chunk is encoded as A-Z for 1-26, and as a-z for 27-52.
        size_letter = chr(64 + len(chunk) if len(chunk) <= 26 else 70 + len(chunk))
        yield f"{size_letter}{base64.b85encode(chunk, pad=True).decode()}\n"
    yield "\n"


def _format_hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in AnchoredMatcher(old, new).get_grouped_opcodes(CONTEXT_LINE_COUNT):
        first, last = group[0], group[-1]
        yield f"@@ -{_format_range(first[1], last[2])} +{_format_range(first[3], last[4])} @@\n"
        for tag, old_start, old_end, new_start, new_end in group:
            yield from _prefix_lines(" " if tag == "equal" else "-", old[old_start:old_end])
            if tag != "equal":
                yield from _prefix_lines("+", new[new_start:new_end])


def _format_range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _prefix_lines(prefix: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield prefix + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n")

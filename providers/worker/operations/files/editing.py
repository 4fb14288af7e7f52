"""Replacing text in a file's bytes. No byte outside a match changes.

A model does not see carriage returns, so "\\n" in the old text matches both LF and CRLF, and in
the new text it becomes the file's line ending. Text that contains "\\r" is taken literally, as is
any text in a binary file.
"""

from __future__ import annotations

import re
from itertools import islice

from seamkit.providers.portable.fs.regular_files import UTF16_BYTE_ORDER_MARKS
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.worker.operations.files.mismatch import explain_mismatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_CRLF = b"\r\n"
_MAX_REPORTED_MATCHES = 5


class TextReplacement:
    """The replacement of every occurrence of `old` in `content` with `new`."""

    def __init__(self, content: bytes, old: bytes, new: bytes) -> None:
        self._content, self._old, self._new = content, old, new
        self._normalizes_newlines = (
            (b"\n" in old or b"\n" in new)
            and b"\r" not in old
            and _CRLF in content
            and b"\0" not in content
        )
        self._normalized = content.replace(_CRLF, b"\n") if self._normalizes_newlines else content
        self.match_count = self._normalized.count(old)

    def require_match(self, path: str, replace_all: bool) -> None:
        """Raise `EDIT_MISMATCH` unless there is one match, or several with `replace_all`."""
        is_utf16 = self._content.startswith(UTF16_BYTE_ORDER_MARKS) and b"\0" in self._content
        if is_utf16 and b"\0" not in self._old:  # One ASCII letter would match half a code unit.
            raise WorkerError(
                ErrorCode.EDIT_MISMATCH,
                f"{path} is UTF-16, and edit works on UTF-8. Convert it with iconv.",
            )
        if not self.match_count:
            explanation = explain_mismatch(self._content, self._old)
            raise WorkerError(
                ErrorCode.EDIT_MISMATCH, f"the text to replace is not in {path}. {explanation}"
            )
        if replace_all:
            return
        # Overlapping matches are ambiguous too.
        offsets = list(islice(self._find_matches(step=1), _MAX_REPORTED_MATCHES))
        if len(offsets) > 1:
            line_numbers = dict.fromkeys(
                str(self._normalized.count(b"\n", 0, offset) + 1) for offset in offsets
            )
            ellipsis = ", ..." if self.match_count > len(offsets) else ""
            raise WorkerError(
                ErrorCode.EDIT_MISMATCH,
                f"the text to replace is in {path} {max(self.match_count, len(offsets))} times "
                f"(line {', '.join(line_numbers)}{ellipsis}). Include more of the surrounding "
                "text to make it unique, or set replace_all.",
            )

    def iterate_segments(self) -> Iterator[bytes | memoryview]:
        """Yield the new content: unchanged segments and replacements, alternately."""
        view, content_offset, normalized_offset = memoryview(self._content), 0, 0
        for match_offset in self._find_matches(step=len(self._old)):
            start = self._advance_offset(content_offset, match_offset - normalized_offset)
            end = self._advance_offset(start, len(self._old))
            yield view[content_offset:start]
            yield self._build_replacement(start, end)
            content_offset, normalized_offset = end, match_offset + len(self._old)
        yield view[content_offset:]

    def _find_matches(self, step: int) -> Iterator[int]:
        """Yield the offsets of matches in the normalized text, at least `step` bytes apart."""
        offset = self._normalized.find(self._old)
        while offset >= 0:
            yield offset
            offset = self._normalized.find(self._old, offset + step)

    def _advance_offset(self, offset: int, length: int) -> int:
        """Return the offset in the content that is `length` normalized bytes after `offset`."""
        while length and self._normalizes_newlines:
            end = offset + length + self._content.startswith(_CRLF, offset + length - 1)
            length -= end - offset - self._content.count(_CRLF, offset, end)
            offset = end
        return offset + length

    def _build_replacement(self, start: int, end: int) -> bytes:
        """Give each new line the ending of the line it replaces, or of the last replaced line."""
        if not self._normalizes_newlines or b"\r" in self._new or b"\n" not in self._new:
            return self._new
        endings = re.findall(rb"\r?\n", self._content[start:end]) or [self._get_line_ending(end)]
        *lines, last_line = self._new.split(b"\n")
        terminated_lines = (
            line + endings[min(index, len(endings) - 1)] for index, line in enumerate(lines)
        )
        return b"".join(terminated_lines) + last_line

    def _get_line_ending(self, offset: int) -> bytes:
        """Return the first line ending after `offset`, or else the file's last."""
        newline_offset = self._content.find(b"\n", offset)
        if newline_offset < 0:
            newline_offset = self._content.rfind(b"\n")
        return _CRLF if self._content[newline_offset - 1 : newline_offset] == b"\r" else b"\n"

"""Finding the lines of files that match a pattern, while decoding as few lines as possible."""

from __future__ import annotations

import errno
import os
import re
from ctypes import PyDLL, byref, c_char, c_size_t, c_void_p
from itertools import compress, count

from seamkit.providers.portable.fs.regular_files import (
    SAFE_OPEN_FLAGS,
    UTF16_BYTE_ORDER_MARKS,
    create_os_error,
)
from seamkit.providers.portable.protocol.messages.files import GrepBatch, LinePattern
from seamkit.providers.worker.operations.files.result_stream import BATCH_SIZE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

MAX_EXCERPT_LENGTH = 1000
_BLOCK_SIZE = 1 << 20
_MAX_LINE_SIZE = 64 << 20
_BINARY_PROBE_SIZE = 8000  # As in git: a file with a NUL in this many leading bytes is binary.

_memmem = PyDLL(None).memmem  # Four times as fast as `bytes.find`.
_memmem.argtypes, _memmem.restype = (c_void_p, c_size_t, c_void_p, c_size_t), c_void_p


class LineMatcher:
    """Searches files for `pattern`. A binary file is searched only if it is the search's root."""

    def __init__(self, pattern: LinePattern, *, root_is_directory: bool) -> None:
        self._search_line = re.compile(pattern["regex"]).search
        self._required_literals = [
            [literal.encode() for literal in literals] for literals in pattern["required_literals"]
        ]
        self._ignore_case = pattern["ignore_case"]
        self._root_is_directory = root_is_directory

    def create_batch(self, skipped_paths: list[str]) -> GrepBatch:
        return GrepBatch(
            paths=[],
            line_numbers=[],
            lines=[],
            skipped_paths=skipped_paths,
            root_is_directory=self._root_is_directory,
        )

    def search_files(self, paths: list[str]) -> Iterator[GrepBatch]:
        """Yield the matching lines in order, and the paths that cannot be searched."""
        buffer = bytearray(_BLOCK_SIZE)  # Allocating one per file would double the time.
        batch = self.create_batch([])
        for path in paths:
            try:
                fd = os.open(path, os.O_RDONLY | SAFE_OPEN_FLAGS)
                try:
                    for line_number, line in self._search_file(fd, buffer):
                        batch["paths"].append(path)
                        batch["line_numbers"].append(line_number)
                        batch["lines"].append(line)
                        if len(batch["lines"]) >= BATCH_SIZE:
                            yield batch
                            batch = self.create_batch([])
                finally:
                    os.close(fd)
            except FileNotFoundError:
                pass
            except OSError:
                batch["skipped_paths"].append(path)
        if batch["paths"] or batch["skipped_paths"]:
            yield batch

    def _search_file(self, fd: int, buffer: bytearray) -> Iterable[tuple[int, str]]:
        """Return the number and the text of each matching line."""
        size = os.readv(fd, (buffer,))
        if buffer.find(0, 0, min(size, _BINARY_PROBE_SIZE)) >= 0:
            if buffer.startswith(UTF16_BYTE_ORDER_MARKS):  # Text that may match: report it.
                raise create_os_error(errno.EILSEQ, "")
            if self._root_is_directory:
                return ()
        next_byte = os.read(fd, 1)
        # Most files are one block that lacks a required literal, and need no further work.
        if not next_byte and not self._has_required_literals(buffer, size):
            return ()
        return self._search_blocks(_read_blocks(fd, buffer[:size] + next_byte))

    def _has_required_literals(self, buffer: bytearray, size: int) -> bool:
        data = buffer[: size + 1].lower() if self._ignore_case else buffer
        pointer = byref(c_char.from_buffer(data))
        for literals in self._required_literals:
            for literal in literals:
                if _memmem(pointer, size, literal, len(literal)):
                    break
            else:
                return False
        return True

    def _search_blocks(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
        search_block = (
            self._search_lines_with_literals if self._required_literals else self._search_all_lines
        )
        first_line_number, previous_block = 1, b""
        for block in blocks:
            first_line_number += previous_block.count(b"\n")
            previous_block = block
            for line_number, line in search_block(block, first_line_number):
                is_long = len(line) > MAX_EXCERPT_LENGTH
                yield line_number, self._get_excerpt(line) if is_long else line

    def _search_all_lines(self, block: bytes, line_number: int) -> Iterator[tuple[int, str]]:
        lines = block.decode("utf-8", "replace").replace("\r\n", "\n").split("\n")
        if not lines[-1]:
            lines.pop()
        return compress(zip(count(line_number), lines), map(self._search_line, lines))

    def _search_lines_with_literals(
        self, block: bytes, line_number: int
    ) -> Iterator[tuple[int, str]]:
        data = block.lower() if self._ignore_case else block
        line_spans = set()
        for literal in self._required_literals[0]:
            offset = data.find(literal)
            while offset >= 0:
                end = data.find(b"\n", offset) + 1 or len(block)
                line_spans.add((data.rfind(b"\n", 0, offset) + 1, end))
                offset = data.find(literal, end)
        counted_offset = 0
        for start, end in sorted(line_spans):
            line = block[start:end].decode("utf-8", "replace")
            line = line[:-2] if line.endswith("\r\n") else line.rstrip("\n")
            if self._search_line(line):  # Counting newlines is slow, so only a match does it.
                line_number += block.count(b"\n", counted_offset, start)
                counted_offset = start
                yield line_number, line

    def _get_excerpt(self, line: str) -> str:
        """Return `MAX_EXCERPT_LENGTH` characters of the matching `line`, around the match."""
        match = self._search_line(line)
        assert match
        start = max(match.start() - 100, 0)
        end = start + MAX_EXCERPT_LENGTH - 2
        return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


def _read_blocks(fd: int, initial_data: bytearray) -> Iterator[bytes]:
    """Yield `initial_data` and the rest of the file in blocks of whole lines, without a BOM."""
    pending = initial_data[3:] if initial_data.startswith(b"\xef\xbb\xbf") else initial_data
    while chunk := os.read(fd, _BLOCK_SIZE):
        end = chunk.rfind(b"\n") + 1
        if end:
            yield bytes(pending) + chunk[:end]
            pending.clear()
        pending += chunk[end:]
        if len(pending) > _MAX_LINE_SIZE:
            raise create_os_error(errno.EFBIG, "")
    yield bytes(pending)

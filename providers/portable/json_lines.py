"""JSON Lines: one JSON value per line, for streams between host and worker and for log files."""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

_PADDING = "\ufeff \t\r\n"
"""Ignored around a value: whitespace, and the byte order mark that an editor may add."""

_encode_compact = json.JSONEncoder(separators=(",", ":")).encode
_decode_prefix = json.JSONDecoder().raw_decode


class InvalidLine(ValueError):
    """A line is not exactly one JSON value, or the stream ended in the middle of a line."""


class LineTooLong(InvalidLine):
    """A line exceeds the decoder's `max_line_length`."""


def encode_line(record: object, *, compact: bool = True) -> bytes:
    """Return `record` as ASCII JSON and a newline. `compact` omits spaces after "," and ":"."""
    return (_encode_compact(record) if compact else json.dumps(record)).encode() + b"\n"


def decode_line(line: bytes | bytearray) -> Any:
    """Return the value in `line`, whose newline is optional.

    Raises:
        InvalidLine: `line` is not UTF-8, is nested too deeply, or is not exactly one value.
    """
    try:
        text = line.decode().strip(_PADDING)
        record, end_index = _decode_prefix(text)
    except (ValueError, RecursionError) as error:
        raise InvalidLine(f"invalid JSON: {error}") from None
    if end_index != len(text):
        raise InvalidLine(f"invalid JSON: extra data at column {end_index + 1}")
    return record


class LineDecoder:
    """Decodes a stream that arrives in chunks, and buffers at most `max_line_length` bytes of it.

    With `ends_at_empty_line`, an empty line ends the records, and `remainder` holds the bytes
    that follow it. Otherwise an empty line is invalid.
    """

    def __init__(self, max_line_length: int, *, ends_at_empty_line: bool = False) -> None:
        self.has_ended = False
        self._max_line_length = max_line_length
        self._ends_at_empty_line = ends_at_empty_line
        self._buffer = bytearray()

    @property
    def remainder(self) -> bytes:
        """The bytes that were fed and not decoded."""
        return bytes(self._buffer)

    def feed(self, chunk: bytes) -> list[Any]:
        """Return the records whose lines `chunk` completes.

        Raises:
            LineTooLong: a line, complete or not, exceeds `max_line_length`.
            InvalidLine: a complete line is not one JSON value.
        """
        buffer = self._buffer
        search_start = len(buffer)
        buffer += chunk
        records = []
        while not self.has_ended:
            newline_index = buffer.find(b"\n", search_start)
            if (len(buffer) if newline_index < 0 else newline_index) > self._max_line_length:
                raise LineTooLong(f"a line exceeds the limit of {self._max_line_length} bytes")
            if newline_index < 0:
                break
            if newline_index == 0 and self._ends_at_empty_line:
                self.has_ended = True
            else:
                records.append(decode_line(buffer[:newline_index]))
            del buffer[: newline_index + 1]
            search_start = 0
        return records

    def finish(self) -> None:
        """Call at the end of the stream. Raise `InvalidLine` if the stream is truncated."""
        if self.has_ended:
            return
        if self._buffer:
            raise InvalidLine(f"the stream ended after {len(self._buffer)} bytes of a line")
        if self._ends_at_empty_line:
            raise InvalidLine("the stream ended without the terminating empty line")


class LogReader:
    """Iterates over the records in a log's `lines`, which keep their newlines, as a file's do.

    Blank lines are skipped. So is an invalid last line without a newline: its writer crashed or
    is still writing. Any other invalid line raises `InvalidLine`.
    """

    def __init__(self, lines: Iterable[bytes]) -> None:
        self._lines = lines
        self.line_number = 0
        """The 1-based number of the line that was read last."""
        self.end_offset = 0
        """The byte offset at which the last record's line ends."""

    def __iter__(self) -> Iterator[Any]:
        offset = 0
        for line in self._lines:
            self.line_number += 1
            offset += len(line)
            try:
                record = decode_line(line)
            except InvalidLine:
                if not line.endswith(b"\n"):
                    return
                if line.decode(errors="replace").strip(_PADDING):
                    raise
            else:
                self.end_offset = offset
                yield record

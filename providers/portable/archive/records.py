"""The archive format: a sequence of small records, parents first, and then an END record.

A record is a header, a path and a body. The content of a file starts in the body of its FILE
record and continues in MORE records. The path "" is the root of the tree. The decoder treats the
sender as untrusted.
"""

from __future__ import annotations

import os
import struct

from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Generator, Iterable

DIRECTORY, FILE, SYMLINK, MORE, END = range(1, 6)
MAX_PATH_LENGTH = 4096
MAX_DEPTH = 128
MAX_MEMBERS = 2_000_000

_HEADER = struct.Struct("!BHqQHI")  # kind, mode, mtime_ns, size, path length, body length
_INVALID_COMPONENTS = frozenset(("", ".", ".."))
_RECORD_COST = 1024
"""Counted for each record when filling a chunk. Extracting a small file takes time too, so
chunks of small files are sent early to keep the receiver busy."""


class InvalidArchive(Exception):
    """The sender violated the archive format or its limits."""


class Record:
    """One record. For a FILE, `size` is an upper bound on the length of the whole content."""

    __slots__ = ("body", "kind", "mode", "mtime_ns", "path", "size")

    def __init__(
        self, kind: int, path: str, mode: int, mtime_ns: int, size: int, body: bytes
    ) -> None:
        self.kind = kind
        self.path = path
        self.mode = mode
        self.mtime_ns = mtime_ns
        self.size = size
        self.body = body


def encode_record(
    kind: int, path: str = "", mode: int = 0, mtime_ns: int = 0, size: int = 0, body: bytes = b""
) -> bytes:
    encoded_path = os.fsencode(path)
    mtime_ns = mtime_ns if abs(mtime_ns) < 1 << 63 else 0
    header = _HEADER.pack(kind, mode, mtime_ns, size, len(encoded_path), len(body))
    return header + encoded_path + body


def join_into_chunks(records: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Join encoded `records` into chunks, and append the END record."""
    batch: list[bytes] = []
    batch_cost = 0
    for record in records:
        batch.append(record)
        batch_cost += len(record) + _RECORD_COST
        if batch_cost >= READ_CHUNK_SIZE:
            yield b"".join(batch)
            batch, batch_cost = [], 0
    yield b"".join(batch) + encode_record(END)


def select_members(archive: bytes, paths: Container[str]) -> bytes:
    """Return `archive` without the members that are not in `paths`."""
    decoder = RecordDecoder()
    records, is_selected = [], False
    for record in decoder.feed(archive):
        is_selected = is_selected if record.kind == MORE else record.path in paths
        if is_selected:
            records.append(
                encode_record(
                    record.kind, record.path, record.mode, record.mtime_ns, record.size, record.body
                )
            )
    decoder.finish()
    return b"".join(records) + encode_record(END)


def is_within_limits(path: str) -> bool:
    """Return whether `path` satisfies `MAX_PATH_LENGTH` and `MAX_DEPTH`."""
    length = len(path) if path.isascii() else len(os.fsencode(path))
    return length <= MAX_PATH_LENGTH and path.count("/") < MAX_DEPTH


def validate_member_path(path: str) -> None:
    """Raise `InvalidArchive` unless `path` is relative, normalized and within the limits."""
    if "\0" in path or not _INVALID_COMPONENTS.isdisjoint(path.split("/")):
        raise InvalidArchive(f"the path {path!r:.200} is not a normalized relative path")
    if not is_within_limits(path):
        raise InvalidArchive(
            f"the path {path!r:.200} exceeds {MAX_DEPTH} components or {MAX_PATH_LENGTH} bytes"
        )


class RecordDecoder:
    """Decodes chunks into validated records. It buffers at most one incomplete record."""

    def __init__(self) -> None:
        self._buffer = b""
        self._member_count = 0
        self._remaining_file_size = 0
        self._has_ended = False

    def feed(self, chunk: bytes) -> list[Record]:
        """Return the records that `chunk` completes, except END."""
        data, offset, records = self._buffer + chunk, 0, []
        while len(data) - offset >= _HEADER.size:
            kind, mode, mtime_ns, size, path_length, body_length = _HEADER.unpack_from(data, offset)
            if path_length > MAX_PATH_LENGTH or body_length > READ_CHUNK_SIZE:
                raise InvalidArchive(f"a record is too long: {path_length=}, {body_length=}")
            body_offset = offset + _HEADER.size + path_length
            if body_offset + body_length > len(data):
                break
            path = os.fsdecode(data[body_offset - path_length : body_offset])
            offset = body_offset + body_length
            record = Record(kind, path, mode, mtime_ns, size, data[body_offset:offset])
            self._validate_record(record)
            if kind != END:
                records.append(record)
        self._buffer = data[offset:]
        return records

    def finish(self) -> None:
        """Call at the end of the stream. Raise `InvalidArchive` if the archive is incomplete."""
        if self._buffer or not self._has_ended:
            raise InvalidArchive("the archive is truncated")

    def _validate_record(self, record: Record) -> None:
        if self._has_ended:
            raise InvalidArchive("a record follows the END record")
        if not DIRECTORY <= record.kind <= END:
            raise InvalidArchive(f"a record has the unknown kind {record.kind}")
        if record.kind == END:
            self._has_ended = True
            return
        if record.kind != MORE:
            self._validate_member(record)
            self._remaining_file_size = record.size if record.kind == FILE else 0
        if record.kind in (FILE, MORE):
            self._remaining_file_size -= len(record.body)
            if self._remaining_file_size < 0 or (record.kind == MORE and not record.body):
                raise InvalidArchive("a content record is empty or exceeds the declared file size")

    def _validate_member(self, record: Record) -> None:
        # Only the first member may be the root, and the root may not be a symlink.
        if record.path or self._member_count or record.kind == SYMLINK:
            validate_member_path(record.path)
        self._member_count += 1
        if self._member_count > MAX_MEMBERS:
            raise InvalidArchive(f"the archive has more than {MAX_MEMBERS:,} members")
        if record.mode & ~0o777:
            raise InvalidArchive(f"{record.path!r} has a setuid, setgid or sticky bit")
        if record.kind == SYMLINK and (
            b"\0" in record.body or not 0 < len(record.body) <= MAX_PATH_LENGTH
        ):
            raise InvalidArchive(f"the symlink {record.path!r} has an invalid target")

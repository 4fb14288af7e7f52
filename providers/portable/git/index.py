"""The parser for git's index: versions 2 to 4, split and sparse indexes, SHA-1 and SHA-256.

The sandbox controls the bytes and a privileged process parses them, so time and memory are bounded
and malformed input raises `InvalidIndexError`. The trailing checksum is not verified: git does not
verify it either, and whoever can write the index can recompute it.

Decoding 200,000 entries takes about 0.2 s, which is too slow for opening a sandbox. A lookup
therefore searches for the object ID or the name, and decodes only the entries at the matches.
"""

from __future__ import annotations

import os
import stat
import struct

from seamkit.providers.portable.fs.nofollow import list_names, read_file
from seamkit.providers.portable.git.repository import find_repository

# The built-in hash modules load in a fraction of the time of OpenSSL. Some distributions omit them.
try:
    from _sha1 import sha1  # type: ignore[import-not-found]
except ImportError:
    from hashlib import sha1
try:
    from _sha2 import sha256  # type: ignore[import-not-found]
except ImportError:
    try:
        from _sha256 import sha256  # type: ignore[import-not-found]  # Before Python 3.12.
    except ImportError:
        from hashlib import sha256

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

__all__ = [
    "EXTENDED_FLAG",
    "MAX_INDEX_SIZE",
    "SHA1_SIZE",
    "IndexEntry",
    "IndexFile",
    "InvalidIndexError",
    "is_tracked_content",
    "is_tracked_unchanged",
    "read_entries",
    "read_names",
    "sha1",
]

MAX_INDEX_SIZE = 1 << 28
"""In bytes. It limits an index file, and also the sum of its decompressed names."""
SHA1_SIZE = 20
SHA256_SIZE = 32
EXTENDED_FLAG = 0x4000

_HEADER = struct.Struct(">4sII")
_EXTENSION_HEADER = struct.Struct(">4sI")
_BITMAP_HEADER = struct.Struct(">II")
_INODE_OFFSET, _MODE_OFFSET, _OBJECT_ID_OFFSET = 20, 24, 40
_MIN_ENTRY_SIZE = 64
_NAME_LENGTH_MASK = 0xFFF
_MAX_NAME_LENGTH = 1 << 14
_VALID_MODES = frozenset((0o100644, 0o100755, 0o120000, 0o160000, 0o040000))
_SUPPORTED_REQUIRED_EXTENSIONS = (b"link", b"sdir")
_SHARED_INDEX_PREFIX = "sharedindex."
_PROBE_ENTRY_COUNT = 8


class InvalidIndexError(ValueError):
    """The index is malformed, exceeds a limit, or requires an extension that is not supported."""


class IndexEntry:
    """One entry. The name of a sparse directory ends in "/"."""

    def __init__(self, index: IndexFile, offset: int, name: bytes) -> None:
        flags_offset = offset + _OBJECT_ID_OFFSET + index.hash_size
        self.name = name
        self.offset = offset
        self.flags_offset = flags_offset
        self.inode = index.read_integer(offset + _INODE_OFFSET, 4)
        self.mode = index.read_integer(offset + _MODE_OFFSET, 4)
        self.object_id = index.data[offset + _OBJECT_ID_OFFSET : flags_offset]
        self.flags = index.read_integer(flags_offset, 2)
        self.stage = self.flags >> 12 & 3
        is_extended = self.flags & EXTENDED_FLAG
        self.extended_flags = index.read_integer(flags_offset + 2, 2) if is_extended else 0


class IndexFile:
    """The content of one index file. A split index consists of two.

    The constructor and every method raise `InvalidIndexError`.
    """

    def __init__(self, data: bytes) -> None:
        if len(data) < _HEADER.size + SHA1_SIZE:
            raise InvalidIndexError(f"the index is truncated: size={len(data)}")
        signature, version, entry_count = _HEADER.unpack_from(data)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise InvalidIndexError(f"unknown format: signature={signature!r}, version={version}")
        if entry_count > len(data) // _MIN_ENTRY_SIZE:
            raise InvalidIndexError(f"entry_count={entry_count} does not fit size={len(data)}")
        self.data = data
        self.version: int = version
        self.entry_count: int = entry_count
        # The file does not record its hash algorithm, and only one size fits its layout.
        for hash_size in (SHA1_SIZE, SHA256_SIZE):
            self.hash_size = hash_size
            self._checksum_offset = len(data) - hash_size
            self._fixed_fields = struct.Struct(f">{_MODE_OFFSET}xI{12 + hash_size}xH")
            if self._has_valid_prefix():
                return
        raise InvalidIndexError("the first entries are valid for neither SHA-1 nor SHA-256")

    def read_integer(self, offset: int, size: int) -> int:
        return int.from_bytes(self.data[offset : offset + size], "big")

    def hash_blob(self, content: bytes) -> bytes:
        """Return the object ID that a file with `content` has in this index."""
        return self.compute_hash(b"blob %d\0%s" % (len(content), content))

    def compute_hash(self, data: bytes) -> bytes:
        algorithm = sha1 if self.hash_size == SHA1_SIZE else sha256
        digest: bytes = algorithm(data).digest()
        return digest

    def parse(self) -> tuple[list[bytes], list[int], dict[bytes, bytes]]:
        """Validate the whole file. Return the entries' names, their offsets, and the extensions."""
        names, offsets, end_offset = self.parse_entries(self.entry_count)
        return names, offsets, self._parse_extensions(end_offset)

    def get_end_offset(self, entry: IndexEntry) -> int:
        return self._decode_entry(entry.offset)[2]

    def has_entry(self, name: bytes, object_id: bytes, inode: int) -> bool:
        """Return whether an entry has `name` and `object_id`. `inode` is that of the file.

        Version 4 stores only the suffix in which a name differs from the previous one. An entry
        with the right suffix, name length and inode is accepted without decoding all before it.
        """
        data, stored_length = self.data, min(len(name), _NAME_LENGTH_MASK)
        length_high, length_low = divmod(stored_length, 256)
        needs_previous_names = False
        position = data.find(object_id, _HEADER.size + _OBJECT_ID_OFFSET, self._checksum_offset)
        while position >= 0:
            offset, flags_offset = position - _OBJECT_ID_OFFSET, position + self.hash_size
            position = data.find(object_id, position + 1, self._checksum_offset)
            if data[flags_offset + 1] != length_low or data[flags_offset] & 0xF != length_high:
                continue
            suffix = self._find_stored_name(offset)
            if suffix == name:
                return True
            if self.version == 4 and suffix is not None and name.endswith(suffix):
                if IndexEntry(self, offset, name).inode == inode & 0xFFFFFFFF:
                    return True
                needs_previous_names = True
        if not needs_previous_names:
            return False
        names, offsets, _ = self.parse_entries(self.entry_count, name)
        return any(
            entry_name == name and IndexEntry(self, offset, name).object_id == object_id
            for entry_name, offset in zip(names, offsets)
        )

    def find_entries_within(self, path: bytes) -> Iterator[IndexEntry]:
        """Yield the entries at or below `path`. Versions 2 and 3 only, which store whole names."""
        data, fixed_size = self.data, self._fixed_fields.size
        position = data.find(path)
        while position >= 0:
            if data[position + len(path) : position + len(path) + 1] in (b"\0", b"/"):
                for offset in (position - fixed_size, position - fixed_size - 2):
                    name = self._find_stored_name(offset)
                    if name is not None and (name == path or name.startswith(path + b"/")):
                        yield IndexEntry(self, offset, name)
            position = data.find(path, position + 1)

    def _find_stored_name(self, offset: int) -> bytes | None:
        """Return the name or suffix stored at `offset`, or None if no entry can start there."""
        is_aligned = self.version == 4 or offset % 8 == _HEADER.size % 8
        if offset < _HEADER.size or not is_aligned:
            return None
        try:
            return self._decode_entry(offset)[0]
        except InvalidIndexError:
            return None

    def _has_valid_prefix(self) -> bool:
        try:
            _, _, end_offset = self.parse_entries(min(self.entry_count, _PROBE_ENTRY_COUNT))
            if self.entry_count <= _PROBE_ENTRY_COUNT:
                self._parse_extensions(end_offset)
        except InvalidIndexError:
            return False
        return True

    def parse_entries(
        self, count: int, last_name: bytes | None = None
    ) -> tuple[list[bytes], list[int], int]:
        """Return the names and offsets of the first `count` entries, and the offset after them.

        Entries are sorted by name. With `last_name`, stop after the first greater name.
        """
        names, offsets = [], []
        name, offset, total_size = b"", _HEADER.size, 0
        decode_entry, is_compressed = self._decode_entry, self.version == 4
        for _ in range(count):
            offsets.append(offset)
            if is_compressed:
                suffix, stored_length, offset, strip_count = decode_entry(offset)
                prefix_length = len(name) - strip_count
                name = name[:prefix_length] + suffix
                length = len(name)
                total_size += length
                if prefix_length < 0 or length > _MAX_NAME_LENGTH or total_size > MAX_INDEX_SIZE:
                    raise InvalidIndexError(f"invalid compressed name at offset {offsets[-1]}")
                if length != stored_length and not stored_length == _NAME_LENGTH_MASK < length:
                    raise InvalidIndexError(f"wrong name length at offset {offsets[-1]}")
            else:
                name, _, offset, _ = decode_entry(offset)
            names.append(name)
            if last_name is not None and name > last_name:
                break
        return names, offsets, offset

    def _decode_entry(self, offset: int) -> tuple[bytes, int, int, int]:
        """Decode the entry at `offset`. The result is a tuple because this runs once per entry.

        Returns:
            The stored name, the length in the flags, the offset of the next entry, and for
            version 4 the number of bytes to strip from the previous name.
        """
        data, fixed_fields = self.data, self._fixed_fields
        start = offset + fixed_fields.size
        if start >= self._checksum_offset:
            raise InvalidIndexError(f"truncated entry at offset {offset}")
        mode, flags = fixed_fields.unpack_from(data, offset)
        if flags & EXTENDED_FLAG:
            start += 2
        stored_length, strip_count = flags & _NAME_LENGTH_MASK, 0
        if self.version == 4:
            strip_count = data[start]
            start += 1
            if strip_count & 0x80:
                strip_count, start = self._decode_varint(start - 1)
            end = data.find(b"\0", start, start + _MAX_NAME_LENGTH)
            next_offset, is_length_valid = end + 1, True
        else:
            end = data.find(b"\0", start, start + _MAX_NAME_LENGTH)
            next_offset = offset + ((end - offset + 8) & ~7)
            length = end - start
            is_length_valid = length == stored_length or stored_length == _NAME_LENGTH_MASK < length
        if end < 0 or next_offset > self._checksum_offset or not is_length_valid:
            raise InvalidIndexError(f"invalid name in the entry at offset {offset}")
        if mode not in _VALID_MODES:
            raise InvalidIndexError(f"invalid mode {mode:o} in the entry at offset {offset}")
        return data[start:end], stored_length, next_offset, strip_count

    def _decode_varint(self, offset: int) -> tuple[int, int]:
        """Return the value of git's variable-length integer, and the offset after it."""
        value = -1
        for size, byte in enumerate(self.data[offset : offset + 3], 1):
            value = (value + 1) << 7 | byte & 0x7F
            if byte < 0x80:
                return value, offset + size
        raise InvalidIndexError(f"oversized integer at offset {offset}")

    def _parse_extensions(self, offset: int) -> dict[bytes, bytes]:
        extensions: dict[bytes, bytes] = {}
        while offset + _EXTENSION_HEADER.size <= self._checksum_offset:
            signature, size = _EXTENSION_HEADER.unpack_from(self.data, offset)
            is_supported = signature[:1].isupper() or signature in _SUPPORTED_REQUIRED_EXTENSIONS
            if not is_supported or signature in extensions or len(extensions) >= 64:
                raise InvalidIndexError(f"unsupported or repeated extension {signature!r}")
            offset += _EXTENSION_HEADER.size + size
            extensions[signature] = self.data[offset - size : offset]
        if offset != self._checksum_offset:
            raise InvalidIndexError(f"the extensions end at offset {offset}, not at the checksum")
        return extensions


def read_entries(git_directory: str) -> list[IndexEntry]:
    """Return the entries in git's order, or raise `InvalidIndexError`."""
    index = _MergedIndex(git_directory, _read_index_file(f"{git_directory}/index"))
    return sorted(index.iterate_entries(), key=lambda entry: (entry.name, entry.stage))


def read_names(git_directory: str) -> list[bytes]:
    """Return the names of the entries in any order, or raise `InvalidIndexError`."""
    return _MergedIndex(git_directory, _read_index_file(f"{git_directory}/index")).list_names()


def is_tracked_unchanged(path: str, directory_fd: int | None = None) -> bool:
    """Return whether the index has `path` with its current content. Any error gives False.

    `directory_fd` is the directory of `path`, opened without the masks in it.
    """
    file_path = path if directory_fd is None else os.path.basename(path)
    try:
        status = os.lstat(file_path, dir_fd=directory_fd)
    except OSError:
        return False
    is_mask = not stat.S_IMODE(status.st_mode)
    content = None if is_mask else read_file(file_path, dir_fd=directory_fd)
    return content is not None and is_tracked_content(path, content, status.st_ino)


def is_tracked_content(path: str, content: bytes, inode: int = 0) -> bool:
    """Return whether the index has `path` with `content`. The file's `inode` saves time."""
    repository = find_repository(os.path.dirname(path))
    if repository is None:
        return False
    name = os.fsencode(os.path.relpath(path, repository.worktree))
    try:
        return _has_blob(repository.git_directory, name, content, inode)
    except InvalidIndexError:
        return False


def _has_blob(git_directory: str, name: bytes, content: bytes, inode: int) -> bool:
    index = _read_index_file(f"{git_directory}/index")
    object_id = index.hash_blob(content)
    # Only a full parse finds the `link` extension, so look for the file that it would name.
    if not any(entry.startswith(_SHARED_INDEX_PREFIX) for entry in list_names(git_directory)):
        return index.has_entry(name, object_id, inode)
    merged = _MergedIndex(git_directory, index)
    return merged.may_contain(object_id) and any(
        entry.object_id == object_id for entry in merged.iterate_entries(name)
    )


def _read_index_file(path: str) -> IndexFile:
    data = read_file(path, MAX_INDEX_SIZE)
    if data is None:
        raise InvalidIndexError(f"{path} is not a readable file of at most {MAX_INDEX_SIZE} bytes")
    return IndexFile(data)


class _MergedIndex:
    """The entries of an index and, if it is split, of its shared index."""

    def __init__(self, git_directory: str, index: IndexFile) -> None:
        self._index = index
        names, offsets, extensions = index.parse()
        link = extensions.get(b"link", b"")
        shared_id, bitmaps = link[: index.hash_size], link[index.hash_size :]
        self._shared: IndexFile | None = None
        self._deleted_positions: set[int] = set()
        replaced_positions: list[int] = []
        if any(shared_id):
            shared = _read_index_file(f"{git_directory}/{_SHARED_INDEX_PREFIX}{shared_id.hex()}")
            if shared.hash_size != index.hash_size or not shared.data.endswith(shared_id):
                raise InvalidIndexError(f"the shared index does not have the ID {shared_id.hex()}")
            self._shared = shared
            self._deleted_positions, replaced_positions = _decode_link_bitmaps(
                bitmaps, shared.entry_count
            )
        # A split index starts with the replacements, in order and without their names.
        count = len(replaced_positions)
        if names[:count] != [b""] * count or b"" in names[count:]:
            raise InvalidIndexError("an entry must have a name unless it replaces a shared entry")
        self._replacement_offsets = dict(zip(replaced_positions, offsets))
        self._names, self._offsets = names[count:], offsets[count:]

    def list_names(self) -> list[bytes]:
        names, _ = self._parse_shared_entries()
        deleted = self._deleted_positions
        return self._names + [
            name for position, name in enumerate(names) if position not in deleted
        ]

    def may_contain(self, object_id: bytes) -> bool:
        return any(file and object_id in file.data for file in (self._index, self._shared))

    def iterate_entries(self, only_name: bytes | None = None) -> Iterator[IndexEntry]:
        for name, offset in zip(self._names, self._offsets):
            if only_name is None or name == only_name:
                yield IndexEntry(self._index, offset, name)
        if self._shared is None:
            return
        names, offsets = self._parse_shared_entries(only_name)
        for position, name in enumerate(names):
            if (only_name is None or name == only_name) and position not in self._deleted_positions:
                if position in self._replacement_offsets:
                    yield IndexEntry(self._index, self._replacement_offsets[position], name)
                else:
                    yield IndexEntry(self._shared, offsets[position], name)

    def _parse_shared_entries(
        self, last_name: bytes | None = None
    ) -> tuple[list[bytes], list[int]]:
        if self._shared is None:
            return [], []
        if last_name is not None:
            names, offsets, _ = self._shared.parse_entries(self._shared.entry_count, last_name)
            return names, offsets
        names, offsets, extensions = self._shared.parse()
        if b"link" in extensions or b"" in names:
            raise InvalidIndexError("the shared index is itself split")
        return names, offsets


def _decode_link_bitmaps(data: bytes, entry_count: int) -> tuple[set[int], list[int]]:
    """Return the positions of the deleted and of the replaced entries in the shared index."""
    if not data:
        return set(), []
    deleted, offset = _decode_bitmap(data, 0, entry_count)
    replaced, offset = _decode_bitmap(data, offset, entry_count)
    if offset != len(data):
        raise InvalidIndexError("the link extension has data after its bitmaps")
    return set(deleted), replaced


def _decode_bitmap(data: bytes, offset: int, bit_limit: int) -> tuple[list[int], int]:
    """Return the set bits of the EWAH bitmap at `offset`, and the offset after it."""
    try:
        _, word_count = _BITMAP_HEADER.unpack_from(data, offset)
        if word_count > bit_limit // 32 + 4:
            raise InvalidIndexError(f"oversized bitmap: word_count={word_count}")
        words = struct.unpack_from(f">{word_count}Q4x", data, offset + _BITMAP_HEADER.size)
    except struct.error:
        raise InvalidIndexError("truncated bitmap") from None
    bits: list[int] = []
    position = literal_count = 0
    for word in words:
        if literal_count:
            bits += [position + bit for bit in range(word.bit_length()) if word >> bit & 1]
            position += 64
            literal_count -= 1
            continue
        # A marker word: the value of a run, its length in words, and the literal words after it.
        run_end = position + 64 * (word >> 1 & 0xFFFFFFFF)
        if word & 1:
            bits += range(position, min(run_end, max(position, bit_limit) + 1))
        position, literal_count = run_end, word >> 33
    if literal_count or (bits and bits[-1] >= bit_limit):
        raise InvalidIndexError(f"the bitmap does not fit the {bit_limit} shared entries")
    return bits, offset + _BITMAP_HEADER.size + 8 * word_count + 4

"""Reads the entries of an index without their stat data, at a cost that follows the changes."""

from __future__ import annotations

import os
import re

from seamkit.providers.portable.git.index import EXTENDED_FLAG, IndexFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Tuple

    Record = Tuple[bytes, bytes]
    """An entry's mode, and its bytes from the object ID to the end of the name's padding."""

INTENT_TO_ADD = " intent-to-add"

_HEADER_SIZE, _STAT_SIZE = 12, 40
_INTENT_TO_ADD_FLAG, _SKIP_WORKTREE_FLAG = 0x2000, 0x4000
_LISTING_REGEX = rb"(?s)(\d+) ([0-9a-f]+) (\d)\t([^\0]+)\0.*?flags: ([0-9a-f]+)\n"


class StagedEntries:
    """An entry is "<mode> <object ID> <stage>", and may end in `INTENT_TO_ADD`."""

    def __init__(self, run_git: Callable[..., bytes]) -> None:
        self.entries: dict[str, str] = {}
        """By name. The entries of a conflict are joined with commas."""
        self.skip_worktree_names: set[str] = set()
        self._run_git = run_git
        self._records: set[Record] = set()

    def update(self, content: bytes) -> set[str]:
        """Load the index `content`, and return the names whose entries or flags changed."""
        index = IndexFile(content)
        records = _parse_records(index)
        if records is None:
            records = self._list_records()
        names = set()
        for record in self._records - records:
            name, entry, _ = _decode_record(record, index.hash_size)
            names.add(name)
            self.skip_worktree_names.discard(name)
            if others := set(self.entries.pop(name, entry).split(",")) - {entry}:
                self.entries[name] = ",".join(sorted(others))
        for record in records - self._records:
            name, entry, is_skipped = _decode_record(record, index.hash_size)
            names.add(name)
            if is_skipped:
                self.skip_worktree_names.add(name)
            if name in self.entries:
                entry = ",".join(sorted([*self.entries[name].split(","), entry]))
            self.entries[name] = entry
        self._records = records
        return names

    def _list_records(self) -> set[Record]:
        """Let git expand a compressed, split or sparse index."""
        listing = self._run_git("ls-files", "-z", "--stage", "--debug")
        records = set()
        for mode, object_id, stage, name, memory_flags in re.findall(_LISTING_REGEX, listing):
            extended_flags = int(memory_flags, 16) >> 16 & 0x6000
            flags = ((EXTENDED_FLAG | int(stage) << 12) << 16 | extended_flags).to_bytes(4, "big")
            suffix = bytes.fromhex(object_id.decode()) + flags + name
            records.add((int(mode, 8).to_bytes(4, "big"), suffix))
        return records


def _parse_records(index: IndexFile) -> set[Record] | None:
    """Return None unless the index stores every entry with its whole name."""
    if index.version == 4:
        return None
    # An entry's size is a multiple of 8, and it ends at the first such offset after a NUL.
    name_offset = _STAT_SIZE + index.hash_size + 2
    pattern = rb"(?s).{24}(.{4}).{12}(.{%d}(?:[\0-\x3f\x80-\xbf].{%d}|.{%d})(?:[^\0].{7})*\0)" % (
        index.hash_size,
        8 - name_offset % 8,
        11 - (name_offset + 2) % 8,
    )
    data = index.data
    records = re.compile(pattern).findall(data, _HEADER_SIZE)[: index.entry_count]
    offset = _HEADER_SIZE + _STAT_SIZE * len(records) + sum(len(record[1]) for record in records)
    while offset < len(data) - index.hash_size and data[offset : offset + 1].isupper():
        offset += 8 + index.read_integer(offset + 4, 4)  # An optional extension.
    is_complete = len(records) == index.entry_count and offset == len(data) - index.hash_size
    return set(records) if is_complete else None


def _decode_record(record: Record, hash_size: int) -> tuple[str, str, bool]:
    """Return the name, the entry, and whether it has the skip-worktree flag."""
    mode, suffix = record
    flags = suffix[hash_size] << 8
    entry = f"{int.from_bytes(mode, 'big'):o} {suffix[:hash_size].hex()} {flags >> 12 & 3}"
    if not flags & EXTENDED_FLAG:
        return os.fsdecode(suffix[hash_size + 2 :].rstrip(b"\0")), entry, False
    extended_flags = suffix[hash_size + 2] << 8
    if extended_flags & _INTENT_TO_ADD_FLAG:
        entry += INTENT_TO_ADD
    name = os.fsdecode(suffix[hash_size + 4 :].rstrip(b"\0"))
    return name, entry, bool(extended_flags & _SKIP_WORKTREE_FLAG)

"""The stat data in index entries, by which git skips reading a file that has not changed."""

from __future__ import annotations

import os
import struct

from seamkit.providers.portable.git.index import IndexFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

# ctime, its nanoseconds, mtime, its nanoseconds, device, inode, mode, uid, gid, size
_STAT_FIELDS = struct.Struct(">10I")
_FIELD_MASK = 0xFFFFFFFF
_NANOSECONDS = 10**9


def has_stat_data(index: IndexFile, offset: int, status: os.stat_result) -> bool:
    """Return whether the entry at `offset` was recorded from a file with `status`."""
    fields = _STAT_FIELDS.unpack_from(index.data, offset)
    times = (*divmod(status.st_ctime_ns, _NANOSECONDS), *divmod(status.st_mtime_ns, _NANOSECONDS))
    return fields[:4] == times and (fields[5], fields[9]) == (
        status.st_ino & _FIELD_MASK,
        status.st_size & _FIELD_MASK,
    )


def update_stat_data(
    index: IndexFile, working_tree_fd: int, dirty_names: Container[bytes]
) -> bytes:
    """Return an index that was recorded in another working tree, with this one's stat data.

    An entry is updated if it was clean there, and the copy of its file has its mtime and size.
    """
    data = bytearray(index.data[: -index.hash_size])
    names, offsets, _ = index.parse()
    unpack, pack, lstat = _STAT_FIELDS.unpack_from, _STAT_FIELDS.pack_into, os.lstat
    for name, offset in zip(names, offsets):
        try:
            status = lstat(name, dir_fd=working_tree_fd)
        except OSError:
            continue
        _, _, seconds, nanoseconds, _, _, mode, _, _, size = unpack(data, offset)
        is_same_file = (
            status.st_mtime_ns == seconds * _NANOSECONDS + nanoseconds
            and status.st_size & _FIELD_MASK == size
        )
        if is_same_file and name not in dirty_names:
            ctime, ctime_nanoseconds = divmod(status.st_ctime_ns, _NANOSECONDS)
            device, inode = status.st_dev & _FIELD_MASK, status.st_ino & _FIELD_MASK
            times = (ctime & _FIELD_MASK, ctime_nanoseconds, seconds, nanoseconds)
            pack(data, offset, *times, device, inode, mode, status.st_uid, status.st_gid, size)
    return bytes(data) + index.compute_hash(bytes(data))

"""A binding for Linux's inotify. The module can be imported on any platform."""

from __future__ import annotations

import ctypes
import errno
import os
import select
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    InotifyEvent = tuple[int, int, bytes]
    """`(watch_id, flags, name)`. A plain tuple, since a command can cause millions."""

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
IN_CLOSE_WRITE = 0x8
IN_MOVED_FROM = 0x40
IN_MOVED_TO = 0x80
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_DELETE_SELF = 0x400
IN_MOVE_SELF = 0x800
IN_UNMOUNT = 0x2000
IN_Q_OVERFLOW = 0x4000
IN_IGNORED = 0x8000
IN_ONLYDIR = 0x1000000
IN_DONT_FOLLOW = 0x2000000
IN_EXCL_UNLINK = 0x4000000
IN_ISDIR = 0x40000000

_EVENT_HEADER = struct.Struct("iIII")
_READ_SIZE = 1 << 16
_MAX_READ_COUNT = 128
"""Per `read_events`, so that a process that never stops writing cannot block the caller."""
_STATFS_SIZE = 256

_LOCAL_FILE_SYSTEM_TYPES = {
    0xCA451A4E,  # bcachefs
    0x9123683E,  # btrfs
    0xF15F,  # ecryptfs
    0x2011BAB0,  # exfat
    0xEF53,  # ext2, ext3 and ext4
    0xF2F52010,  # f2fs
    0x794C7630,  # overlay
    0x858458F6,  # ramfs
    0x01021994,  # tmpfs
    0x4D44,  # vfat
    0x58465342,  # xfs
    0x2FC12FC1,  # zfs
}

_libc = ctypes.CDLL(None, use_errno=True)


class Inotify:
    """One inotify instance. The constructor raises `OSError` if none is available."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOSYS, "inotify requires Linux")
        self.fd: int = _check_result(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._poll = select.poll()
        self._poll.register(self.fd, select.POLLIN)

    def add_watch(self, path: str, flags: int) -> int:
        """Return the watch id, which is the same for every path of one inode."""
        return _check_result(_libc.inotify_add_watch(self.fd, os.fsencode(path), flags))

    def remove_watch(self, watch_id: int) -> None:
        _libc.inotify_rm_watch(self.fd, watch_id)

    def has_events(self) -> bool:
        return bool(self._poll.poll(0))

    def read_events(self) -> list[InotifyEvent]:
        """Return the queued events. If some remain queued, the last is `IN_Q_OVERFLOW`."""
        events: list[InotifyEvent] = []
        unpack_header, header_size = _EVENT_HEADER.unpack_from, _EVENT_HEADER.size
        for _ in range(_MAX_READ_COUNT):
            if not self._poll.poll(0):
                return events
            data, offset = os.read(self.fd, _READ_SIZE), 0
            while offset < len(data):
                watch_id, flags, _, name_size = unpack_header(data, offset)
                offset += header_size + name_size
                events.append((watch_id, flags, data[offset - name_size : offset].rstrip(b"\0")))
        return [*events, (-1, IN_Q_OVERFLOW, b"")]

    def close(self) -> None:
        os.close(self.fd)


def has_complete_events(path: str) -> bool:
    """Return whether every change to the file system of `path` passes through this kernel.

    That is not so for a network or FUSE file system. An unknown type counts as one of those.
    """
    buffer = (ctypes.c_ulong * (_STATFS_SIZE // ctypes.sizeof(ctypes.c_ulong)))()
    is_known = _libc.statfs(os.fsencode(path), buffer) == 0
    return is_known and buffer[0] & 0xFFFFFFFF in _LOCAL_FILE_SYSTEM_TYPES


def _check_result(result: int) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result

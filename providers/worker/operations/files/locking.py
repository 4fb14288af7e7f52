"""Serializing changes to a file across all compartments and executors."""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import sys

from seamkit.providers.portable.fs.regular_files import open_regular

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LOCK_OFFSET = 1 << 62
"""The one byte that is locked. No other program starts a lock here, which identifies ours."""


def open_and_lock(path: str, flags: int, wait_before_retry: Callable[[], None]) -> int:
    """Return a locked descriptor of the file that is currently at `path`. The caller closes it.

    Closing any descriptor of the file releases a POSIX lock, so commit the change last.
    """
    while True:
        fd = open_for_update(path, flags)
        try:
            # The previous holder of the lock may have replaced the file.
            if _try_lock(fd) and os.path.samestat(os.fstat(fd), os.lstat(path)):
                return fd
        except BaseException:
            os.close(fd)
            raise
        os.close(fd)  # Before waiting, or each waiter would keep an old version on disk.
        wait_before_retry()


def open_for_update(path: str, flags: int) -> int:
    try:
        return open_regular(path, flags)[0]
    except OSError as error:
        if error.errno != errno.ETXTBSY:
            raise
    return open_regular(path)[0]  # A running executable cannot be written, but can be replaced.


def _try_lock(fd: int) -> bool:
    """Return False if another seamkit process holds the lock.

    Any other failure returns True: another program's advisory lock does not block an edit.
    """
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _LOCK_OFFSET)
    except OSError as error:
        is_conflict = error.errno in (errno.EACCES, errno.EAGAIN)
        return not is_conflict or _get_conflicting_lock_offset(fd) != _LOCK_OFFSET
    return True


def _get_conflicting_lock_offset(fd: int) -> int:
    """Return where the conflicting lock starts, or `_LOCK_OFFSET` if it has been released."""
    if sys.platform == "darwin":
        flock_format, query, start_index = "qqihh", (_LOCK_OFFSET, 1, 0, fcntl.F_WRLCK, 0), 0
    else:
        flock_format, query, start_index = "hhqqi0q", (fcntl.F_WRLCK, 0, _LOCK_OFFSET, 1, 0), 2
    result = fcntl.fcntl(fd, fcntl.F_GETLK, struct.pack(flock_format, *query))
    return int(struct.unpack(flock_format, result)[start_index])

"""Withholds the host's files that are still open for writing.

A half-written file and an idle log look the same, so calls tell them apart. The first call that
finds a file open does not get its new content. If the same writer still has it open at the next
call, it is a log or a database, and each of its writes counts as completed from then on.
"""

import fcntl
import os
import signal
import stat
from collections.abc import Mapping

from seamkit.providers.portable.change_set import ChangeSet

LONG_LIVED_CALL_COUNT = 2


class OpenFileFilter:
    def __init__(self, root: str) -> None:
        self.withheld_paths: set[str] = set()
        self._root = root
        self._call_counts: dict[tuple[str, int], int] = {}
        """By path and write id: how many calls have found the file open."""

    def filter_changes(
        self, changes: ChangeSet, write_ids: Mapping[str, int], *, is_call: bool
    ) -> None:
        """Add the withheld paths to `changes`, and remove those that must still be withheld.

        `write_ids` has the files that were written and not closed since, according to events.
        """
        changes.entries |= self.withheld_paths
        self._call_counts = {
            (path, write_id): count
            for (path, write_id), count in self._call_counts.items()
            if write_ids.get(path) == write_id
        }
        self.withheld_paths = set()
        for path in changes.entries & write_ids.keys():
            key = (path, write_ids[path])
            count = self._call_counts.get(key, 0)
            if count < LONG_LIVED_CALL_COUNT and is_open_for_writing(f"{self._root}/{path}"):
                self._call_counts[key] = count + is_call
                if count + is_call < LONG_LIVED_CALL_COUNT:
                    self.withheld_paths.add(path)
        changes.entries -= self.withheld_paths


def is_open_for_writing(path: str) -> bool:
    """Ask the kernel, since `link`, `truncate` and `utime` also cause a write without a close.

    It refuses a read lease exactly if the file has a writer. If it cannot tell, return False.
    """
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return False
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        # A writer that arrives during the lease causes a signal, and SIGIO would be fatal.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(fd)
    return False

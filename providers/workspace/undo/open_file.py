"""Detecting that another process has written, or can still write, to a path's inode."""

import fcntl
import os
import signal
import stat
from typing import Self

from seamkit.providers.portable.archive.content_versions import (
    MAX_FILE_SIZE,
    compute_digest,
    make_file_version,
    read_version,
)
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.fs.regular_files import read_chunks


class OpenFile:
    """A regular file that stays readable after it has lost its name."""

    def __init__(self, fd: int, status: os.stat_result) -> None:
        self.fd = fd
        self.status = status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.fd)

    def is_stable_at(self, version: str) -> bool:
        """Return whether the file has `version`, and no process has it open for writing."""
        if os.fstat(self.fd).st_size > MAX_FILE_SIZE:
            return False
        # In this order, so that a writer cannot write and close between the two checks.
        return not self.has_writer() and version == make_file_version(
            self.status.st_mode, compute_digest(read_chunks(self.fd))
        )

    def is_modified(self) -> bool:
        """Return whether the file has been written since it was opened."""
        status = os.fstat(self.fd)
        return (status.st_size, status.st_mtime_ns) != (
            self.status.st_size,
            self.status.st_mtime_ns,
        )

    def has_writer(self) -> bool:
        """Linux refuses a read lease on a file that is open for writing. False if it is unknown."""
        if not hasattr(fcntl, "F_SETLEASE"):
            return False
        try:
            # A writer that opens the file during the lease causes a signal. The default, SIGIO,
            # would terminate this process, whereas SIGURG is ignored.
            fcntl.fcntl(self.fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self.fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return _has_local_leases(self.fd)
        except OSError:  # Another user owns the file, or the file system has no leases.
            return False
        fcntl.fcntl(self.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False


def open_regular_file(root: RootDirectory, path: str) -> OpenFile | None:
    """Return None unless `path` is a readable regular file."""
    try:
        status = root.lstat(path)
        return OpenFile(*root.open_file(path)) if status and stat.S_ISREG(status.st_mode) else None
    except OSError:
        return None


def is_stable_at(root: RootDirectory, path: str, version: str) -> bool:
    """Like `OpenFile.is_stable_at`, for a path of any file type."""
    if file := open_regular_file(root, path):
        with file:
            return file.is_stable_at(version)
    return read_version(root, path) == version


def _has_local_leases(fd: int) -> bool:
    """NFS and SMB refuse a lease unless the server has delegated the file, even with no writer."""
    device = os.fstat(fd).st_dev
    device_field = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            return not any(
                line.partition(" - ")[2].startswith(("nfs", "cifs", "smb"))
                for line in mounts
                if line.split(" ", 3)[2] == device_field
            )
    except OSError:
        return True

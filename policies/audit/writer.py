"""Appending to the audit log, and rotating it."""

import fcntl
import os
import time
from itertools import pairwise
from pathlib import Path

from seamkit.capabilities.errors import ConfigError

ROTATED_FILE_COUNT = 4
_REOPEN_INTERVAL = 0.1
_MAX_BYTES_BETWEEN_REOPENS = 1 << 16


class AuditLog:
    """An open audit log. Each record is one appending write, so processes can share the file.

    Raises:
        ConfigError: `path` cannot be opened.
    """

    def __init__(self, path: Path, *, max_bytes: int = 16 << 20) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._bytes_until_reopen = 0
        self._reopen_deadline = 0.0
        self._fd: int | None = None
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._reopen_file()
        except OSError as error:
            raise ConfigError(
                f"cannot open {path}: {error.strerror}. Set it to a writable file", key="audit"
            ) from error

    def write(self, line: bytes) -> None:
        fd = self._fd
        if fd is None or self._bytes_until_reopen <= 0 or time.monotonic() > self._reopen_deadline:
            fd = self._reopen_file()
        written_count = os.write(fd, line)
        self._bytes_until_reopen -= written_count
        if written_count < len(line):
            raise OSError(f"only {written_count} of the record's {len(line)} bytes were written")

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            os.close(fd)

    __del__ = close

    def _reopen_file(self) -> int:
        """Reopen `path`, which another process may have rotated, and rotate it if it is full."""
        self.close()
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        self._fd = fd = os.open(self.path, flags, 0o600)
        status = os.fstat(fd)
        if status.st_size and status.st_size >= self._max_bytes:
            try:
                self._rotate_files(fd)
            finally:
                self.close()  # Releases the lock.
            return self._reopen_file()
        if status.st_mode & 0o077 and self.path.is_file():
            os.fchmod(fd, 0o600)
        self._bytes_until_reopen = min(self._max_bytes - status.st_size, _MAX_BYTES_BETWEEN_REOPENS)
        self._reopen_deadline = time.monotonic() + _REOPEN_INTERVAL
        return fd

    def _rotate_files(self, fd: int) -> None:
        """Lock `fd` and rotate, unless another process has done so in the meantime."""
        fcntl.flock(fd, fcntl.LOCK_EX)
        try:
            if not os.path.samestat(os.fstat(fd), os.stat(self.path)):
                return
        except FileNotFoundError:
            return
        for older_path, newer_path in pairwise(get_log_paths(self.path)):
            if newer_path.exists():
                newer_path.replace(older_path)


def get_log_paths(path: Path) -> list[Path]:
    """Return the log's rotated files and its current file, oldest first. Some may be absent."""
    path = path.resolve()
    indexes = range(ROTATED_FILE_COUNT, 0, -1)
    return [*(path.with_name(f"{path.name}.{index}") for index in indexes), path]

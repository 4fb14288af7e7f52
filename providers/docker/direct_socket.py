"""A Unix socket in a mounted directory, through which the worker's stream bypasses the daemon.

The daemon copies a stream twice, in chunks of 4 KiB, which is half the time of a small call. The
socket exists only while the container starts, before any command can run in it.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path

from seamkit.capabilities.provider import Launch

SOCKET_NAME = ".stream"
MOUNT_POINT = "/.seamkit/socket"


def get_directory(launch: Launch) -> Path:
    return launch.state_directory / "docker" / "sockets" / launch.id


def create_directory(launch: Launch) -> Path:
    directory = get_directory(launch)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def remove_directory(launch: Launch) -> None:
    with suppress(OSError):
        (get_directory(launch) / SOCKET_NAME).unlink(missing_ok=True)
        get_directory(launch).rmdir()


class DirectSocket:
    """A listener. The worker cannot connect from a VM, or if `directory` is not mounted."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / SOCKET_NAME
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with suppress(OSError):
            self._listen(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))

    def accept_connection(self) -> socket.socket | None:
        """Return the worker's connection, if any, and close the listener in either case."""
        if self._listener.fileno() >= 0:
            with self._listener, suppress(OSError):
                self._path.unlink()
                return self._listener.accept()[0]
        return None

    def close(self) -> None:
        if connection := self.accept_connection():
            connection.close()

    def _listen(self, directory_fd: int) -> None:
        try:
            self._path.unlink(missing_ok=True)
            # A socket address is limited to 107 bytes, which the real path can exceed.
            self._listener.bind(f"/proc/self/fd/{directory_fd}/{SOCKET_NAME}")
            self._listener.listen(1)
        finally:
            os.close(directory_fd)

"""Keeps the standard library importable in a compartment that is not granted its directory.

The standard library imports many modules on first use: lazy imports, imports inside functions
and codecs. Importing them all in advance would slow every start. Instead, a compartment that
cannot read the library asks the supervisor, which is not confined, for each file. The supervisor
only reads these files and never runs them. Commands do not inherit the socket.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import struct
import sys
from importlib import machinery

from seamkit.providers.portable.paths import is_within
from seamkit.providers.worker import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_REQUEST_SIZE = 4096
SEND_TIMEOUT = 2.0
MFD_CLOEXEC = 1

_FD = struct.Struct("i")
_MTIME = struct.Struct("d")
_MODULE_SUFFIXES = (".py", ".pyc", *machinery.EXTENSION_SUFFIXES)
_THIRD_PARTY_DIRECTORIES = frozenset(("site-packages", "dist-packages"))


class LibraryServer:
    """The supervisor's end.

    A request is one datagram with a path and a socket. The reply, on that socket, is the file's
    modification time and then its content, or nothing if the path is not a library module.
    """

    def __init__(self) -> None:
        self.socket, self.client_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)

    def handle_request(self) -> None:
        path, ancillary_data, _, _ = self.socket.recvmsg(
            MAX_REQUEST_SIZE, socket.CMSG_LEN(_FD.size)
        )
        # An invalid request must not stop the supervisor.
        with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
            (reply_fd,) = _FD.unpack(ancillary_data[0][2])
            with socket.socket(fileno=reply_fd) as reply_socket:
                reply_socket.settimeout(SEND_TIMEOUT)
                reply_socket.sendall(_read_library_file(os.fsdecode(path)))


def _read_library_file(path: str) -> bytes:
    real_path = os.path.realpath(path)
    # The worker runs with -I -S, so `sys.path` holds only the standard library.
    if (
        not real_path.endswith(_MODULE_SUFFIXES)
        or not _THIRD_PARTY_DIRECTORIES.isdisjoint(real_path.split("/"))
        or not any(is_within(real_path, os.path.realpath(root)) for root in sys.path)
    ):
        return b""
    with open(os.open(real_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        return _MTIME.pack(status.st_mtime) + file.read() if stat.S_ISREG(status.st_mode) else b""


def install_fallback_finder(client_socket: socket.socket) -> None:
    """Import through the supervisor if this process, now confined, cannot read the library."""
    try:
        os.close(os.open(socket.__file__, os.O_RDONLY))
    except OSError:
        sys.meta_path.insert(
            sys.meta_path.index(machinery.PathFinder), _LibraryFinder(client_socket)
        )
    else:
        client_socket.close()


class _LibraryFinder:
    def __init__(self, client_socket: socket.socket) -> None:
        self._socket = client_socket

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> machinery.ModuleSpec | None:
        for directory in sys.path if path is None else path:
            stem = os.path.join(directory, name.rpartition(".")[2])
            for suffix in ("/__init__.py", *machinery.EXTENSION_SUFFIXES, ".py"):
                try:
                    _, content = self.fetch_file(stem + suffix)
                except FileNotFoundError:
                    continue
                if suffix in machinery.EXTENSION_SUFFIXES:
                    return _create_extension_spec(name, content)
                loader = _LibraryLoader(name, stem + suffix, self)
                spec = machinery.ModuleSpec(name, loader, origin=stem + suffix)
                spec.has_location = True
                spec.submodule_search_locations = [stem] if suffix == "/__init__.py" else None
                return spec
        return None

    def fetch_file(self, path: str) -> tuple[float, bytes]:
        """Return the modification time and the content of `path`."""
        local_end, remote_end = socket.socketpair()
        with local_end:
            with remote_end:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(remote_end.fileno()))
                self._socket.sendmsg([os.fsencode(path)], [rights])
            reply = b"".join(iter(lambda: local_end.recv(1 << 18), b""))
        if not reply:
            raise FileNotFoundError(errno.ENOENT, "Not a file of the standard library", path)
        return _MTIME.unpack_from(reply)[0], reply[_MTIME.size :]


class _LibraryLoader(machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, finder: _LibraryFinder) -> None:
        super().__init__(name, path)
        self._finder = finder

    def get_data(self, path: str) -> bytes:
        return self._finder.fetch_file(path)[1]

    def path_stats(self, path: str) -> dict[str, float]:
        mtime, content = self._finder.fetch_file(path)
        return {"mtime": mtime, "size": len(content)}


def _create_extension_spec(name: str, content: bytes) -> machinery.ModuleSpec | None:
    # Through libc, because some builds of Python have no `os.memfd_create`.
    if not hasattr(syscalls.libc, "memfd_create"):
        return None
    # The descriptor stays open, because the dynamic linker identifies a library by its path.
    fd = syscalls.libc.memfd_create(b"extension", MFD_CLOEXEC)
    syscalls.check_result(fd)
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    path = f"/proc/self/fd/{fd}"
    return machinery.ModuleSpec(name, machinery.ExtensionFileLoader(name, path), origin=path)

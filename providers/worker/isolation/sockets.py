"""Masking the host's Unix sockets in granted trees, for Landlock before ABI 9.

A read-only mount does not prevent a connection, and neither does a network namespace.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time

from seamkit.providers.portable.fs.nofollow import open_nofollow
from seamkit.providers.portable.paths import is_within_any
from seamkit.providers.portable.unix_sockets import SOCKET_TABLE_PATH, parse_bound_paths
from seamkit.providers.worker import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable

SCAN_INTERVAL_FACTOR = 20
"""The minimum interval between scans, as a multiple of a scan's duration. The table can be long."""


class HostSocketMasker:
    def __init__(self, state_path: str) -> None:
        """Call before entering the network namespace: the open table then lists only the host's."""
        self._table_file = open(SOCKET_TABLE_PATH, "rb", buffering=0)  # noqa: SIM115
        self._unbound_socket_path = state_path + "/no-socket"
        self._granted_paths: set[str] = set()
        self._exposed_path_cache: dict[bytes, str | None] = {}
        self._next_scan_time = 0.0
        if not os.path.exists(self._unbound_socket_path):
            os.mknod(self._unbound_socket_path, stat.S_IFSOCK)

    def add_granted_paths(self, granted_paths: Iterable[str]) -> None:
        self._granted_paths.update(granted_paths)
        self._exposed_path_cache, self._next_scan_time = {}, 0.0
        self.mask_sockets()

    def mask_sockets(self) -> None:
        """Mount an unbound socket over each exposed socket, unless the last scan was too recent."""
        start_time = time.monotonic()
        if start_time < self._next_scan_time:
            return
        self._table_file.seek(0)
        cache = self._exposed_path_cache
        self._exposed_path_cache = {
            bound_path: cache[bound_path]
            if bound_path in cache
            else self._resolve_exposed_path(bound_path)
            for bound_path in parse_bound_paths(self._table_file.readall())
        }
        for path in filter(None, self._exposed_path_cache.values()):
            with contextlib.suppress(OSError):  # The socket was removed.
                self._mask_socket(path)
        self._next_scan_time = start_time + (time.monotonic() - start_time) * SCAN_INTERVAL_FACTOR

    def _resolve_exposed_path(self, bound_path: bytes) -> str | None:
        """Return the real path if it is in a granted tree, unless a grant names the socket."""
        path = os.path.realpath(os.fsdecode(bound_path))
        is_exposed = is_within_any(path, self._granted_paths) and path not in self._granted_paths
        return path if is_exposed else None

    def _mask_socket(self, path: str) -> None:
        fd = open_nofollow(path)
        try:
            stat_result = os.fstat(fd)
            is_masked = os.path.samestat(stat_result, os.stat(self._unbound_socket_path))
            if stat.S_ISSOCK(stat_result.st_mode) and not is_masked:
                syscalls.bind_mount(self._unbound_socket_path, f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)

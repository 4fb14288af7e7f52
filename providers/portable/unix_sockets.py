"""The Linux kernel's table of Unix sockets."""

from __future__ import annotations

import re

SOCKET_TABLE_PATH = "/proc/net/unix"


def parse_bound_paths(table: bytes) -> set[bytes]:
    """Return the absolute paths that the sockets in `table` are bound to."""
    return set(re.findall(rb"(?m)\d (/.*)$", table))

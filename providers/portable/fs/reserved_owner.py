"""The reserved uids that own protected paths in a container.

A protected path's mode has no write permission for commands. Its uid encodes the original
permission bits, so that they survive a rename, a new worker and a cached copy.
"""

from __future__ import annotations

import os
import stat

FIRST_RESERVED_UID = 64512
"""The 512 uids from here are below 65536, so a daemon that remaps users has them too."""

_is_enabled = False


def enable_reserved_uids() -> None:
    """Declare that these uids are reserved. On any other machine they may be ordinary users."""
    global _is_enabled
    _is_enabled = True


def is_reserved_uid(uid: int) -> bool:
    return FIRST_RESERVED_UID <= uid <= FIRST_RESERVED_UID + 0o777


def get_original_mode(status: os.stat_result) -> int:
    """Return `status.st_mode` as it was before the path was protected."""
    if _is_enabled and is_reserved_uid(status.st_uid):
        return status.st_mode & ~0o1777 | status.st_uid - FIRST_RESERVED_UID
    return status.st_mode


def get_read_only_mode(original_mode: int) -> int:
    """Return the bits that give the group, which commands are in, the owner's access less write."""
    return original_mode & 0o705 | (original_mode & 0o500) >> 3


def get_sticky_mode(original_mode: int) -> int:
    """Return the bits of a directory in which commands can remove only their own entries."""
    return original_mode & 0o705 | (original_mode & 0o700) >> 3 | stat.S_ISVTX


def set_original_mode(fd: int, mode: int) -> None:
    """Do what `os.fchmod` does, but keep a protected path protected."""
    if _is_enabled and is_reserved_uid((status := os.fstat(fd)).st_uid):
        os.fchown(fd, FIRST_RESERVED_UID + (mode & 0o777), -1)
        if not stat.S_IMODE(status.st_mode):
            return
        mode = get_sticky_mode(mode) if status.st_mode & stat.S_ISVTX else get_read_only_mode(mode)
    os.fchmod(fd, mode)

"""Stat signatures: strings that change whenever the content of a path may have.

The signature of a directory is "directory <mode>". That of any other file is
"<mtime> <inode> <mode> <ctime> <size>", with a unique suffix if it is racy: the ctime is so recent
that another write could leave it unchanged. A racy signature therefore equals no later one.
"""

from __future__ import annotations

import os
import stat

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    SYMLINK_PREFIX,
    UNKNOWN_VERSION,
)
from seamkit.providers.portable.fs.reserved_owner import get_original_mode

ABSENT_SIGNATURE = ""
UNKNOWN_SIGNATURE = "unknown"
"""The path cannot be read."""

SIGNATURE_PATTERN = (
    r"|unknown|directory [0-9]{1,5}"
    r"|-?[0-9]{1,30} [0-9]{1,40} [0-9]{1,6} -?[0-9]{1,30} [0-9]{1,19}(?: racy[0-9]{0,30})?"
)

UNREAD_FILE_VERSION = "000:" + "0" * 40
UNREAD_SYMLINK_VERSION = SYMLINK_PREFIX + "0" * 40
"""These two stand for a path of that type whose content has not been hashed."""

_DIRECTORY_PREFIX = "directory "
_RACY_MARKER = " racy"
_FINE_TIMESTAMP_RESOLUTION_NS = 50_000_000
_COARSE_TIMESTAMP_RESOLUTION_NS = 2_000_000_000


def make_signature(status: os.stat_result, scan_time_ns: int) -> str:
    """`scan_time_ns` is a time before `status` was read."""
    mode = get_original_mode(status)
    if stat.S_ISDIR(mode):
        return f"directory {mode & 0o7777}"
    ctime_ns = status.st_ctime_ns  # Unlike the mtime, no program can reset it.
    signature = f"{status.st_mtime_ns} {status.st_ino} {mode} {ctime_ns} {status.st_size}"
    has_fraction = ctime_ns % 1_000_000_000
    resolution_ns = (
        _FINE_TIMESTAMP_RESOLUTION_NS if has_fraction else _COARSE_TIMESTAMP_RESOLUTION_NS
    )
    if ctime_ns > scan_time_ns - resolution_ns:
        return f"{signature}{_RACY_MARKER}{scan_time_ns}"
    return signature


def is_racy(signature: str) -> bool:
    return _RACY_MARKER in signature


def mark_racy(signature: str) -> str:
    """Return a signature with the same attribute that, for a file, matches no scan."""
    if is_directory_signature(signature):
        return signature
    return signature.partition(_RACY_MARKER)[0] + _RACY_MARKER


def matches_status(signature: str, status: os.stat_result) -> bool:
    """Return whether the file's `status` has the fields of `signature`, racy or not."""
    return signature.partition(_RACY_MARKER)[0] == (
        f"{status.st_mtime_ns} {status.st_ino} {get_original_mode(status)} "
        f"{status.st_ctime_ns} {status.st_size}"
    )


def is_directory_signature(signature: str) -> bool:
    return signature.startswith(_DIRECTORY_PREFIX)


def get_size(signature: str) -> int:
    """Return 0 for a directory, and for an absent or unknown path."""
    fields = signature.split(" ")
    return int(fields[4]) if len(fields) > 2 else 0


def get_unread_version(signature: str) -> str:
    """Return a version that has only the type. A pipe, socket or device counts as absent."""
    fields = signature.split(" ")
    if len(fields) == 2:
        return DIRECTORY_VERSION
    if len(fields) == 1:
        return UNKNOWN_VERSION if signature else ABSENT_VERSION
    mode = int(fields[2]) & 0o177777
    if stat.S_ISREG(mode):
        return UNREAD_FILE_VERSION
    return UNREAD_SYMLINK_VERSION if stat.S_ISLNK(mode) else ABSENT_VERSION


def get_attribute(signature: str) -> int | None:
    """Return what sync carries besides the version: a file's mtime, or a directory's mode.

    The owner's bits of a directory are always set, so that sync can write in it. The mode of a
    sticky directory is not carried, since it is safe only together with that bit.
    """
    fields = signature.split(" ")
    if len(fields) == 2:
        mode = int(fields[1])
        return None if mode & stat.S_ISVTX else mode & 0o777 | 0o700
    is_file = len(fields) > 2 and stat.S_ISREG(int(fields[2]) & 0o177777)
    return int(fields[0]) if is_file else None


def is_unmodified_copy(signature: str, source_signature: str) -> bool:
    """Return whether two files have the same mtime, mode and size."""
    fields, source_fields = signature.split(" "), source_signature.split(" ")
    return len(fields) > 2 and fields[0:5:2] == source_fields[0:5:2]

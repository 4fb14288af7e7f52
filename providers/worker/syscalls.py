"""The Linux system calls that `os` lacks. The module can be imported on any platform."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import struct

from seamkit.providers.portable.paths import is_within

MS_RDONLY = 1
MS_NOSUID = 2
MS_NODEV = 4
MS_NOEXEC = 8
MS_REMOUNT = 32
MS_NOATIME = 1 << 10
MS_NODIRATIME = 1 << 11
MS_BIND = 1 << 12
MS_MOVE = 1 << 13
MS_REC = 1 << 14
MS_UNBINDABLE = 1 << 17
MS_PRIVATE = 1 << 18
MS_SLAVE = 1 << 19
MS_SHARED = 1 << 20
MS_RELATIME = 1 << 21
MS_STRICTATIME = 1 << 24

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MNT_DETACH = 2
SYS_MOUNT_SETATTR = 442

_FLAG_BY_MOUNT_OPTION = {
    "nosuid": MS_NOSUID,
    "nodev": MS_NODEV,
    "noexec": MS_NOEXEC,
    "noatime": MS_NOATIME,
    "nodiratime": MS_NODIRATIME,
    "relatime": MS_RELATIME,
}

libc = ctypes.CDLL(None, use_errno=True)


def check_result(result: int, path: str | None = None) -> int:
    """Return the `result` of a C function, or raise `OSError` from `errno` if it is negative."""
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), path)
    return result


def syscall(number: int, *args: int | bytes | None) -> int:
    return check_result(libc.syscall(*_widen_arguments(number, *args)))


def prctl(option: int, *args: int | bytes | None) -> int:
    return check_result(libc.prctl(*_widen_arguments(option, *args, *[0] * (4 - len(args)))))


def unshare(flags: int) -> None:
    check_result(libc.unshare(flags))


def mount(
    source: str | None, target: str, fstype: str | None, flags: int, data: str | None = None
) -> None:
    c_source, c_target, c_fstype, c_data = [
        None if text is None else os.fsencode(text) for text in (source, target, fstype, data)
    ]
    check_result(libc.mount(c_source, c_target, c_fstype, ctypes.c_ulong(flags), c_data), target)


def unmount(path: str) -> None:
    check_result(libc.umount2(os.fsencode(path), MNT_DETACH), path)


def bind_mount(source: str, target: str, *, read_only: bool = False) -> None:
    """Bind-mount `source`, and every mount beneath it, at `target`.

    `read_only` applies only in this mount namespace. For a mount that propagates to others, use
    a `source` that is already read-only.
    """
    mount(source, target, None, MS_BIND | MS_REC)
    if read_only:
        make_read_only(target)


def make_read_only(target: str) -> None:
    """Make the mount at `target`, and every mount beneath it, read-only."""
    attributes = struct.pack("4Q", MS_RDONLY, 0, 0, 0)
    path = os.fsencode(target)
    try:
        syscall(SYS_MOUNT_SETATTR, AT_FDCWD, path, AT_RECURSIVE, attributes, len(attributes))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # Before Linux 5.12, or under seccomp.
            raise
        _remount_read_only(os.path.realpath(target))


def read_mount_table() -> dict[str, list[str]]:
    """Return the options of the topmost mount at each mount point of this namespace."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.split(b" ") for line in file]
    return {_unescape_path(row[4]): row[5].decode().split(",") for row in rows}


def _remount_read_only(target: str) -> None:
    for path, options in read_mount_table().items():
        if not is_within(path, target):
            continue
        # A user namespace cannot clear the flags of an inherited mount.
        locked_flags = sum(_FLAG_BY_MOUNT_OPTION.get(option, 0) for option in options)
        if not locked_flags & (MS_NOATIME | MS_RELATIME):
            locked_flags |= MS_STRICTATIME
        try:
            mount(None, path, None, MS_REMOUNT | MS_BIND | MS_RDONLY | locked_flags)
        except OSError as error:
            is_unreachable = error.errno in (errno.ENOENT, errno.EACCES, errno.EINVAL)
            if path == target or not is_unreachable:
                raise


def _unescape_path(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def _widen_arguments(*args: int | bytes | None) -> list[ctypes.c_long | bytes | None]:
    """Convert ints to `long`: variadic functions read whole registers, and ctypes passes `int`."""
    return [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]

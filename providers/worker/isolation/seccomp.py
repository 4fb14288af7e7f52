"""A seccomp filter on the system calls that could bypass the namespaces and Landlock."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
import sys

from seamkit.providers.worker import syscalls

# Each system call's number on x86_64, then on aarch64.
FORBIDDEN_SYSCALLS = {
    "acct": (163, 89),
    "add_key": (248, 217),
    "bpf": (321, 280),
    "fsopen": (430, 430),
    "keyctl": (250, 219),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "move_mount": (429, 429),
    "open_by_handle_at": (304, 265),
    "open_tree": (428, 428),
    "perf_event_open": (298, 241),
    "pivot_root": (155, 41),
    "request_key": (249, 218),
    "setns": (308, 268),
    "syslog": (103, 116),
    "umount2": (166, 39),
    "userfaultfd": (323, 282),
}
# A filter cannot inspect the flags of these. On ENOSYS, programs fall back to older system calls.
UNINSPECTABLE_SYSCALLS = {"clone3": (435, 435), "io_uring_setup": (425, 425)}
SYS_CLONE, SYS_UNSHARE, SYS_IOCTL, SYS_SOCKET = (56, 220), (272, 97), (16, 29), (41, 198)
SYS_TRUNCATE, SYS_OPEN, SYS_OPENAT, SYS_OPENAT2 = (76, 45), (2, None), (257, 56), (437, 437)

TIOCSTI, AF_VSOCK, X32_SYSCALL_BIT = 0x5412, 40, 0x40000000
BPF_LOAD, BPF_AND, BPF_JEQ, BPF_JGE, BPF_RET = 0x20, 0x54, 0x15, 0x35, 0x06
RET_ALLOW, RET_ERRNO = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
# Offsets in `struct seccomp_data`.
NUMBER_OFFSET, ARCHITECTURE_OFFSET, ARGUMENTS_OFFSET = 0, 4, 16

# For each machine: its index in the pairs above, and its AUDIT_ARCH value.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
IS_SUPPORTED = sys.platform == "linux" and os.uname().machine in _ARCHITECTURES


def apply_filter(*, forbid_truncation: bool) -> None:
    """Install the filter on the calling process and its future children.

    `forbid_truncation` is for Landlock before ABI 3, which lets a process truncate any file.
    """
    architecture_index, audit_architecture = _ARCHITECTURES[os.uname().machine]
    program = [
        _encode_instruction(BPF_LOAD, ARCHITECTURE_OFFSET),
        _encode_instruction(BPF_JEQ, audit_architecture, skip_if_true=1),
        _encode_instruction(BPF_RET, RET_ERRNO | errno.ENOSYS),
        _encode_instruction(BPF_LOAD, NUMBER_OFFSET),
        _encode_instruction(BPF_JGE, X32_SYSCALL_BIT, skip_if_false=1),
        _encode_instruction(BPF_RET, RET_ERRNO | errno.ENOSYS),
    ]

    def deny_syscall(
        numbers: tuple[int | None, ...],
        error_number: int,
        argument_index: int | None = None,
        value: int = 0,
        mask: int = 0xFFFFFFFF,
    ) -> None:
        """Fail the call: always, or only if `arguments[argument_index] & mask == value`."""
        number = numbers[architecture_index]
        if number is None:
            return
        body = [_encode_instruction(BPF_RET, RET_ERRNO | error_number)]
        if argument_index is not None:
            body = [
                _encode_instruction(BPF_LOAD, ARGUMENTS_OFFSET + 8 * argument_index),
                _encode_instruction(BPF_AND, mask),
                _encode_instruction(BPF_JEQ, value, skip_if_false=1),
                *body,
                _encode_instruction(BPF_LOAD, NUMBER_OFFSET),
            ]
        program.extend([_encode_instruction(BPF_JEQ, number, skip_if_false=len(body)), *body])

    for numbers in FORBIDDEN_SYSCALLS.values():
        deny_syscall(numbers, errno.EPERM)
    for numbers in UNINSPECTABLE_SYSCALLS.values():
        deny_syscall(numbers, errno.ENOSYS)
    for numbers in (SYS_CLONE, SYS_UNSHARE):
        deny_syscall(numbers, errno.EPERM, 0, syscalls.CLONE_NEWUSER, mask=syscalls.CLONE_NEWUSER)
    deny_syscall(SYS_IOCTL, errno.EPERM, 1, TIOCSTI)
    deny_syscall(SYS_SOCKET, errno.EAFNOSUPPORT, 0, AF_VSOCK)
    if forbid_truncation:
        deny_syscall(SYS_TRUNCATE, errno.EACCES)
        deny_syscall(SYS_OPENAT2, errno.ENOSYS)
        flags_mask = os.O_TRUNC | os.O_ACCMODE
        for access_mode in (os.O_RDONLY, os.O_ACCMODE):
            deny_syscall(SYS_OPEN, errno.EACCES, 1, os.O_TRUNC | access_mode, mask=flags_mask)
            deny_syscall(SYS_OPENAT, errno.EACCES, 2, os.O_TRUNC | access_mode, mask=flags_mask)
    program.append(_encode_instruction(BPF_RET, RET_ALLOW))
    bytecode = ctypes.create_string_buffer(b"".join(program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(bytecode))
    syscalls.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, sock_fprog)


def _encode_instruction(
    opcode: int, operand: int, *, skip_if_true: int = 0, skip_if_false: int = 0
) -> bytes:
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, operand)

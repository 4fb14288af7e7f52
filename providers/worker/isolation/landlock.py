"""A grant as a Landlock ruleset, for whichever ABI version the kernel has."""

from __future__ import annotations

import os
import stat
import struct

from seamkit.providers.portable.fs.nofollow import open_nofollow
from seamkit.providers.portable.protocol.messages.supervisor import GrantMessage
from seamkit.providers.worker import syscalls
from seamkit.providers.worker.isolation.root_filesystem import DEVICE_NAMES

SYS_CREATE_RULESET, SYS_ADD_RULE, SYS_RESTRICT_SELF = 444, 445, 446
CREATE_RULESET_VERSION = 1
RULE_PATH_BENEATH = 1
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_BLOCK = 1 << 6, 1 << 11
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
SCOPE_ABSTRACT_SOCKETS, SCOPE_SIGNAL = 1, 2

RIGHTS_ADDED_BY_ABI = {1: (1 << 13) - 1, 2: REFER, 3: TRUNCATE, 5: IOCTL_DEV, 9: RESOLVE_UNIX}
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV
"""The rights that are valid in a rule for a path that is not a directory."""
READ_RIGHTS = EXECUTE | READ_FILE | READ_DIR
# Without RESOLVE_UNIX, a compartment can connect only to the sockets that it created.
WRITE_RIGHTS = (RESOLVE_UNIX - 1) & ~(MAKE_CHAR | MAKE_BLOCK)
DEVICE_RIGHTS = READ_FILE | WRITE_FILE | READ_DIR | TRUNCATE | IOCTL_DEV


def get_abi_version() -> int:
    """Return 0 if Landlock is unavailable."""
    try:
        return syscalls.syscall(SYS_CREATE_RULESET, None, 0, CREATE_RULESET_VERSION)
    except OSError:
        return 0


def create_ruleset(grant: GrantMessage, *, is_container: bool, has_namespaces: bool) -> int:
    """Return the descriptor of a ruleset that allows only `grant`."""
    abi_version = get_abi_version()
    handled_rights = sum(
        rights for min_version, rights in RIGHTS_ADDED_BY_ABI.items() if abi_version >= min_version
    )
    # An older kernel accepts the longer structure if the fields that it lacks are zero.
    scopes = SCOPE_ABSTRACT_SOCKETS | SCOPE_SIGNAL if abi_version >= 6 else 0
    attributes = struct.pack("3Q", handled_rights, 0, scopes)
    ruleset_fd = syscalls.syscall(SYS_CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in _list_path_rights(grant, is_container, has_namespaces):
        try:
            path_fd = open_nofollow(path)
        except OSError:
            continue  # Missing, or a symlink, whose target needs a grant of its own.
        mode = os.fstat(path_fd).st_mode
        if stat.S_ISSOCK(mode):  # The grant names the socket itself, so connecting is intended.
            rights = READ_FILE | RESOLVE_UNIX
        elif not stat.S_ISDIR(mode):
            rights &= FILE_RIGHTS
        rule = struct.pack("=Qi", rights & handled_rights, path_fd)
        syscalls.syscall(SYS_ADD_RULE, ruleset_fd, RULE_PATH_BENEATH, rule, 0)
        os.close(path_fd)
    return ruleset_fd


def apply_ruleset(ruleset_fd: int) -> None:
    """Restrict the calling process and its future children, and close `ruleset_fd`."""
    syscalls.syscall(SYS_RESTRICT_SELF, ruleset_fd, 0)
    os.close(ruleset_fd)


def _list_path_rights(
    grant: GrantMessage, is_container: bool, has_namespaces: bool
) -> list[tuple[str, int]]:
    # In a container, every device was added for the sandbox, including GPUs.
    device_names = set(os.listdir("/dev")) - {"shm", "mqueue"} if is_container else DEVICE_NAMES
    path_rights = [("/dev/" + name, DEVICE_RIGHTS) for name in (*device_names, "ptmx", "pts")]
    path_rights += [(path, READ_RIGHTS) for path in grant["read"]]
    path_rights += [(path, WRITE_RIGHTS) for path in (*grant["write"], *grant["private"])]
    if has_namespaces or (is_container and grant["compartment"] == "main"):
        path_rights.append(("/", READ_DIR))
    return path_rights

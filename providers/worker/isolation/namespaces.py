"""The namespaces that the supervisor creates for the whole sandbox, and the rules they enforce."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
import sys

from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.worker import processes, syscalls, system_paths
from seamkit.providers.worker.environment import WorkerEnvironment
from seamkit.providers.worker.isolation import landlock, root_filesystem, seccomp
from seamkit.providers.worker.isolation.accounts import AccountFiles
from seamkit.providers.worker.isolation.cgroups import Cgroups
from seamkit.providers.worker.isolation.copy_mounts import CopyMounts
from seamkit.providers.worker.isolation.sockets import HostSocketMasker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1

NO_NAMESPACES_MESSAGE = (
    "user namespaces are not available here. On Ubuntu 24.04, allow them with "
    "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; or use the docker provider"
)
NO_LANDLOCK_MESSAGE = (
    "the container's kernel has no Landlock. It requires Linux 5.13 or later on x86-64 or arm64, "
    "with landlock in its lsm= list"
)
RISK_BY_REQUIRED_RULE = {
    "files": "use any file that its user can",
    "network": "reach the network and the machine's sockets",
    "processes": "see the machine's processes",
}
"""What a command can do if `policy.unenforced` waives the rule."""


class Isolation:
    """The isolation mechanisms that are active for a sandbox."""

    def __init__(self, enforced: set[str], cgroups: Cgroups, accounts: AccountFiles) -> None:
        self.enforced = enforced
        """The names of the rules that the worker or the provider enforces."""
        self.cgroups = cgroups
        self.accounts = accounts
        self.has_namespaces = False
        self.uses_seatbelt = sys.platform == "darwin"
        self.socket_masker: HostSocketMasker | None = None
        self.unmasked_namespace_fd: int | None = None
        """A descriptor of the mount namespace in which no mask is mounted."""


def set_up_isolation(
    environment: WorkerEnvironment,
    provider_enforces: set[str],
    cgroups: Cgroups,
    accounts: AccountFiles,
    copy_mounts: CopyMounts | None,
) -> Isolation:
    """Move the calling process into the sandbox's namespaces, if the target allows it.

    Raises:
        WorkerError: a required rule can be neither enforced nor waived.
    """
    isolation = Isolation(provider_enforces | cgroups.enforced, cgroups, accounts)
    abi_version = landlock.get_abi_version() if processes.IS_LINUX else 0
    if processes.IS_LINUX and not (environment.is_container and "processes" in provider_enforces):
        state_path = environment.state_directory.path
        socket_masker = HostSocketMasker(state_path) if abi_version < 9 else None
        with open_loopback_canary() as canary:
            if _try_unshare(environment):
                _configure_namespaces(environment, isolation, copy_mounts)
                isolation.socket_masker = socket_masker
                if not is_reachable(canary):
                    isolation.enforced.add("network")
    if abi_version and seccomp.IS_SUPPORTED:
        isolation.enforced.add("files")
    if isolation.uses_seatbelt:
        isolation.enforced.update(RISK_BY_REQUIRED_RULE)
    _check_required_rules(environment, isolation.enforced)
    if "masks" not in environment.unenforced:
        # If the worker cannot mount the masks, the provider does. No call starts without them.
        isolation.enforced.add("masks")
    return isolation


def enter_unmasked_namespace(isolation: Isolation) -> None:
    """Move the calling process into the mount namespace that has no masks."""
    if isolation.unmasked_namespace_fd is not None:
        syscalls.check_result(
            syscalls.libc.setns(isolation.unmasked_namespace_fd, syscalls.CLONE_NEWNS)
        )


@contextlib.contextmanager
def use_unmasked_namespace(isolation: Isolation) -> Iterator[None]:
    """Keep the calling process in the mount namespace that has no masks, until the block ends."""
    original_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    try:
        enter_unmasked_namespace(isolation)
        yield
    finally:
        result = syscalls.libc.setns(original_fd, syscalls.CLONE_NEWNS)
        os.close(original_fd)
        syscalls.check_result(result)


def open_loopback_canary() -> socket.socket:
    """Return a listener on the target's loopback, which an isolated process cannot reach."""
    canary = socket.socket()
    with contextlib.suppress(OSError):  # The target's loopback may be down.
        canary.bind(("127.0.0.1", 0))
        canary.listen(1)
    return canary


def is_reachable(canary: socket.socket) -> bool:
    with contextlib.suppress(OSError), socket.socket() as client:
        return client.connect_ex(("127.0.0.1", canary.getsockname()[1])) == 0
    return False


def _check_required_rules(environment: WorkerEnvironment, enforced: set[str]) -> None:
    missing_rules = [
        rule
        for rule in RISK_BY_REQUIRED_RULE
        if rule not in enforced and rule not in environment.unenforced
    ]
    if environment.is_disposable and environment.is_container and "files" in missing_rules:
        # Every path is granted. A compartment with a narrower grant fails its own self-test.
        missing_rules.remove("files")
    if not missing_rules:
        return
    lacks_only_landlock = environment.is_container and missing_rules == ["files"]
    cause = NO_LANDLOCK_MESSAGE if lacks_only_landlock else NO_NAMESPACES_MESSAGE
    names = ", ".join(missing_rules)
    risks = " and ".join(RISK_BY_REQUIRED_RULE[rule] for rule in missing_rules)
    raise WorkerError(
        ErrorCode.CANNOT_ENFORCE,
        f"cannot enforce {names}: {cause}. To run without, add {names} to policy.unenforced. "
        f"A command can then {risks}.",
        rule=missing_rules[0],
    )


def _try_unshare(environment: WorkerEnvironment) -> bool:
    """Enter new mount and network namespaces, through a user namespace if necessary."""
    try:
        _unshare_mount_and_network()
    except OSError:
        if environment.owner[0] != os.geteuid():
            return False
        # A process cannot leave a user namespace that proves unusable, so a child tests it.
        _, wait_status = os.waitpid(processes.run_in_child(_probe_user_namespace), 0)
        if wait_status:
            return False
        _unshare_with_user_namespace()
    return True


def _configure_namespaces(
    environment: WorkerEnvironment, isolation: Isolation, copy_mounts: CopyMounts | None
) -> None:
    if not environment.owner[0] and not environment.is_container:
        # Root owns the system's secrets, and needs no capability to read them.
        _hide_paths(system_paths.find_private_paths("/etc"), environment.state_directory.path)
    if copy_mounts:
        copy_mounts.mount_copy()
        # Only now: a bind mount of a shared mount is its peer, so a directory that is mounted in
        # place would also appear below the state directory, and be removed with it.
        syscalls.mount(None, "/", None, syscalls.MS_REC | syscalls.MS_SHARED)
    isolation.unmasked_namespace_fd = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    syscalls.unshare(syscalls.CLONE_NEWNS)
    if copy_mounts:  # Later mounts propagate to this namespace, and its masks do not go back.
        syscalls.mount(None, "/", None, syscalls.MS_REC | syscalls.MS_SLAVE)
    syscalls.mount(None, "/", None, syscalls.MS_REC | syscalls.MS_SHARED)
    _configure_loopback()
    isolation.has_namespaces = True
    isolation.enforced |= {"files", "masks", "processes"}


def _configure_loopback() -> None:
    """Bring `lo` up, and add a second address.

    With only 127.0.0.1, glibc's AI_ADDRCONFIG treats IPv4 as absent, even for localhost.
    """
    alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.1.1"))
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        with contextlib.suppress(OSError):
            fcntl.ioctl(control_socket, SIOCSIFADDR, alias)


def _unshare_mount_and_network() -> None:
    syscalls.unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWNET)
    syscalls.mount(None, "/", None, syscalls.MS_REC | syscalls.MS_SLAVE)


def _unshare_with_user_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    syscalls.unshare(syscalls.CLONE_NEWUSER)
    for name, content in (
        ("setgroups", "deny"),
        ("uid_map", f"{uid} {uid} 1"),
        ("gid_map", f"{gid} {gid} 1"),
    ):
        with open("/proc/self/" + name, "w") as file:
            file.write(content)
    _unshare_mount_and_network()


def _probe_user_namespace() -> None:
    """Exit with status 1 unless every step works.

    In a container that masks parts of /proc, only the last step, mounting a new /proc, fails.
    """
    try:
        _unshare_with_user_namespace()
        syscalls.unshare(syscalls.CLONE_NEWPID)
        if child_pid := os.fork():
            os._exit(bool(os.waitpid(child_pid, 0)[1]))
        syscalls.mount("proc", "/proc", "proc", root_filesystem.PROC_MOUNT_FLAGS)
    except OSError:
        os._exit(1)


def _hide_paths(paths: list[str], state_path: str) -> None:
    """Mount an empty file or directory of mode 0 over each of `paths`."""
    empty_file, empty_directory = state_path + "/no-file", state_path + "/no-directory"
    os.close(os.open(empty_file, os.O_CREAT, 0))
    os.makedirs(empty_directory, 0, exist_ok=True)
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            source = empty_directory if os.path.isdir(path) else empty_file
            syscalls.bind_mount(source, path, read_only=True)

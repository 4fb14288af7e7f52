"""A compartment's private root: an empty tmpfs on which only the granted paths are mounted."""

from __future__ import annotations

import contextlib
import os
import stat

from seamkit.providers.portable.fs.nofollow import open_nofollow
from seamkit.providers.portable.paths import is_within, iterate_symlinks, list_paths_excluding
from seamkit.providers.portable.protocol.messages.supervisor import GrantMessage
from seamkit.providers.worker import syscalls
from seamkit.providers.worker.calls import get_real_path
from seamkit.providers.worker.environment import WorkerEnvironment
from seamkit.providers.worker.isolation.accounts import AccountFiles

DEVICE_NAMES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_SYMLINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
PSEUDO_FILESYSTEMS = ("/proc", "/dev")
"""Each compartment gets new instances of these, never the target's."""
TMPFS_MOUNT_FLAGS = syscalls.MS_NOSUID | syscalls.MS_NODEV
PROC_MOUNT_FLAGS = TMPFS_MOUNT_FLAGS | syscalls.MS_NOEXEC | syscalls.MS_RDONLY
READ_ONLY_REMOUNT_FLAGS = (
    TMPFS_MOUNT_FLAGS | syscalls.MS_REMOUNT | syscalls.MS_BIND | syscalls.MS_RDONLY
)


class _Mount:
    def __init__(self, source: str | None, *, is_writable: bool = False) -> None:
        self.source = source
        """The path to bind-mount, or None for an empty read-only tmpfs."""
        self.is_writable = is_writable


def enter_private_root(
    environment: WorkerEnvironment, accounts: AccountFiles, grant: GrantMessage
) -> None:
    """Enter new mount, pid and IPC namespaces, and pivot into a root that contains only `grant`.

    The calling process exits, and this returns in its child.
    """
    syscalls.unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWPID | syscalls.CLONE_NEWIPC)
    if os.fork():
        os._exit(0)
    # The supervisor's masks propagate into a slave mount, and nothing propagates back.
    syscalls.mount(None, "/", None, syscalls.MS_REC | syscalls.MS_SLAVE)
    original_umask = os.umask(0o022)
    root = environment.state_directory.path + "/root"
    mounts = _plan_mounts(environment, grant)
    syscalls.mount("tmpfs", root, "tmpfs", TMPFS_MOUNT_FLAGS, "mode=755")
    syscalls.mount(None, root, None, syscalls.MS_UNBINDABLE)
    _mount_pseudo_filesystems(root)
    tmpfs_paths = _apply_mounts(root, mounts)
    if environment.copy_mounts:
        environment.copy_mounts.require_mounted()
    for path in mounts:
        if get_real_path(path) != path:
            _copy_symlinks(root, path)
    if environment.workspace_alias:
        _copy_symlinks(root, environment.workspace_alias)
    if not any(is_within("/etc", path) for path in grant["write"]):
        for path, content in accounts.render_files(grant["home"]):
            _overlay_file(root, path, content)
    with contextlib.suppress(OSError):
        os.symlink(environment.workspace, root + "/workspace")
    for path in (*tmpfs_paths, root):
        syscalls.mount(None, path, None, READ_ONLY_REMOUNT_FLAGS)
    os.chdir(root)
    syscalls.check_result(syscalls.libc.pivot_root(b".", b"."))
    syscalls.unmount(".")
    os.chdir("/")
    os.umask(original_umask)


def _plan_mounts(environment: WorkerEnvironment, grant: GrantMessage) -> dict[str, _Mount]:
    """Return the mount for each mount point, parents first."""
    workspace, state_directory = environment.workspace, environment.state_directory
    mounts: dict[str, _Mount] = {}
    for granted_paths, is_writable in ((grant["read"], False), (grant["write"], True)):
        for granted_path in granted_paths:
            paths = [granted_path]
            if granted_path == "/":
                # /run contains sockets, and a read-only mount does not prevent connecting to one.
                paths = list_paths_excluding({*PSEUDO_FILESYSTEMS, "/run", "/tmp"})
            for path in paths:
                if path not in PSEUDO_FILESYSTEMS:
                    mounts[path] = _Mount(path, is_writable=is_writable)
    has_private_tmp = "/tmp" in grant["private"]
    if has_private_tmp and workspace != "/tmp":
        mounts.pop("/tmp", None)
    if not any(is_within(workspace, path) for path in mounts):
        # Otherwise it would be missing, or be a writable directory in the compartment's /tmp.
        mounts[workspace] = _Mount(None)
    if any(is_within(state_directory.path, path) for path in mounts):
        mounts[state_directory.path] = _Mount(None)
        mounts.setdefault(
            state_directory.public_directory, _Mount(state_directory.public_directory)
        )
        if is_within(workspace, state_directory.path) and "/" in grant["write"]:
            mounts[workspace] = _Mount(workspace, is_writable=True)
    cache_directory = environment.cache_directory
    if cache_directory and any(is_within(cache_directory, path) for path in mounts):
        mounts[cache_directory] = _Mount(None)
    compartment_directory = os.path.join(
        state_directory.compartments_directory, grant["compartment"]
    )
    home, tmp = compartment_directory + "/home", compartment_directory + "/tmp"
    mounts[home] = _Mount(home, is_writable=True)
    mounts.setdefault("/tmp" if has_private_tmp else tmp, _Mount(tmp, is_writable=True))
    return dict(sorted(mounts.items(), key=lambda item: item[0].split("/")))


def _apply_mounts(root: str, mounts: dict[str, _Mount]) -> list[str]:
    """Mount `mounts` under `root`, and return the tmpfs mount points, which are still writable."""
    tmpfs_paths = []
    mounted_paths: list[str] = []
    for path, mount in mounts.items():
        ancestor = next((other for other in reversed(mounted_paths) if is_within(path, other)), "")
        if (
            ancestor
            and mount.source == path
            and mounts[ancestor].source == ancestor
            and mounts[ancestor].is_writable == mount.is_writable
        ):
            continue  # The nearest ancestor's mount already exposes it with the same access.
        try:
            fd = open_nofollow(mount.source or path)
        except OSError:
            continue  # Missing, or a symlink, whose target needs a grant of its own.
        try:
            _create_mount_point(root + path, is_directory=stat.S_ISDIR(os.fstat(fd).st_mode))
            if mount.source:
                syscalls.bind_mount(
                    f"/proc/self/fd/{fd}", root + path, read_only=not mount.is_writable
                )
            else:
                syscalls.mount("tmpfs", root + path, "tmpfs", TMPFS_MOUNT_FLAGS, "mode=755")
                tmpfs_paths.append(root + path)
        finally:
            os.close(fd)
        mounted_paths.append(path)
    return tmpfs_paths


def _create_mount_point(path: str, *, is_directory: bool) -> None:
    if not os.path.lexists(path):
        _create_mount_point(os.path.dirname(path), is_directory=True)
        if is_directory:
            os.mkdir(path)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    os.close(open_nofollow(path))  # An earlier compartment may have left symlinks in its /tmp.


def _copy_symlinks(root: str, path: str) -> None:
    """Recreate under `root` the symlinks that `path` passes through, such as /bin to usr/bin."""
    for symlink, target in iterate_symlinks(path):
        if not os.path.lexists(root + symlink):
            _create_mount_point(os.path.dirname(root + symlink), is_directory=True)
            os.symlink(target, root + symlink)


def _overlay_file(root: str, path: str, content: bytes) -> None:
    """Mount a read-only file with `content` over `path`, in this compartment only."""
    if os.path.isfile(root + path):
        with open(root + "/dev/shm/overlay", "xb") as file:  # `root` itself is unbindable.
            file.write(content)
        syscalls.bind_mount(file.name, root + path, read_only=True)
        os.unlink(file.name)


def _mount_pseudo_filesystems(root: str) -> None:
    for path in ("/proc", "/dev", "/dev/pts", "/dev/shm"):
        os.makedirs(root + path, exist_ok=True)
    syscalls.mount("proc", root + "/proc", "proc", PROC_MOUNT_FLAGS)
    syscalls.mount("tmpfs", root + "/dev/shm", "tmpfs", TMPFS_MOUNT_FLAGS, "mode=1777")
    options = "newinstance,ptmxmode=0666,mode=620"
    syscalls.mount("devpts", root + "/dev/pts", "devpts", syscalls.MS_NOSUID, options)
    for name in DEVICE_NAMES:
        os.close(os.open(f"{root}/dev/{name}", os.O_CREAT))
        syscalls.bind_mount("/dev/" + name, f"{root}/dev/{name}", read_only=True)
    for name, target in DEVICE_SYMLINKS.items():
        os.symlink(target, f"{root}/dev/{name}")

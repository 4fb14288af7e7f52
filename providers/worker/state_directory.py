"""The sandbox's directory in the target: its lease, compartment homes and private copy."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import time

from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.supervisor import TAKEOVER_TIMEOUT, SandboxEntry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

DIRECTORY_PREFIX = "seamkit-"
LEASE_VERSION = 1
LEASE_SIZE = 128
LEASE_POLL_INTERVAL = 0.02

_DIRECTORY_NAME = re.compile(DIRECTORY_PREFIX + "[0-9a-f]{16,}")


class StateDirectory:
    """A worker holds an exclusive lock on the file `lease` for as long as it runs.

    A worker that waits for that lock holds a shared lock on the file `queue`.
    """

    def __init__(self, sandbox_id: str, path: str | None, *, resume: bool) -> None:
        self.path = os.path.realpath(
            path or os.path.join(find_temporary_directory(), DIRECTORY_PREFIX + sandbox_id)
        )
        self.compartments_directory = self.path + "/cells"
        self.public_directory = self.path + "/public"
        self._acquire_lease()
        self.is_resumed = resume and os.path.isdir(self.compartments_directory)
        for directory in (self.compartments_directory, self.public_directory, self.path + "/root"):
            os.makedirs(directory, exist_ok=True)
            os.chmod(directory, 0o755)

    def _acquire_lease(self) -> None:
        deadline = time.monotonic() + TAKEOVER_TIMEOUT
        while time.monotonic() < deadline:
            # The previous holder may be removing the directory.
            with contextlib.suppress(FileNotFoundError):
                self._create_directory()
                if self._wait_for_lease(deadline):
                    return
        raise WorkerError(
            ErrorCode.SANDBOX_IN_USE, "the sandbox is in use elsewhere. Close it there first."
        )

    def _create_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)
        if os.lstat(self.path).st_uid != os.geteuid():
            raise WorkerError(ErrorCode.PROVIDER_ERROR, f"{self.path} belongs to another user")
        os.chmod(self.path, 0o711)

    def _wait_for_lease(self, deadline: float) -> bool:
        with contextlib.ExitStack() as stack:
            queue_fd = self._open_lock_file("queue")
            stack.callback(os.close, queue_fd)
            fcntl.flock(queue_fd, fcntl.LOCK_SH)
            lease_fd = self._open_lock_file("lease")
            stack.callback(os.close, lease_fd)
            while not _try_lock(lease_fd):
                if time.monotonic() > deadline:
                    return False
                time.sleep(LEASE_POLL_INTERVAL)
            if not os.fstat(lease_fd).st_nlink:
                return False
            self._lease_fd, self._queue_fd = os.dup(lease_fd), self._open_lock_file("queue")
            return True

    def _open_lock_file(self, name: str) -> int:
        return os.open(f"{self.path}/{name}", os.O_RDWR | os.O_CREAT, 0o600)

    def has_lease_waiter(self) -> bool:
        """Return whether another worker is waiting for the lease."""
        is_queue_empty = _try_lock(self._queue_fd)
        fcntl.flock(self._queue_fd, fcntl.LOCK_UN)
        return not is_queue_empty

    def set_ttl(self, ttl: float) -> None:
        """Keep the files for `ttl` seconds after the last renewal of the lease."""
        text = json.dumps({"version": LEASE_VERSION, "ttl": ttl})
        os.pwrite(self._lease_fd, text.ljust(LEASE_SIZE).encode(), 0)

    def renew_lease(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._lease_fd)

    def remove_compartment_directory(self, name: str) -> None:
        remove_tree(os.path.join(self.compartments_directory, name), force=True)

    def remove(self, discard_directory: Callable[[str], None] | None = None) -> None:
        """Remove everything, after `discard_directory` could move each subdirectory away."""
        if discard_directory:
            with contextlib.suppress(OSError):
                for entry in list(os.scandir(self.path)):
                    if entry.is_dir(follow_symlinks=False):
                        discard_directory(entry.path)
        _remove_state_directory(self.path)


def list_sandboxes(should_remove: Callable[[str, float], bool]) -> list[SandboxEntry]:
    """Return this user's sandboxes, after removing those that `should_remove` selects.

    `should_remove` gets the id and the expiry time of each sandbox that is not in use.
    """
    entries: list[SandboxEntry] = []
    parent = find_temporary_directory()
    for name in sorted(filter(_DIRECTORY_NAME.fullmatch, os.listdir(parent))):
        sandbox_id, path = name[len(DIRECTORY_PREFIX) :], os.path.join(parent, name)
        with contextlib.suppress(OSError, ValueError, KeyError), open(path + "/lease") as file:
            lease = json.load(file)
            if os.lstat(path).st_uid != os.geteuid() or lease["version"] != LEASE_VERSION:
                continue
            expires_at = os.fstat(file.fileno()).st_mtime + lease["ttl"]
            # A shared lock, so that a concurrent listing does not mistake this one for a worker.
            if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                entries.append(SandboxEntry(sandbox_id=sandbox_id, expires_at=None))
            elif should_remove(sandbox_id, expires_at):
                _remove_state_directory(path)
            else:
                entries.append(SandboxEntry(sandbox_id=sandbox_id, expires_at=expires_at))
    return entries


def _remove_state_directory(path: str) -> None:
    # The lease is removed last. Until then no worker can acquire the directory, and a later
    # listing can complete an interrupted removal.
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(path), key=lambda name: (name == "lease", name == "queue")):
            remove_tree(os.path.join(path, name), force=True)
        os.rmdir(path)


def _try_lock(fd: int, lock_type: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, lock_type | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def find_temporary_directory() -> str:
    """Return the parent of state directories. /var/tmp is preferred: it survives a reboot."""
    for directory in ("/var/tmp", os.environ.get("TMPDIR", "/tmp"), "/tmp"):
        if os.access(directory, os.W_OK):
            return directory
    raise WorkerError(ErrorCode.PROVIDER_ERROR, "the target has no writable /var/tmp or /tmp")

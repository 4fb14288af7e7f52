"""The host's state for each sandbox: checkpoints, the sync journal, conflicts and bundles."""

import fcntl
import os
import time
from collections.abc import Container
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio

from seamkit.capabilities.errors import ProviderError
from seamkit.state.paths import get_state_directory
lazy from seamkit.providers.portable.fs.atomic import write_file
lazy from seamkit.providers.portable.fs.removal import remove_tree
lazy from seamkit.providers.workspace.formats import CorruptStateFile, decode_state, encode_state
lazy from seamkit.providers.workspace.host_io import translate_host_errors

LEASE_FILE_NAME = "lease"
"""Contains the ttl, and is locked while the sandbox is open."""

UNSYNCED_REF_FILE_NAME = "ref.json"
"""Contains the ref, and exists while the sandbox's copy may have changes that the host lacks."""


def get_sandbox_state_directory(sandbox_id: str) -> Path:
    """Return the state directory of a sandbox. It may not exist."""
    return get_state_directory() / "workspaces" / sandbox_id


def find_unsynced_ref_path(sandbox_id: str) -> Path | None:
    """Return the file with the sandbox's ref, if the sandbox may have unsynced changes."""
    path = get_sandbox_state_directory(sandbox_id) / UNSYNCED_REF_FILE_NAME
    return path if path.exists() else None


class HostState:
    """The state directory of one open sandbox. It is created only when it is needed."""

    def __init__(self, sandbox_id: str, ttl: float) -> None:
        self._sandbox_id = sandbox_id
        self._ttl = ttl
        self._directory = get_sandbox_state_directory(sandbox_id)
        self._lease_path = self._directory / LEASE_FILE_NAME
        self._open_leases = ExitStack()

    def acquire_lease(self) -> Path:
        """Create the directory, lock its lease until the sandbox closes, and return its path."""
        with translate_host_errors():
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A file object would emit ResourceWarning at exit if the sandbox is never closed.
            lease_fd = os.open(self._lease_path, os.O_RDWR | os.O_CREAT, 0o600)
        self._open_leases.callback(os.close, lease_fd)
        fcntl.flock(lease_fd, fcntl.LOCK_SH)
        self._renew_lease(self._ttl)
        return self._directory

    def resume_lease(self) -> None:
        """Lock the lease if the directory exists. Raise if a newer seamkit wrote it."""
        if self._directory.exists():
            _read_ttl(self._lease_path)
            self.acquire_lease()

    def mark_unsynced(self, ref: str) -> None:
        """Store `ref`. If this client is killed, it is the only way to the unsynced changes."""
        write_file(str(self._directory / UNSYNCED_REF_FILE_NAME), [ref.encode()])

    def mark_synced(self) -> None:
        (self._directory / UNSYNCED_REF_FILE_NAME).unlink(missing_ok=True)

    async def release_lease(self, ttl: float | None) -> None:
        """Unlock the lease. Keep the state for `ttl` seconds, or remove it if there is no `ttl`."""
        with self._open_leases:
            if not ttl:
                await remove_state(self._sandbox_id)
            elif self._directory.exists():
                self._renew_lease(ttl)

    def _renew_lease(self, ttl: float) -> None:
        with suppress(OSError, ProviderError):
            _read_ttl(self._lease_path)  # Raises for a newer format, which must not be overwritten.
            self._lease_path.write_bytes(encode_state({"ttl": float(ttl)}))


async def remove_state(sandbox_id: str) -> None:
    if (directory := get_sandbox_state_directory(sandbox_id)).exists():
        await anyio.to_thread.run_sync(_clear_directory, directory)


def remove_expired_state(live_sandbox_ids: Container[str]) -> None:
    """Remove the state whose lease is unlocked and expired, except for the given sandbox ids.

    A sandbox expires in its target, which does not notify the host.
    """
    for lease_path in get_sandbox_state_directory("").glob(f"*/{LEASE_FILE_NAME}"):
        directory = lease_path.parent
        with suppress(OSError, ProviderError), lease_path.open() as lease_file:
            fcntl.flock(lease_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            last_use_time = max(entry.stat().st_mtime for entry in directory.iterdir())
            if (
                directory.name not in live_sandbox_ids
                and last_use_time + _read_ttl(lease_path) < time.time()
            ):
                _clear_directory(directory)


def _read_ttl(lease_path: Path) -> float:
    """A missing or corrupt lease never expires. A newer format raises `ProviderError`."""
    try:
        return float(decode_state(lease_path, lease_path.read_bytes(), {"ttl": float})["ttl"])
    except OSError, CorruptStateFile:
        return float("inf")


def _clear_directory(directory: Path) -> None:
    """Remove everything but conflicts and bundles, which are the user's data."""
    remove_tree(str(directory / "checkpoints"), force=True)
    for path in (
        *directory.glob("*.json"),
        *directory.glob("git-*.jsonl"),
        directory / LEASE_FILE_NAME,
    ):
        path.unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()

"""What a sandbox has acquired in the target, and must release even if opening fails part-way."""

from __future__ import annotations

import contextlib

from seamkit.providers.portable.protocol.messages.supervisor import TAKEOVER_TIMEOUT
from seamkit.providers.worker.isolation import namespaces
from seamkit.providers.worker.isolation.cgroups import Cgroups
from seamkit.providers.worker.state_directory import StateDirectory


class SandboxResources:
    """Each resource is None until it has been acquired."""

    def __init__(self) -> None:
        self.state_directory: StateDirectory | None = None
        self.cgroups: Cgroups | None = None
        self.isolation: namespaces.Isolation | None = None
        self.ttl: float | None = None
        """Seconds for which to keep the files if the host disconnects."""

    def renew_lease(self) -> None:
        if self.state_directory:
            self.state_directory.renew_lease()

    def has_lease_waiter(self) -> bool:
        """Return whether another worker is waiting to take the sandbox over."""
        return self.state_directory is not None and self.state_directory.has_lease_waiter()

    def release(self, ttl: float | None) -> None:
        """Keep the files for `ttl` seconds, or remove them if it is None."""
        if self.cgroups:
            self.cgroups.remove()
        if not self.state_directory:
            return
        if ttl:
            self.state_directory.set_ttl(ttl)
            return
        if self.isolation:
            with contextlib.suppress(OSError):
                # A mount point cannot be removed.
                namespaces.enter_unmasked_namespace(self.isolation)
        self.state_directory.remove()

    def release_after_disconnect(self) -> None:
        """The stream closed without a `close` request. Keep files that may exist nowhere else."""
        self.release(self.ttl or (TAKEOVER_TIMEOUT if self.has_lease_waiter() else None))

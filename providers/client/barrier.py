"""The interface through which calls keep a copied workspace coherent with the host's."""

from typing import Protocol


class CallBarrier(Protocol):
    async def before_call(self) -> None:
        """Wait until the sandbox has every change that was completed on the host."""

    async def after_call(self) -> None:
        """Wait until the host has every change that the supervisor has reported."""

    async def pull_changes(self) -> None:
        """Have the supervisor report every change so far, and wait until the host has them."""

    def invalidate_sandbox(self) -> None:
        """Make the next pull rescan the sandbox, because it was changed without events."""

    def wake_background(self) -> None:
        """Have the background flow check whether it has work."""

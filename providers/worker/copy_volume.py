"""A volume that a container's provider mounts for the private copy, and may reuse as a cache."""

from __future__ import annotations

import os
from contextlib import suppress

from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.paths import is_within, iterate_parents
from seamkit.providers.portable.protocol.messages.supervisor import CopyVolumeMessage
from seamkit.providers.worker import syscalls

CACHE_ID_ATTRIBUTE = "user.seamkit.cache-id.1"
"""Set on the volume's root only while no sandbox uses it, and only after a complete sync."""


class CopyVolume:
    def __init__(self, message: CopyVolumeMessage) -> None:
        self.path, self.link_path = message["path"], message["link_path"]
        self._is_cached = message["is_cached"]
        self.cache_id: str | None = None

    def claim_content(self, owner: tuple[int, int]) -> None:
        """Prepare the volume for a new sandbox. Content without a cache id is removed."""
        for mount_point in syscalls.read_mount_table():  # The image's own volumes.
            for path in (mount_point, *iterate_parents(mount_point)):
                if is_within(path, self.path):
                    os.lchown(path, *owner)
        if not self._is_cached:
            return
        try:
            cache_id = os.getxattr(self.path, CACHE_ID_ATTRIBUTE)
            os.removexattr(self.path, CACHE_ID_ATTRIBUTE)
            self.cache_id = cache_id.decode(errors="replace")
        except OSError:
            for name in os.listdir(self.path):
                remove_tree(f"{self.path}/{name}", force=True)
        if self.link_path and os.path.lexists(self.path + "/.git"):
            remove_tree(self.path + "/.git", force=True)  # Sync resets only the workspace below it.

    def store_cache_id(self, cache_id: str) -> bool:
        """Mark the content as reusable, and return whether a later sandbox can reuse it."""
        if self._is_cached:
            with suppress(OSError):
                os.setxattr(self.path, CACHE_ID_ATTRIBUTE, cache_id.encode())
                return True
        return False

    def create_link(self, workspace: str) -> None:
        """Make `link_path` lead to `workspace`. It replaces the image's files, as a mount would."""
        if self.link_path:
            with suppress(OSError):  # A mount point cannot be replaced.
                if os.path.lexists(self.link_path):
                    remove_tree(self.link_path, force=True)
                os.makedirs(os.path.dirname(self.link_path), exist_ok=True)
                os.symlink(workspace, self.link_path)

    def resolve_path(self, path: str) -> str:
        """Return the real path, but follow no symlink in the volume: a sandbox may have made it."""
        resolved_path = "/"
        for name in path.split("/"):
            resolved_path = os.path.normpath(os.path.join(resolved_path, name))
            if not is_within(resolved_path, self.path):
                resolved_path = os.path.realpath(resolved_path)
        return resolved_path

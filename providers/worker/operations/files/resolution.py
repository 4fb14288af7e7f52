"""Verifying that the path that the guards authorized is the path that the kernel will use."""

from __future__ import annotations

import os

from seamkit.providers.portable.protocol.errors import RedirectError
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath
from seamkit.providers.worker.calls import get_real_path


def resolve_path(path: AuthorizedPath, *, follow_symlinks: bool = True) -> str:
    """Return the real path. Without `follow_symlinks`, its last component can be a symlink.

    Raises:
        RedirectError: the real path is not the authorized path.
    """
    requested, authorized = path["requested"], path["authorized"]
    real_path = get_real_path(requested) if follow_symlinks else _resolve_parent(requested)
    if real_path != authorized:
        raise RedirectError(requested, authorized, real_path)
    return real_path


def _resolve_parent(path: str) -> str:
    parent, name = os.path.split(path.rstrip("/") or "/")
    if name in ("", ".", ".."):
        return get_real_path(path)
    return os.path.join(get_real_path(parent), name)

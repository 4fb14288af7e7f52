"""The form in which a file operation receives a path."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import AbsolutePath, TypedDict


class AuthorizedPath(TypedDict):
    """The worker acts only if `requested` resolves to `authorized`.

    Otherwise it fails with `ErrorCode.REDIRECT`, and the host authorizes the real path instead.
    """

    requested: AbsolutePath
    """The path as the caller gave it, made absolute. It may contain symlinks and `..`."""
    authorized: AbsolutePath
    """The normalized path that the guards allowed."""


def trust_path(real_path: str) -> AuthorizedPath:
    """Return the message for a path that seamkit itself chose, and that no guard checks."""
    return AuthorizedPath(requested=real_path, authorized=real_path)

"""Masks: the mounts that enforce deny rules inside a granted tree."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import AbsolutePath, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal


class MaskMessage(TypedDict):
    """A `capabilities.grant.Mask` on the wire. That class documents the kinds."""

    path: AbsolutePath
    kind: Literal["hidden", "read-only", "pinned"]
    is_directory: bool

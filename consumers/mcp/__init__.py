"""A sandbox's tools, served over the Model Context Protocol."""

from seamkit.capabilities.errors import require_extra

# Every module of this package needs the SDK, so the extra is checked once, here.
with require_extra("mcp"):
    import mcp  # noqa: F401

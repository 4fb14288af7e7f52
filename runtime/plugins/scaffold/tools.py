"""Each decorated function is a tool. A model receives its signature and its docstring."""

import seamkit


@seamkit.tool(read_only=True)
async def count_lines(ctx: seamkit.Context, path: str) -> int:
    """Count the lines in a file."""
    return len((await ctx.fs.read_bytes(path)).splitlines())

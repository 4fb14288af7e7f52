import seamkit


@seamkit.tool(read_only=True)
async def get_file_size(ctx: seamkit.Context, path: str) -> int:
    """Size of a file in bytes."""
    return len(await ctx.fs.read_bytes(path))

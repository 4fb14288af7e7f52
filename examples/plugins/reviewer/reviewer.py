"""Sends the workspace's images to a model. It can read nothing else, and write nothing."""

import mimetypes

import seamkit


@seamkit.tool(read_only=True)
async def measure(ctx: seamkit.Context, path: str) -> int:
    """Size of an asset in bytes."""
    return len(await ctx.fs.read_bytes(path))


@seamkit.tool(read_only=True)
async def review(ctx: seamkit.Context, path: str, question: str = "What could be better?") -> str:
    """Ask a model about an image in assets/."""
    media_type, _ = mimetypes.guess_type(path)
    image = seamkit.Image(await ctx.fs.read_bytes(path), media_type or "image/png")
    reply = await ctx.llm.complete([seamkit.Message("user", question, images=(image,))])
    return reply.text

"""Reads a file by three methods. Its manifest restricts each of them to notes/."""

from pathlib import Path
from typing import Literal

import seamkit


@seamkit.tool(read_only=True)
async def count_words(
    ctx: seamkit.Context, path: str, method: Literal["ctx", "subprocess", "python"] = "ctx"
) -> int:
    """Count the words in a note."""
    if method == "ctx":
        text = await ctx.fs.read_text(path)
    elif method == "subprocess":
        result = await ctx.subprocess.run(["cat", "--", path])
        if result.status:
            raise OSError(result.stderr.decode().strip())
        text = result.stdout.decode()
    else:
        text = Path(path).read_text()
    return len(text.split())

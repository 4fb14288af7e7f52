"""Writes a file by three methods. Its manifest restricts each of them to reports/."""

from pathlib import Path
from typing import Literal

import seamkit


@seamkit.tool
async def save_report(
    ctx: seamkit.Context,
    path: str,
    text: str,
    method: Literal["ctx", "subprocess", "python"] = "ctx",
) -> None:
    """Save a report."""
    if method == "ctx":
        await ctx.fs.write_text(path, text)
    elif method == "subprocess":
        result = await ctx.subprocess.run(["tee", "--", path], input=text)
        if result.status:
            raise OSError(result.stderr.decode().strip())
    else:
        Path(path).write_text(text)

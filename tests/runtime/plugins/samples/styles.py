"""Tools in various authoring styles, including string annotations."""

from __future__ import annotations

import functools
import importlib.resources
import math
import sys
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

import seamkit

if TYPE_CHECKING:
    from collections.abc import Sequence

    from seamkit import Context


def passthrough_decorator(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@seamkit.tool
async def search(
    sandbox: Context,
    query: Annotated[str, "What to find"],
    limit: int = Field(3, ge=1, description="How many"),
    tags: list[str] = Field(default_factory=list),  # noqa: B008
    budget: float = math.inf,
) -> Sequence[object]:
    return [query, limit, tags, budget == math.inf]


@seamkit.tool
@passthrough_decorator
async def check_decorated(ctx) -> bool:
    return await ctx.fs.exists(".")


@seamkit.tool
def save_text(ctx, text: str) -> str:
    ctx.fs.write_text("saved", text)
    with ctx.fs.read_stream("saved") as chunks:
        return b"".join(chunks).decode()


@seamkit.tool
def run_command(ctx, command: str):
    return ctx.shell.run(command)


@seamkit.tool
def start_job(ctx) -> None:
    ctx.state["job"] = ctx.shell.start("head -c2")


@seamkit.tool
def finish_job(ctx) -> bytes:
    ctx.state["job"].write(b"a\xff")
    return ctx.state["job"].wait().stdout


@seamkit.tool
def call_sys_exit(ctx) -> None:
    sys.exit("no such option")


@seamkit.tool
async def get_chart(ctx):
    return ["a chart", seamkit.Image(b"pixels", "image/png")]


@seamkit.tool
async def list_names(ctx):
    return {"names": ["\udcff.txt"]}


@seamkit.tool
async def has_package_data(ctx) -> bool:
    return (importlib.resources.files(__package__) / "plugin.yaml").is_file()

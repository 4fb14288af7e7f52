"""A plugin that defines setup, which requires trusted: true."""

import os

import seamkit


@seamkit.tool
async def get_pid(ctx) -> int:
    return os.getpid()


def setup(host):
    host.add_guard(
        lambda request: "Blocked." if "blocked" in getattr(request, "path", "") else None
    )

import seamkit

print("loading")


@seamkit.tool
async def append_lines(ctx):
    """Run one allowed command, then two that need approval."""
    for command in ("echo 1 >> log", "echo 2 | tee -a log", "echo 3 | tee -a log"):
        await ctx.shell.run(command)


@seamkit.tool
async def print_message(ctx):
    """Print to stdout."""
    print("printing")

"""A user's program, for strict mypy. An ignore marks a mistake that the types must catch."""

from typing import assert_type

import seamkit


@seamkit.tool(read_only=True)
async def get_file_size(ctx: seamkit.Context, path: str) -> int:
    """Size of a file in bytes."""
    return len(await ctx.fs.read_bytes(path))


def deny_key_files(request: seamkit.Request) -> str | None:
    return "No." if isinstance(request, seamkit.FileRequest) and "key" in request.path else None


def approve_commands(question: seamkit.Question) -> bool:
    return question.rule == "ask.commands"


async def use_async_api() -> None:
    async with seamkit.open(
        {"ttl": "1h"}, guards=[deny_key_files], approver=approve_commands
    ) as box:
        assert_type(await box.fs.read_text("a"), str)
        assert_type((await box.subprocess.run(["true"], timeout=1)).stdout, bytes)
        assert_type((await box.tools.call("read", {"path": "a"})).is_error, bool)
        async with box.shell.session() as shell:
            assert_type(await shell.run("true"), seamkit.Completed)
        await box.fs.write_text("a", b"")  # type: ignore[arg-type]
        ref = await box.detach()
    box = await seamkit.start("seamkit.yaml", attach=ref, profile="container")
    assert_type(await box.diff(await box.checkpoint()), str)
    await box.aclose()
    await seamkit.start(gaurds=[deny_key_files])  # type: ignore[call-arg]


def use_blocking_api() -> None:
    with seamkit.open_sync(guards=[deny_key_files]) as box:
        try:
            assert_type(box.fs.read_bytes("a"), bytes)
        except seamkit.Denied as denied:
            assert_type(denied.rule, str)
        assert_type(box.shell.run("true").exit_code, int | None)
        assert_type(box.tools.call("read", {"path": "a"}), seamkit.ToolResult)
        with box.shell.session() as shell:
            assert_type(shell.run("true"), seamkit.Completed)
        box.fs.reed_text("a")  # type: ignore[attr-defined]

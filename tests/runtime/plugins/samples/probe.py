"""A plugin that performs the operations that a test requests, on the test's files and servers."""

import asyncio
import os
import signal
import socket
import time
import urllib.request
from pathlib import Path

import seamkit

print("a banner, printed on import")


@seamkit.tool
async def echo(ctx, text: str = "") -> str:
    print(text)
    return text


@seamkit.tool
async def increment_counter(ctx) -> int:
    ctx.state["count"] = ctx.state.get("count", 0) + 1
    return ctx.state["count"]


@seamkit.tool
def read_file(ctx, path: str) -> str:
    return Path(path).expanduser().read_text()


@seamkit.tool
def write_file(ctx, path: str) -> str:
    Path(path).expanduser().write_text("written")
    return str(Path(path).expanduser())


@seamkit.tool
async def list_variables(ctx) -> dict:
    return {"environ": sorted(os.environ), "secrets": sorted(ctx.secrets)}


@seamkit.tool
def connect(ctx, port: int) -> None:
    socket.create_connection(("127.0.0.1", port), timeout=5).close()


@seamkit.tool
def fetch(ctx, url: str) -> str:
    with urllib.request.urlopen(url, timeout=5) as response:
        return response.read().decode()


@seamkit.tool
async def call_seam(ctx, seam: str, method: str, arguments: list):
    return await getattr(getattr(ctx, seam), method)(*arguments)


@seamkit.tool
async def send_raw_call(ctx, method: str, arguments: dict):
    return await ctx.fs._call_method(method, arguments)


@seamkit.tool
async def crash(ctx) -> None:
    print("before exit")
    os._exit(3)


@seamkit.tool(timeout=0.3)
async def hang(ctx) -> None:
    time.sleep(100)


@seamkit.tool
async def sleep(ctx, seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done"


@seamkit.tool
async def await_cancelled_task(ctx) -> None:
    task = asyncio.create_task(asyncio.sleep(100))
    task.cancel()
    await task


@seamkit.tool
async def raise_system_exit(ctx) -> None:
    raise SystemExit(2)


@seamkit.tool
async def write_garbage(ctx) -> None:
    await ctx.fs._connection.peer._transport.write(b"\xff" * 100)
    await asyncio.sleep(100)


@seamkit.tool
async def return_invalid_result(ctx):
    return seamkit.ToolResult(["not", "text"])


@seamkit.tool
async def check_files(ctx) -> None:
    content = bytes(range(256)) * 12_000
    await ctx.fs.write_stream(Path("large"), (content[:1000], content[1000:]))
    async with ctx.fs.read_stream("large") as chunks:
        assert b"".join([chunk async for chunk in chunks]) == content
    async with ctx.fs.read_stream("large") as chunks:
        assert await anext(chunks)
    await ctx.fs.write_bytes("large", content)
    assert await ctx.fs.read_bytes("large") == content
    await ctx.fs.write_text("d/\udcff.txt", "one\ntwo\n")
    assert (await ctx.fs.edit("d/\udcff.txt", "one", b"three")).replacements == 1
    matches = await ctx.fs.grep("t", "d", limit=1)
    assert (matches[0].text, matches.truncated) == ("three", True)
    assert all(await asyncio.gather(*(ctx.fs.exists("large") for _ in range(400))))
    await ctx.fs.download("d", Path.home() / "copy")
    await ctx.fs.upload(Path.home() / "copy", "e")
    assert await ctx.fs.read_text("e/\udcff.txt") == "three\ntwo\n"
    for chunks, error_class in (
        ([b"a", None], seamkit.InvalidArgument),
        (map({}.pop, "a"), KeyError),
    ):
        try:
            await ctx.fs.write_stream("large", chunks)
            raise AssertionError
        except error_class:
            assert (await ctx.fs.stat("large")).size == len(content)
    try:
        async with ctx.fs.read_stream("absent"):
            raise AssertionError
    except FileNotFoundError as error:
        assert isinstance(error, seamkit.NotFound) and error.filename.endswith("/absent")


@seamkit.tool
async def check_commands(ctx) -> None:
    async with await ctx.subprocess.spawn(["cat"]) as process:
        await process.write(b"\xff")
        assert (await anext(process.output())).data == b"\xff"
        await process.send_signal(signal.SIGTERM)
        assert (await process.wait()).signal == signal.SIGTERM
    async with await ctx.subprocess.spawn(["head", "-c1"]) as process:
        reader = asyncio.create_task(anext(process.output()))
        await ctx.fs.exists(".")
        reader.cancel()
        await process.write(b"x")
        assert (await process.wait()).stdout == b"x"
    async with ctx.shell.session() as session:
        await session.run("x=value")
        assert (await session.run("echo $x")).stdout == b"value\n"
    assert (await session.run("echo $x", input=None)).stdout == b"\n"
    job = await ctx.shell.start("read line; echo $line")
    assert job.running
    await job.write(b"typed\n")
    while job.running:
        await asyncio.sleep(0.01)
    await job.wait_for_exit()
    assert job.command == "read line; echo $line"
    assert (await job.read()).data == b"typed\n"
    sleep_task = asyncio.create_task(ctx.shell.run("touch started; sleep 100"))
    while not await ctx.fs.exists("started"):
        await asyncio.sleep(0.01)
    sleep_task.cancel()


@seamkit.tool
async def check_model(ctx) -> str:
    async with ctx.llm.stream([{"role": "user", "content": "Hi."}], tools=[echo]) as events:
        *deltas, reply = [event async for event in events]
    assert "".join(delta.text for delta in deltas) == reply.text
    return reply.text


@seamkit.tool
async def start_job(ctx, command: str) -> None:
    ctx.state["job"] = await ctx.shell.start(command)

"""Each tool, small and large, through every interface: the seams, `box.tools`, MCP and the CLI."""

import inspect
import json
import os
from contextlib import AsyncExitStack
from functools import partial

from mcp import Client, StdioServerParameters

import seamkit
from benchmarks.speed.contenders import run_program
from benchmarks.speed.environment import KIB, MIB, SEAMKIT_EXECUTABLE, generate_text
from benchmarks.speed.measure import Feature, Trial, measure_interleaved

SECONDS_PER_TRIAL = 0.15


async def maybe_await(result):
    """Lets one function serve the async API and the blocking one."""
    return await result if inspect.isawaitable(result) else result


OPENERS = {
    "async": lambda stack, config: stack.enter_async_context(seamkit.open(config)),
    "sync": lambda stack, config: maybe_await(stack.enter_context(seamkit.open_sync(config))),
}


async def open_async_and_sync(stack, config):
    return {interface: await opener(stack, config) for interface, opener in OPENERS.items()}


def _list_tool_cases(workspace):
    """Yield (name, title, tool arguments) and (the equivalent seam call, expected text)."""
    for size, label, length in (("small", "4 KiB", 4 * KIB), ("large", "8 MiB", 8 * MIB)):
        (workspace / size).write_text(content := generate_text(length))
        first = content[:62]
        yield (
            (f"read/{size}", f"read the first page of {label}", {"path": size}),
            (lambda box, path: box.fs.read_lines(path), first),
        )
        yield (
            (f"write/{size}", f"write {label}", {"path": f"written-{size}", "content": content}),
            (lambda box, path, content: box.fs.write_text(path, content), f"written-{size}"),
        )
        (workspace / f"edited-{size}").write_text("mark." + content)
        change = {"path": f"edited-{size}", "old": "mark", "new": "mark."}
        yield (
            (f"edit/{size}", f"edit {label}", change),
            (lambda box, **change: box.fs.edit(**change), f"edited-{size}"),
        )
        yield (
            (f"bash/{size}", f"shell command that prints {label}", {"command": f"cat {size}"}),
            (lambda box, command: box.shell.run(command), content[-64:-2]),
        )
    for size, count in (("small", 20), ("large", 5000)):
        (directory := workspace / f"directory-{size}").mkdir()
        for n in range(count):
            (directory / f"{n:04}.txt").write_text(generate_text(KIB, n))
        location, word = {"path": directory.name}, generate_text(KIB, 7)[:20]
        yield (
            (f"list/{size}", f"list {count:,} files", location),
            (lambda box, path: box.fs.list(path), "0007.txt"),
        )
        yield (
            (f"glob/{size}", f"glob in {count:,} files", {"pattern": "**/*007.txt", **location}),
            (lambda box, **search: box.fs.glob(**search), "0007.txt"),
        )
        yield (
            (f"grep/{size}", f"grep in {count:,} files", {"pattern": word, **location}),
            (lambda box, **search: box.fs.grep(**search), "0007.txt"),
        )


async def measure_tools(environment):
    workspace = environment.make_directory("features")
    cases = [
        case
        for case in _list_tool_cases(workspace)
        if environment.is_selected(f"features/{case[0][0]}")
    ]
    if not cases:
        return
    async with AsyncExitStack() as stack:
        boxes = await open_async_and_sync(stack, environment.build_config("local", workspace))
        server = StdioServerParameters(
            command=SEAMKIT_EXECUTABLE, args=["mcp"], cwd=workspace, env=dict(os.environ)
        )
        client = await stack.enter_async_context(Client(server))
        for (name, title, arguments), (call_seam, expected_text) in cases:
            trials = {
                **{
                    interface: _create_seam_trial(call_seam, box, arguments, expected_text)
                    for interface, box in boxes.items()
                },
                **_create_tool_trials(
                    boxes["async"], client, workspace, name.split("/")[0], arguments, expected_text
                ),
            }
            yield Feature(
                f"features/{name}", title, await measure_interleaved(trials, SECONDS_PER_TRIAL)
            )


def _create_seam_trial(call_seam, box, arguments, expected_text):
    return Trial(
        lambda: maybe_await(call_seam(box, **arguments)),
        lambda result: expected_text in repr(result),
    )


def _create_tool_trials(box, client, workspace, tool, arguments, expected_text):
    input_json = json.dumps(arguments).encode()
    cli = partial(run_program, [SEAMKIT_EXECUTABLE, "call", tool, "-"], workspace, input_json)
    return {
        "tools": Trial(
            partial(box.tools.call, tool, arguments),
            lambda result: not result.is_error and expected_text in result.text,
        ),
        "MCP": Trial(
            partial(client.call_tool, tool, arguments),
            lambda result: not result.is_error and expected_text in result.content[0].text,
        ),
        "CLI": Trial(
            lambda: maybe_await(cli()), lambda out: not out[0] and expected_text in out[1].decode()
        ),
    }

"""Start llama-server and check the wire formats. So small a model says nothing about quality."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

import seamkit
from seamkit.agent import Agent, Settings
from seamkit.llm import ContextOverflow, Delta, Message, ToolCall, ToolSpec

COMMAND = {"command": {"type": "string", "maxLength": 40}}
BASH = ToolSpec(
    "bash", "Run a command.", {"type": "object", "properties": COMMAND, "required": ["command"]}
)


async def check_text_stream(box, route):
    question = "What is the capital of France?"
    async with box.llm.stream(question, route=route, temperature=0, max_tokens=40) as events:
        *deltas, reply = [event async for event in events]
    assert len(deltas) > 1 and all(isinstance(delta, Delta) for delta in deltas)
    assert "".join(delta.text for delta in deltas) == reply.text and "Paris" in reply.text
    assert reply.usage.input_tokens and reply.usage.output_tokens and not reply.usage.estimated
    return f"{reply.text[:40]!r}, {reply.usage.input_tokens} in, {reply.usage.output_tokens} out"


def build_few_shot_messages(command):
    """The model calls a tool only after examples."""
    messages = []
    for example, output in (("whoami", "ada"), ("uname", "Linux"), ("echo hi", "hi")):
        call = ToolCall(example.split()[0], "bash", json.dumps({"command": example}))
        messages += [
            Message("user", f"Call bash with: {example}"),
            Message("assistant", tool_calls=(call,)),
            Message("tool", output, tool_call_id=call.id),
            Message("assistant", "It ran."),
        ]
    return [*messages, Message("user", f"Call bash with: {command}")]


async def check_tool_call(box, route):
    options = {"route": route, "tools": [BASH], "temperature": 0, "max_tokens": 60}
    reply = await box.llm.complete(build_few_shot_messages("ls"), **options)
    assert reply.finish_reason == "tool_calls", reply
    call = reply.tool_calls[0]
    assert "marker.txt" in (await box.tools.call(call.name, call.arguments)).text
    return f"{call.name}({call.arguments})"


async def check_truncated_call_is_dropped(box, route):
    options = {"route": route, "tools": [BASH], "temperature": 0, "max_tokens": 18}
    reply = await box.llm.complete(build_few_shot_messages("ls"), **options)
    assert (reply.finish_reason, reply.tool_calls) == ("length", ()), reply
    return reply.finish_reason


async def check_context_overflow(box, route):
    try:
        await box.llm.complete("word " * 9000, route=route)
    except ContextOverflow as error:
        return str(error)
    raise AssertionError("no overflow")


async def check_agent_verification(box, route):
    settings = Settings(route=route, verify="test -e missing.txt", max_steps=2)
    with tempfile.TemporaryDirectory() as logs, Agent(box, Path(logs, "log"), settings) as agent:
        result = await agent.run("Say that the work is done.")
    assert (result.status, result.steps) == ("limit", 2), result
    return f"{result.status} after {result.steps} steps, {result.tokens} tokens"


CHECKS = (
    check_text_stream,
    check_tool_call,
    check_truncated_call_is_dropped,
    check_context_overflow,
    check_agent_verification,
)


@contextmanager
def run_server(program, directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [program, "-m", directory / "model.gguf", "--host", "127.0.0.1", "--port", str(port)]
    argv += ["-c", "4096", "-np", "1", "-t", "1", "--jinja"]
    argv += ["--chat-template-file", Path(__file__).with_name("chat.jinja")]
    with (
        open(directory / "server.log", "wb") as log,
        subprocess.Popen(argv, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until_ready(server, url := f"http://127.0.0.1:{port}", log.name)
            yield url
        finally:
            server.terminate()


def wait_until_ready(server, url, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return
        time.sleep(0.2)
    sys.exit(f"llama-server did not start: see {log}")


async def main(url, workspace):
    Path(workspace, "marker.txt").touch()
    routes = {
        api: {"type": api, "model": "smol", "base_url": url + path, "max_tokens": 60}
        for api, path in (("openai", "/v1"), ("anthropic", ""))
    }
    async with seamkit.open({"workspace": workspace, "llm": routes}) as box:
        for route in routes:
            for check in CHECKS:
                print(f"ok {route:9} {check.__name__}: {await check(box, route)}", flush=True)


if __name__ == "__main__":
    with (
        run_server(sys.argv[1], Path(sys.argv[2])) as url,
        tempfile.TemporaryDirectory() as workspace,
    ):
        anyio.run(main, url, workspace)

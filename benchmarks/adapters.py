"""What MCP and each adapter add to a 4 KiB `read` on the local provider.

The candidates are interleaved, so that machine noise affects them equally. Figures are medians.
"""

import inspect
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

import seamkit
from seamkit.consumers.mcp.server import convert_result
from seamkit.consumers.mcp.stdio import reserve_standard_streams

ROUNDS, BATCH = 100, 10
READ = {"path": "page.txt"}


def create_bare_server(call):
    async def list_tools(ctx, params):
        return types.ListToolsResult(
            tools=[types.Tool(name="read", input_schema={"type": "object"})]
        )

    async def call_tool(ctx, params):
        return convert_result(await call(params.name, params.arguments))

    return Server("bare", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_empty_tool(*files):
    async def return_empty_result(name, arguments):
        return seamkit.ToolResult("")

    server = create_bare_server(return_empty_result)
    async with stdio_server(*files) as streams:
        await server.run(*streams, server.create_initialization_options())


async def measure_medians(candidates):
    """Return the median milliseconds of each candidate, by name."""
    times = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name, call in candidates.items():
            for _ in range(BATCH):
                start_time = time.perf_counter()
                if inspect.isawaitable(result := call()):
                    result = await result
                times[name].append(time.perf_counter() - start_time)
            assert name in ("empty", "lean") or "x" * 63 in str(result), result
    return {name: statistics.median(durations) * 1000 for name, durations in times.items()}


async def measure_mcp(workspace, mode):
    """The empty tool is on the SDK's own stdio. The lean one is on seamkit's, which is faster."""
    servers = {name: [os.path.abspath(__file__), name] for name in ("empty", "lean")}
    servers["read"] = ["-m", "seamkit", "mcp"]
    candidates, env = {}, {"SEAMKIT_STATE_DIR": os.environ["SEAMKIT_STATE_DIR"]}
    async with AsyncExitStack() as stack:
        for name, args in servers.items():
            server = StdioServerParameters(
                command=sys.executable, args=args, cwd=workspace, env=env
            )
            client = await stack.enter_async_context(Client(server, mode=mode))
            candidates[name] = partial(client.call_tool, "read", READ)
        empty, lean, read = (await measure_medians(candidates)).values()
        print(f"MCP {client.protocol_version}: empty tool {empty:.2f} ms, ", end="")
        print(f"read {read:.2f} ms, {read / empty:.2f}x; lean {lean:.2f} ms, {read / lean:.2f}x")


def list_entry_points(box):
    """Each adapter, at the point where its framework calls it."""
    from seamkit.consumers.adapters import formats, langchain, openai_agents, pydantic_ai

    read = {"id": "a", "function": {"name": "read", "arguments": READ}}
    use = {"type": "tool_use", "id": "a", "name": "read", "input": READ}
    return {
        "direct": partial(box.tools.call, "read", READ),
        "OpenAI Agents": partial(
            openai_agents.openai_agents_tools(box)[0].on_invoke_tool, None, READ
        ),
        "Pydantic AI": partial(
            pydantic_ai.PydanticAIToolset(box).call_tool, "read", READ, None, None
        ),
        "LangChain": partial(langchain.langchain_tools(box)[0]._arun, **READ),
        "OpenAI format": partial(
            formats.OpenAIChatTools(box).dispatch, {"role": "assistant", "tool_calls": [read]}
        ),
        "Anthropic format": partial(formats.AnthropicTools(box).dispatch, {"content": [use]}),
    }


async def measure_adapters(label, box):
    durations = await measure_medians(list_entry_points(box))
    print(f"{label}: tools.call {(direct := durations.pop('direct')):.3f} ms")
    for name, total in durations.items():
        print(f"  {name}: {total - direct:+.3f} ms")


async def measure_claude_agent(box):
    """That SDK speaks MCP to a server in the process, so the base is a bare server's call."""
    from seamkit.consumers.adapters.claude_agent import claude_agent_options

    adapter_server = claude_agent_options(box).mcp_servers["seamkit"]["instance"]
    async with (
        Client(create_bare_server(box.tools.call), mode="legacy") as bare,
        Client(adapter_server, mode="legacy") as adapted,
    ):
        calls = {n: partial(c.call_tool, "read", READ) for n, c in enumerate((bare, adapted))}
        base, total = (await measure_medians(calls)).values()
    print(f"  Claude Agent SDK: {total - base:+.3f} ms")


async def main(workspace):
    Path(workspace, "page.txt").write_text(("x" * 63 + "\n") * 64)
    for mode in ("auto", "legacy"):
        await measure_mcp(workspace, mode)
    async with seamkit.open({"workspace": workspace}) as box:
        await measure_adapters("seamkit.open", box)
        await measure_claude_agent(box)
    with seamkit.open_sync({"workspace": workspace}) as box:
        await measure_adapters("seamkit.open_sync", box)


if __name__ == "__main__":
    if sys.argv[1:] == ["empty"]:
        sys.exit(anyio.run(serve_empty_tool))
    if sys.argv[1:] == ["lean"]:
        with reserve_standard_streams() as stream:
            sys.exit(anyio.run(serve_empty_tool, stream, stream))
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as state:
        os.environ.update(
            SEAMKIT_STATE_DIR=state,
            DO_NOT_TRACK="1",
            LANGSMITH_TRACING="false",
            OPENAI_AGENTS_DISABLE_TRACING="1",
        )
        anyio.run(main, workspace)

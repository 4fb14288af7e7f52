"""Pydantic AI's `ctx.workspace` in a sandbox. The model is scripted, so no API key is needed."""

import asyncio
import tempfile

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import seamkit
from seamkit.backends import PydanticAIWorkspace

script = [
    ToolCallPart("run_command", {"command": "echo $((6 * 7))"}),
    ToolCallPart("read_file", {"path": ".env"}),
    TextPart("done"),
]


async def run_command(ctx: RunContext, command: str) -> str:
    return (await ctx.workspace.run(command, shell=True)).stdout


async def read_file(ctx: RunContext, path: str) -> str:
    return await ctx.workspace.read_text(path)


async def main(workspace):
    model = FunctionModel(lambda messages, info: ModelResponse([script.pop(0)]))
    async with seamkit.open({"workspace": workspace}) as box:
        agent = Agent(
            model, tools=[run_command, read_file], capabilities=[PydanticAIWorkspace(box)]
        )
        result = await agent.run("Inspect the workspace.")
    for message in result.all_messages():
        for part in message.parts:
            if part.part_kind == "tool-return":
                print(part.content)


with tempfile.TemporaryDirectory() as workspace:
    asyncio.run(main(workspace))

"""Pydantic AI, with a scripted model. Needs seamkit[pydantic-ai]."""

import asyncio

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from scripted import CALLS, TASK, create_project

import seamkit
from seamkit.adapters import PydanticAIToolset


async def main(config):
    parts = iter([*(ToolCallPart(*call) for call in CALLS), TextPart("Done.")])
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    async with seamkit.open(config) as box:
        agent = Agent(model, toolsets=[PydanticAIToolset(box)])
        result = await agent.run(TASK)
    for message in result.all_messages():
        if isinstance(message.parts[0], ToolReturnPart):
            print(message.parts[0].content)


with create_project() as config:
    asyncio.run(main(config))

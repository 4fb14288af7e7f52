"""The OpenAI Agents SDK, with a scripted model. Needs seamkit[openai-agents]."""

import asyncio

from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from scripted import CALLS, TASK, create_project

import seamkit
from seamkit.adapters import openai_agents_tools


async def main(config):
    steps = [[function_call(*call, call_id=f"call{index}")] for index, call in enumerate(CALLS)]
    model = ScriptedModel([*steps, [assistant_message("Done.")]])
    async with seamkit.open(config) as box:
        agent = Agent("coder", model=model, tools=openai_agents_tools(box))
        result = await Runner.run(agent, TASK)
    for item in result.new_items:
        if item.type == "tool_call_output_item":
            print(item.output)


set_tracing_disabled(True)
with create_project() as config:
    asyncio.run(main(config))

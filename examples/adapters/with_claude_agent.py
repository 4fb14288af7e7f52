"""The Claude Agent SDK, with a scripted model server. Needs seamkit[claude-agent]."""

import asyncio

from claude_agent_sdk import UserMessage, query
from scripted import CALLS, TASK, create_project, serve_scripted_model

import seamkit
from seamkit.adapters import claude_agent_options


async def main(config):
    async with seamkit.open(config) as box:
        options = claude_agent_options(box, cwd=config["workspace"])
        with serve_scripted_model(CALLS):
            async for message in query(prompt=TASK, options=options):
                if isinstance(message, UserMessage):
                    content = message.content[0].content
                    print(content if isinstance(content, str) else content[0]["text"])


with create_project() as config:
    asyncio.run(main(config))

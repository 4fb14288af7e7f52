"""An agent process for a test to kill. It appends step numbers to a file and prints its log."""

import json
import sys

import anyio

import seamkit
from seamkit.consumers.agent import Agent
from seamkit.providers.llm.scripted import Scripted

STEP_COUNT = 60


def build_next_reply(prompt):
    result_count = sum(message.role == "tool" for message in prompt.messages)
    command = f"echo {result_count} >> steps.txt; sleep 0.005"
    return (
        {"tool": "bash", "arguments": {"command": command}}
        if result_count < STEP_COUNT
        else "Done."
    )


def print_entry(event):
    if isinstance(event, dict):
        print(json.dumps(event), flush=True)


async def main(workspace, log):
    config = {"workspace": workspace, "llm": {"default": Scripted(build_next_reply)}}
    async with seamkit.open(config) as box:
        with Agent(box, log, on_event=print_entry) as agent:
            await agent.run(None if agent.state.goal else "Count.")


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])

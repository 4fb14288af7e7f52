"""An OpenAI `SandboxAgent` in a sandbox. The model is scripted, so no API key is needed."""

import asyncio
import tempfile
from pathlib import Path

from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.testing import ScriptedModel, assistant_message, function_call

import seamkit
from seamkit.backends import OpenAIAgentsSession

script = [
    [function_call("exec_command", {"cmd": "echo $((6 * 7))"}, call_id="1")],
    [function_call("exec_command", {"cmd": "cat .env"}, call_id="2")],
    [assistant_message("done")],
]


async def main(workspace):
    agent = SandboxAgent(name="coder", model=ScriptedModel(script))
    async with seamkit.open({"workspace": workspace}) as box:
        sandbox = SandboxRunConfig(session=OpenAIAgentsSession(box))
        config = RunConfig(sandbox=sandbox, tracing_disabled=True)
        result = await Runner.run(agent, "Inspect the workspace.", run_config=config)
    for item in result.new_items:
        if item.type == "tool_call_output_item":
            print(item.output)


with tempfile.TemporaryDirectory() as workspace:
    Path(workspace, ".env").write_text("KEY=private\n")
    asyncio.run(main(workspace))

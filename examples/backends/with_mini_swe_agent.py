"""mini-swe-agent in a sandbox. The model is scripted, so no API key is needed."""

import tempfile
from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.models.test_models import DeterministicModel, make_output

import seamkit
from seamkit.backends import MiniSweEnvironment

commands = ["echo $((6 * 7))", "cat .env", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
script = [make_output("", [{"command": command}], cost=0) for command in commands]
model = DeterministicModel(outputs=script)
prompts = {"system_template": "You work on {{system}}.", "instance_template": "{{task}}"}

with tempfile.TemporaryDirectory() as workspace:
    Path(workspace, ".env").write_text("KEY=private\n")
    with seamkit.open_sync({"workspace": workspace}) as box:
        agent = DefaultAgent(model, MiniSweEnvironment(box), **prompts)
        agent.run("Inspect the workspace.")

for message in agent.messages:
    if message["role"] == "user":
        print(message["content"])

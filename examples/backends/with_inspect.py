"""An Inspect task in a sandbox. The model is scripted, so no API key is needed."""

import tempfile

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

MODEL = "mockllm/model"
script = [
    ModelOutput.for_tool_call(MODEL, "bash", {"command": "echo $((6 * 7))"}),
    ModelOutput.for_tool_call(MODEL, "bash", {"command": "echo x > .env"}),
    ModelOutput.for_tool_call(MODEL, "bash", {"command": "cat .env"}),
    ModelOutput.from_content(MODEL, "done"),
]
for output in script:  # Without `usage`, the mock model downloads a tokenizer.
    output.usage = ModelUsage()

task = Task(
    [Sample("Inspect the workspace.")], solver=[use_tools(bash()), generate()], sandbox="seamkit"
)

with tempfile.TemporaryDirectory() as log_directory:
    (log,) = eval(
        task, get_model(MODEL, custom_outputs=script), log_dir=log_directory, display="none"
    )
    for message in log.samples[0].messages:
        if message.role == "tool":
            print(message.text)

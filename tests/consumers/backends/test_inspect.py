import json

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import OutputLimitExceededError, SandboxTimeoutError

import seamkit
from seamkit.backends import InspectSandbox
from tests.support.backends import SECRET

MODEL = "mockllm/model"


def run_evaluation(directory, config, commands, *, sample_count=1, files=None, user=None):
    """Return the tool output of each command, for each sample.

    This is synchronous because Inspect patches asyncio for every later test if a log is read on a
    running event loop.
    """
    (directory / "seamkit.yaml").write_text(json.dumps(config))
    script = [
        ModelOutput.for_tool_call(MODEL, "bash", {"command": command}) for command in commands
    ]
    script.append(ModelOutput.from_content(MODEL, "done"))
    task = inspect_ai.Task(
        dataset=[Sample("go", files=files) for _ in range(sample_count)],
        solver=[use_tools(bash(user=user)), generate()],
        sandbox=("seamkit", str(directory / "seamkit.yaml")),
    )
    for output in script:  # Without `usage`, the mock model downloads a tokenizer.
        output.usage = inspect_ai.model.ModelUsage()
    model = get_model(MODEL, custom_outputs=script * sample_count, memoize=False)
    (log,) = inspect_ai.eval(task, model, log_dir=str(directory / "logs"), max_samples=1)
    assert log.status == "success", log.error.traceback
    return [
        [
            message.error.message if message.error else message.text
            for message in sample.messages
            if message.role == "tool"
        ]
        for sample in log.samples
    ]


def test_agent_tools_run_in_the_sandbox_under_its_policy(project_config, tmp_path):
    commands = ["cat calc.py", "sed -i s/-/+/ calc.py", "python3 calc.py"]
    commands += ["cat .env", "touch made", "cat notes.txt"]
    (outputs,) = run_evaluation(tmp_path, project_config, commands)
    assert outputs[:3] == ["print(2 - 3)\n", "", "5\n"]
    assert "env-files" in outputs[3] and "canary" not in outputs[3]
    assert "Denied: run" in outputs[4]
    assert "key=[redacted TOKEN]" in outputs[5]


def test_each_sample_has_a_separate_workspace(provider, tmp_path):
    config, files = {"provider": provider}, {"input.txt": "some text"}
    outputs = run_evaluation(tmp_path, config, ["ls; touch made"], sample_count=2, files=files)
    assert outputs == [["input.txt\n"]] * 2


def test_tool_runs_as_the_requested_user_in_a_disposable_container(docker_provider, tmp_path):
    config = {"provider": docker_provider, "policy": {"disposable": True}}
    assert run_evaluation(tmp_path, config, ["whoami"], user="daemon") == [["daemon\n"]]


async def test_redacted_text_cannot_overwrite_the_secret(project_config):
    async with seamkit.open(project_config) as box:
        sandbox = InspectSandbox(box)
        text = await sandbox.read_file("notes.txt")
        assert SECRET not in text
        with pytest.raises(PermissionError, match="holds a secret"):
            await sandbox.write_file("./notes.txt", text.replace("old", "new"))
        assert SECRET.encode() in await sandbox.read_file("notes.txt", text=False)


async def test_timeout_and_output_limit_raise_inspect_errors(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        sandbox = InspectSandbox(box)
        with pytest.raises(SandboxTimeoutError) as exc_info:
            await sandbox.exec(["sh", "-c", "echo started; sleep 99"], timeout=1)
        assert exc_info.value.truncated_output == "started\n"
        with pytest.raises(OutputLimitExceededError):
            await sandbox.exec(["head", "-c11000000", "/dev/zero"])

import pydantic
import pytest
import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

import seamkit
from seamkit.backends import MiniSweEnvironment


def test_agent_runs_under_the_policy_and_submits_stdout(project_config):
    default_config = yaml.safe_load((package_dir / "config" / "default.yaml").read_text())
    overrides = {
        "environment_class": "seamkit.backends.MiniSweEnvironment",
        "config": project_config,
    }
    commands = ["cat calc.py", "sed -i s/-/+/ calc.py", "python3 calc.py", "cat .env"]
    commands += ["touch made", "cat notes.txt"]
    commands += ["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat calc.py; echo noise >&2"]
    script = [make_output("", [{"command": command}], 0) for command in commands]
    model = DeterministicModel(outputs=script)
    environment = get_environment(default_config["environment"] | overrides)
    agent = DefaultAgent(model, environment, **default_config["agent"])
    try:
        result = agent.run("go")
    finally:
        environment.cleanup()
    outputs = [message["content"] for message in agent.messages if message["role"] == "user"][1:]
    assert "print(2 - 3)" in outputs[0]
    assert "<output>\n5\n" in outputs[2]
    assert "env-files" in outputs[3] and "canary" not in outputs[3]
    assert "Denied: run touch made" in outputs[4]
    assert "key=[redacted TOKEN]" in outputs[5]
    assert result == {"exit_status": "Submitted", "submission": "print(2 + 3)\n"}
    with pytest.raises(seamkit.ProviderError, match="closed"):
        environment.execute({"command": "true"})


def test_timeout_returns_partial_output_and_a_note(workspace):
    with seamkit.open_sync({"workspace": str(workspace)}) as box:
        result = MiniSweEnvironment(box, timeout=1).execute({"command": "echo started; sleep 99"})
    assert result["output"] == "started\n[note: the command timed out, and was killed]\n"
    assert result["returncode"] != 0


def test_submission_marker_is_ignored_if_the_command_fails(workspace):
    with seamkit.open_sync({"workspace": str(workspace)}) as box:
        action = {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; exit 3"}
        assert MiniSweEnvironment(box).execute(action)["returncode"] == 3


def test_unknown_setting_is_rejected():
    with pytest.raises(pydantic.ValidationError, match="confg"):
        MiniSweEnvironment(confg="seamkit.yaml")


def test_profile_cwd_and_interpreter_settings_apply(docker_provider):
    settings = {"profile": "container", "cwd": "/opt", "interpreter": ["sh", "-c"]}
    environment = MiniSweEnvironment(config={"provider": docker_provider}, **settings)
    try:
        result = environment.execute({"command": "echo $0 $PWD > made; cat made"})
    finally:
        environment.cleanup()
    assert result["output"] == "sh /opt\n"

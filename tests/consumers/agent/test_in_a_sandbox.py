import json
import random
import subprocess
import sys
import time

import pytest

import seamkit
from seamkit.consumers.agent import Agent, Settings, read_log
from seamkit.policies.audit import reader
from seamkit.providers.llm.scripted import Scripted
from tests.consumers.agent import counting_agent
from tests.support.agent import build_tool_call, read_entries


async def test_the_agent_fixes_a_failing_test_after_one_failed_verification(config, log):
    model = Scripted(
        [
            build_tool_call("read", path="add.sh"),
            build_tool_call("edit", path="add.sh", old="-", new="*"),
            "Fixed.",
            build_tool_call("edit", path="add.sh", old="*", new="+"),
            "Fixed now.",
        ]
    )
    async with seamkit.open(config | {"llm": {"default": model}}) as box:
        await box.fs.write_text("add.sh", "echo $(($1 - $2))\n")
        await box.fs.write_text("test.sh", 'got=$(sh add.sh 2 3); echo "got $got"; [ $got = 5 ]\n')
        with Agent(box, log, Settings(verify="sh test.sh")) as agent:
            result = await agent.run("Fix the test.")
        assert await box.fs.read_text("add.sh") == "echo $(($1 + $2))\n"
    assert result.status == "verified"
    assert [verdict["passed"] for verdict in read_entries(log, "verdict")] == [False, True]
    assert "got 6" in model.prompts[3].messages[-1].content


def test_a_killed_agent_loses_no_logged_event_and_repeats_no_call(workspace, log):
    rng, printed_entries = random.Random(7), []
    argv = [sys.executable, counting_agent.__file__, workspace, log]
    for _ in range(6):
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as agent:
            lines = [agent.stdout.readline() for _ in range(rng.randint(3, 30))]
            # A random delay, so that the signal arrives at different points of a step.
            time.sleep(rng.uniform(0, 0.003))
            agent.kill()
            printed_entries += [
                json.loads(line) for line in (*lines, *agent.stdout) if line[-1:] == b"\n"
            ]
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)

    entries = read_log(log)
    assert all(
        entry in entries for entry in printed_entries
    )  # `entries` is an iterator, so this also checks the order.
    executed_steps = [int(line) for line in (workspace / "steps.txt").read_text().split()]
    results = read_entries(log, "result")
    assert (len(results), len(executed_steps)) == (
        counting_agent.STEP_COUNT,
        len(set(executed_steps)),
    )
    assert {step for step, result in enumerate(results) if not result["unknown"]} <= set(
        executed_steps
    )


async def test_model_requests_are_authorized_and_audited(workspace, tmp_path):
    config = {
        "workspace": str(workspace),
        "audit": str(tmp_path / "audit.jsonl"),
        "policy": {"allow": {"models": ["small"]}, "limits": {"tokens": 50}},
        "llm": {
            "default": {"type": "scripted", "model": "small", "replies": ["hi"]},
            "expensive": {"type": "scripted", "model": "large", "replies": ["hi"]},
        },
    }
    async with seamkit.open(config) as box:
        assert (await box.llm.complete("hello")).text == "hi"
        with pytest.raises(seamkit.Denied, match=r"allow\.models"):
            await box.llm.complete("hello", route="expensive")
        with pytest.raises(seamkit.Denied, match=r"limits\.tokens"):
            await box.llm.complete("long " * 100)
    records = list(reader.read_records(tmp_path / "audit.jsonl"))
    assert [record["decision"] for record in records] == ["allowed", "denied", "denied"]
    assert records[2]["rule"] == "limits.tokens"
    assert "tokens in" in records[0]["outcome"]


@pytest.mark.parametrize("key", ["sk-canary", "gsk_canary0A"])
def test_a_key_given_as_api_key_env_is_rejected_and_not_quoted(key):
    route = {"type": "openai", "model": "m", "api_key_env": key}
    with pytest.raises(seamkit.ConfigError, match="name of a variable") as raised:
        seamkit.load_config({"llm": {"default": route}})
    assert "canary" not in str(raised.value)


async def test_a_routes_key_is_not_in_the_sandbox(workspace, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "sk-canary")
    route = {"type": "scripted", "api_key_env": "MODEL_KEY"}
    async with seamkit.open({"workspace": str(workspace), "llm": {"default": route}}) as box:
        assert b"sk-canary" not in (await box.shell.run("env")).stdout


async def test_a_secret_in_the_verify_output_is_redacted_from_prompts_and_log(
    workspace, log, monkeypatch
):
    monkeypatch.setenv("TOKEN", "canary-value")
    model = Scripted([build_tool_call("bash", command="echo $TOKEN > leak"), "Done.", "Done."])
    plugins = [{"use": "shell", "secrets": ["TOKEN"]}]
    config = {"workspace": str(workspace), "plugins": plugins, "llm": {"default": model}}
    async with seamkit.open(config) as box:
        with Agent(box, log, Settings(verify="cat leak; false", max_steps=3)) as agent:
            await agent.run("Go.")
    assert "canary-value" in (workspace / "leak").read_text()
    assert "canary-value" not in log.read_text() + str(model.prompts)

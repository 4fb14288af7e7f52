"""The SDK's bundled Claude Code, with a scripted model server on loopback."""

import os
import subprocess
from pathlib import Path

import pytest
lazy import claude_agent_sdk

import seamkit
from examples.adapters.scripted import serve_scripted_model
from seamkit.cli.clients import format_setup_instructions
from tests.support.sample_project import PNG_BASE64, TOOL_CALLS, assert_expected_results
lazy from seamkit.adapters import claude_agent_options


async def run_agent(box, prompt, directory):
    options = claude_agent_options(box, cwd=directory)
    async for _ in claude_agent_sdk.query(prompt=prompt, options=options):
        pass


def get_tool_results(model):
    messages = model.requests[-1]["messages"]
    blocks = [
        block
        for message in messages
        if isinstance(message["content"], list)
        for block in message["content"]
    ]
    return [block["content"] for block in blocks if block["type"] == "tool_result"]


def get_result_texts(model):
    return [
        result if isinstance(result, str) else result[0]["text"]
        for result in get_tool_results(model)
    ]


def get_built_in_tools(model):
    names = {tool["name"] for request in model.requests for tool in request["tools"]}
    assert "mcp__seamkit__bash" in names
    return {name for name in names if "seamkit" not in name} - {"DeferredToolPlaceholder"}


async def test_an_agent_reads_edits_runs_and_is_denied(box, workspace):
    with serve_scripted_model(TOOL_CALLS) as model:
        await run_agent(box, "Look at @.env and go.", workspace)
    assert_expected_results(get_result_texts(model), workspace)
    assert PNG_BASE64 in str(get_tool_results(model)[-1])
    assert get_built_in_tools(model) == set()
    assert "canary" not in str(model.requests)


@pytest.mark.parametrize("provider", ["local"], indirect=True)
async def test_a_sync_sandbox_works_and_uses_its_approver(config, workspace):
    config |= {"policy": {"ask": {"commands": ["echo"]}}}
    with (
        seamkit.open_sync(config, approver=lambda question: True) as box,
        serve_scripted_model([("bash", {"command": "echo yes"})]) as model,
    ):
        await run_agent(box, "Go.", workspace)
    assert get_result_texts(model)[0].strip() == "yes"


@pytest.mark.parametrize("provider", ["local"], indirect=True)
def test_the_setup_command_restricts_claude_code_to_the_sandbox_tools(config, workspace):
    command = format_setup_instructions("claude-code", workspace).split("\n\n")[1]
    bundled_directory = Path(claude_agent_sdk.__file__).with_name("_bundled")
    calls = [*TOOL_CALLS, ("write", {"path": ".claude/settings.json", "content": "{}"})]
    with serve_scripted_model(calls) as model:
        os.environ["PATH"] = f"{bundled_directory}:{os.defpath}"
        argv = ["sh", "-c", f"{command} --print"]
        subprocess.run(argv, input=b"Go.", cwd=workspace, check=True, timeout=100)
    assert_expected_results(get_result_texts(model)[:-1], workspace)
    assert get_result_texts(model)[-1].startswith("Denied: write .claude/settings.json")
    assert get_built_in_tools(model) == set()

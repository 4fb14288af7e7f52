from dataclasses import dataclass
from functools import partial

import anyio
import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceOutputLimitError, conformance

import seamkit
from seamkit.backends import PydanticAIWorkspace
from tests.support.backends import KILL_EXECUTOR_COMMAND, SECRET


@pytest.fixture(scope="module")
async def workspaces(suite_config):
    async with PydanticAIWorkspace(partial(seamkit.start, suite_config)) as workspaces:
        yield workspaces


@pytest.fixture(scope="module")
def shared_backend(workspaces):
    return workspaces.backend()


class TestConformance(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared_backend):
        return shared_backend

    @pytest.fixture
    def fresh_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    def attach_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    def destroy_environment(self, workspaces):
        return lambda backend: workspaces.destroy(backend.ref)


async def read_file(ctx: RunContext, path: str) -> str:
    return await ctx.workspace.read_text(path)


async def edit_file(ctx: RunContext, path: str, old: str, new: str) -> None:
    await ctx.workspace.write_text(path, (await read_file(ctx, path)).replace(old, new))


async def run_command(ctx: RunContext, command: str) -> str:
    result = await ctx.workspace.run(command, shell=True)
    return result.stdout + result.stderr


async def list_names(ctx: RunContext) -> list[str]:
    return [entry.name for entry in await ctx.workspace.list_dir(".")]


@dataclass(frozen=True)
class Excerpt:
    lines: list[str]


async def read_excerpts(ctx: RunContext, path: str) -> dict[str, Excerpt]:
    return {path: Excerpt((await read_file(ctx, path)).splitlines())}


@dataclass(frozen=True)
class AgentRun:
    tool_outputs: list
    history: list


async def run_agent(capability, *calls, history=None):
    """Run an agent that makes `calls`."""
    script = [ToolCallPart(*call) for call in calls]
    model_inputs = []

    def generate_response(messages, info):
        model_inputs.append(messages[-1].parts[0].content)
        return ModelResponse([script.pop(0) if script else TextPart("done")])

    agent = Agent(
        FunctionModel(generate_response),
        tools=[read_file, edit_file, run_command, list_names, read_excerpts],
        capabilities=[capability],
    )
    result = await agent.run("go", message_history=history)
    return AgentRun(tool_outputs=model_inputs[1:], history=result.all_messages())


async def test_agent_tools_run_in_the_sandbox_under_its_policy(project_config, workspace):
    async with seamkit.open(project_config) as box:
        agent_run = await run_agent(
            PydanticAIWorkspace(box),
            ("read_file", {"path": "calc.py"}),
            ("edit_file", {"path": "calc.py", "old": "-", "new": "+"}),
            ("run_command", {"command": "python3 calc.py"}),
            ("read_file", {"path": ".env"}),
            ("run_command", {"command": "touch made"}),
            ("run_command", {"command": "cat .env"}),
            ("read_file", {"path": "notes.txt"}),
            ("edit_file", {"path": "notes.txt", "old": "old", "new": "new"}),
            ("read_excerpts", {"path": "notes.txt"}),
        )
    outputs = agent_run.tool_outputs
    assert outputs[:3] == ["print(2 - 3)\n", None, "5\n"]
    assert "Denied: read .env" in outputs[3]
    assert "Denied: run touch made" in outputs[4]
    assert "env-files" in outputs[5] and "canary" not in outputs[5]
    assert outputs[6] == "key=[redacted TOKEN]\nmode=old\n"
    assert outputs[8] == {"notes.txt": Excerpt(["key=[redacted TOKEN]", "mode=new"])}
    assert (workspace / "notes.txt").read_text() == f"key={SECRET}\nmode=new\n"


async def test_each_conversation_reuses_a_separate_sandbox(workspace):
    increment_call = ("run_command", {"command": "echo >> /tmp/n; wc -l < /tmp/n"})
    async with PydanticAIWorkspace(
        partial(seamkit.start, {"workspace": str(workspace)})
    ) as capability:
        history = (await run_agent(capability, increment_call)).history
        assert (await run_agent(capability, increment_call)).tool_outputs == ["1\n"]
        assert (await run_agent(capability, increment_call, history=history)).tool_outputs == [
            "2\n"
        ]


async def test_truncated_output_raises_output_limit_error(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        with pytest.raises(WorkspaceOutputLimitError):
            await PydanticAIWorkspace(box).backend().run(["head", "-c20000000", "/dev/zero"])


async def test_run_on_another_event_loop_is_rejected(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        start_run = partial(
            run_agent, PydanticAIWorkspace(box), ("run_command", {"command": "true"})
        )
        with pytest.raises(seamkit.ConfigError, match="event loop that opened"):
            await anyio.to_thread.run_sync(anyio.run, start_run)


async def test_connection_loss_and_non_utf8_name_do_not_end_the_run(workspace):
    (workspace / "caf\udce9").touch()
    async with seamkit.open({"workspace": str(workspace)}) as box:
        calls = ("run_command", {"command": KILL_EXECUTOR_COMMAND}), ("list_names", {})
        first, second = (await run_agent(PydanticAIWorkspace(box), *calls)).tool_outputs
    assert "outcome is unknown" in first
    assert second == [r"caf\udce9"]

import io
import tarfile
from pathlib import Path

import anyio
import pytest
from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

import seamkit
from seamkit.backends import OpenAIAgentsSession
from tests.support.backends import KILL_EXECUTOR_COMMAND, SECRET


def create_exec_call(command_line, **options):
    return "exec_command", {"cmd": command_line, **options}


def create_patch_call(*lines):
    return "apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


async def run_agent(box, *calls):
    """Run an agent that makes `calls`, and return the output of each."""
    script = [
        [
            ResponseCustomToolCall(
                type="custom_tool_call", name=name, input=arguments, call_id=str(index)
            )
            if isinstance(arguments, str)
            else function_call(name, arguments, call_id=str(index))
        ]
        for index, (name, arguments) in enumerate(calls)
    ]
    agent = SandboxAgent(name="coder", model=ScriptedModel([*script, [assistant_message("done")]]))
    sandbox = SandboxRunConfig(session=OpenAIAgentsSession(box))
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(agent, "go", run_config=config, max_turns=20)
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


async def test_agent_tools_run_in_the_sandbox_under_its_policy(project_config, workspace):
    async with seamkit.open(project_config) as box:
        outputs = await run_agent(
            box,
            create_exec_call("cat calc.py"),
            create_patch_call("*** Update File: calc.py", "@@", "-print(2 - 3)", "+print(2 + 3)"),
            create_exec_call("python3 calc.py"),
            create_patch_call("*** Update File: .env", "@@", "-canary", "+mine"),
            create_exec_call("touch made"),
            create_exec_call("touch made", shell="bash"),
            create_exec_call("cat .env"),
            create_exec_call("cat notes.txt"),
            create_patch_call("*** Update File: notes.txt", "@@", "-mode=old", "+mode=new"),
        )
    assert outputs[0].endswith("print(2 - 3)\n")
    assert outputs[2].endswith("exited with code 0\nOutput:\n5\n")
    assert "Denied: read .env" in outputs[3]
    assert "Denied: run" in outputs[4] and "Denied: run" in outputs[5]
    assert "env-files" in outputs[6] and "canary" not in outputs[6]
    assert "key=[redacted TOKEN]" in outputs[7]
    assert (workspace / "notes.txt").read_text() == f"key={SECRET}\nmode=new\n"


@pytest.fixture
async def box(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        yield box


async def test_apply_patch_adds_moves_and_deletes_but_does_not_overwrite(box, workspace):
    outputs = await run_agent(
        box,
        create_patch_call("*** Add File: a", "+one", "*** Add File: deleted", "+two"),
        create_patch_call("*** Add File: a", "+other"),
        create_patch_call("*** Update File: a", "*** Move to: d/b", "@@", "-one", "+three"),
        create_patch_call("*** Delete File: deleted"),
    )
    assert "already exists" in outputs[1]
    assert [path.name for path in workspace.iterdir()] == ["d"]
    assert (workspace / "d/b").read_text().strip() == "three"


async def test_job_outlives_its_call_and_reads_stdin(box):
    start_output, stdin_output = await run_agent(
        box,
        create_exec_call("read name; echo hello $name", tty=True, yield_time_ms=1),
        ("write_stdin", {"session_id": 1000, "chars": "you\n", "yield_time_ms": 20_000}),
    )
    assert "running with session ID 1000" in start_output
    assert "exited with code 0" in stdin_output and "hello you" in stdin_output


async def test_workspace_archive_omits_denied_files_and_can_be_restored(box, workspace):
    (workspace / ".env").write_text("canary")
    session = OpenAIAgentsSession(box)
    await session.write(Path("d/a"), io.BytesIO(b"\xff"))
    archive = await session.persist_workspace()
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        assert tar.getnames() == [".", "./d", "./d/a"]
    await session.rm("d", recursive=True)
    await session.hydrate_workspace(archive)
    assert [(entry.path, entry.is_dir()) for entry in await session.ls(".")] == [
        (f"{workspace}/d", True)
    ]
    assert (await session.exec("cat", "d/a", shell=False)).stdout == b"\xff"


async def test_call_from_another_event_loop_is_rejected(box):
    with pytest.raises(seamkit.ConfigError, match="event loop that opened"):
        await anyio.to_thread.run_sync(anyio.run, OpenAIAgentsSession(box).exec, "true")


async def test_connection_loss_does_not_end_the_run(box):
    first, second = await run_agent(
        box, create_exec_call(KILL_EXECUTOR_COMMAND), create_exec_call("echo reconnected")
    )
    assert "outcome is unknown" in first
    assert second.endswith("reconnected\n")

import base64
import hashlib
import os
import sys
import warnings
from contextlib import ExitStack

import anyio
import pytest
from deepagents import create_deep_agent
from deepagents.middleware.filesystem import FilesystemMiddleware
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import seamkit
from seamkit.backends import DeepAgentsBackend
from tests.support.waiting import wait_until

# The package's other suites use the markers of pytest plugins that are disabled.
with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from langchain_tests.integration_tests import sandboxes

RELATIVE_PATHS_REASON = "expects relative paths, and deepagents requires absolute ones"
XFAIL_REASONS = {
    "test_write_existing_file_fails": "deepagents requires write to overwrite",
    "test_glob_with_directories": "expects directories, and deepagents requires only files",
    "test_glob": RELATIVE_PATHS_REASON,
    "test_glob_basic_pattern": RELATIVE_PATHS_REASON,
    "test_glob_hidden_files_explicitly": RELATIVE_PATHS_REASON,
    "test_glob_with_character_class": RELATIVE_PATHS_REASON,
    "test_glob_with_question_mark": RELATIVE_PATHS_REASON,
}


@pytest.fixture(scope="module")
def shared_backend(suite_config):
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            # The suite runs `python`, and many systems have only `python3`.
            patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
            box = stack.enter_context(seamkit.open_sync(suite_config))
        yield DeepAgentsBackend(box)


class TestConformance(sandboxes.SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, shared_backend, request):
        if reason := XFAIL_REASONS.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
        return shared_backend

    @pytest.fixture
    def sandbox_backend(self, sandbox):
        """Override the suite's class-scoped fixture, which causes a pytest warning."""
        return sandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def create_scripted_model(*calls):
    script = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call{index}"}])
        for index, (name, arguments) in enumerate(calls)
    ]
    return ScriptedModel(messages=iter([*script, "done"]))


def create_scripted_agent(box, *calls):
    return create_deep_agent(create_scripted_model(*calls), backend=DeepAgentsBackend(box))


def get_tool_outputs(state):
    return [message.text for message in state["messages"] if message.type == "tool"]


async def test_agent_tools_run_in_the_sandbox_under_its_policy(project_config):
    script_path = "/workspace/calc.py"
    async with seamkit.open(project_config) as box:
        agent = create_scripted_agent(
            box,
            ("read_file", {"file_path": script_path}),
            ("edit_file", {"file_path": script_path, "old_string": "-", "new_string": "+"}),
            ("execute", {"command": "python3 calc.py"}),
            ("read_file", {"file_path": "/workspace/.env"}),
            ("execute", {"command": "touch made"}),
            ("read_file", {"file_path": "/workspace/notes.txt"}),
            ("grep", {"pattern": "key=", "output_mode": "content"}),
            ("write_file", {"file_path": "/workspace/notes.txt", "content": "[redacted TOKEN]"}),
        )
        outputs = get_tool_outputs(await agent.ainvoke({"messages": "go"}))
    assert "print(2 - 3)" in outputs[0]
    assert outputs[2].startswith("5\n")
    assert "Denied: read .env" in outputs[3]
    assert "Denied: run touch made" in outputs[4]
    assert "key=[redacted TOKEN]" in outputs[5] and "key=[redacted TOKEN]" in outputs[6]
    assert "holds a secret" in outputs[7]


@pytest.fixture
def box(workspace):
    with seamkit.open_sync({"workspace": str(workspace)}) as box:
        yield box


def test_offloaded_result_is_readable_and_outside_the_workspace(box, workspace):
    read_arguments = {"file_path": "/large_tool_results/call0", "offset": 49_999, "limit": 1}
    agent = create_scripted_agent(
        box, ("execute", {"command": "seq 100000"}), ("read_file", read_arguments)
    )
    notice, line = get_tool_outputs(agent.invoke({"messages": "go"}))
    assert read_arguments["file_path"] in notice
    assert "50000" in line
    assert list(workspace.iterdir()) == []


def test_offloaded_binary_content_is_stored_in_the_temporary_directory(box):
    image = b"\x89PNG\r\n\x1a\n"
    box.fs.write_bytes("a.png", image)
    backend = DeepAgentsBackend(box)
    agent = create_agent(
        create_scripted_model(("read_file", {"file_path": "/workspace/a.png"})),
        middleware=[FilesystemMiddleware(backend=backend, offload_binary_content=True)],
    )
    state = agent.invoke({"messages": "go"})
    blob_path = f"/blobs/{hashlib.sha256(image).hexdigest()}"
    assert box.fs.read_bytes(box.tmp + blob_path) == image
    assert backend.download_files([blob_path])[0].content == image
    assert base64.b64encode(image).decode() not in str(state["messages"])


@pytest.mark.parametrize(("ignore_case", "expected_lines"), [(False, [1]), (True, [1, 2])])
def test_grep_matches_a_literal_with_optional_case_folding(box, ignore_case, expected_lines):
    box.fs.write_text("a.txt", "café.x\nCAFÉ.X\nCAFÉ-X\n")
    result = DeepAgentsBackend(box).grep("café.x", ignore_case=ignore_case)
    assert [match["line"] for match in result.matches] == expected_lines


async def test_grep_tool_forwards_ignore_case(box):
    box.fs.write_text("a.txt", "TODO\n")
    arguments = {"pattern": "todo", "output_mode": "content", "ignore_case": True}
    state = await create_scripted_agent(box, ("grep", arguments)).ainvoke({"messages": "go"})
    (output,) = get_tool_outputs(state)
    assert "TODO" in output


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.py", [".ci/c.py", "a.py", "src/b.py"]),
        ("/*.py", ["a.py"]),
        ("**/*.py", ["a.py", "src/b.py"]),
        ("src/*.{py,md}", ["src/b.py"]),
        (".*", [".d.py"]),
        ("/workspace/src/*.py", ["src/b.py"]),
        ("{workspace}/*.py", ["a.py"]),
    ],
)
def test_glob_patterns_follow_deepagents_semantics(box, workspace, pattern, names):
    for name in ("a.py", "src/b.py", ".ci/c.py", ".d.py"):
        box.fs.write_text(name, "x")
    pattern = pattern.replace("{workspace}", str(workspace))
    backend = DeepAgentsBackend(box)
    expected_paths = [str(workspace / name) for name in names]
    assert sorted(match["path"] for match in backend.glob(pattern).matches) == expected_paths
    assert (
        sorted(match["path"] for match in backend.grep("x", glob=pattern).matches) == expected_paths
    )


def test_files_excluded_by_glob_do_not_count_towards_max_count(box, workspace):
    for name in (".a.py", ".b.py", "c.py", "d.py"):
        box.fs.write_text(name, "x")
    result = DeepAgentsBackend(box).grep("x", glob="*.py", max_count=1)
    assert [match["path"] for match in result.matches] == [str(workspace / "c.py")]
    assert result.truncated


def test_non_utf8_file_name_is_escaped(box, workspace):
    (workspace / "caf\udce9").write_text("x")
    (output,) = get_tool_outputs(
        create_scripted_agent(box, ("grep", {"pattern": "x"})).invoke({"messages": "go"})
    )
    assert output == rf"{workspace}/caf\udce9"


def test_pagination_by_size_preserves_every_line(box):
    lines = [f"{number}{'é' * 2000}" for number in range(300)]
    box.fs.write_text("long.txt", "\n".join(lines))
    backend, pages, offset = DeepAgentsBackend(box), [], 0
    while offset is not None:
        page = backend.read("/workspace/long.txt", offset)
        pages.append(page.file_data["content"])
        offset = page.next_offset
    assert len(pages) > 1
    assert "\n".join(pages).split("\n") == lines


async def test_cancellation_from_another_event_loop_kills_the_command(box, workspace):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(DeepAgentsBackend(box).aexecute, "echo $$ > a; mv a pid; sleep 99")
        await wait_until((workspace / "pid").exists)
        tasks.cancel_scope.cancel()
    assert box.shell.run("while kill -0 $(cat pid); do sleep 0.01; done", timeout=20).status == 0


async def test_blocking_call_on_the_sandbox_event_loop_is_rejected(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        with pytest.raises(seamkit.InvalidArgument, match="open_sync"):
            DeepAgentsBackend(box).execute("true")

import json
import logging
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import pytest

import seamkit
from seamkit.providers.llm.scripted import Scripted
from tests.support.plugins import (
    EXAMPLES,
    FULL_ACCESS,
    READ_BLOCKED,
    WRITE_BLOCKED,
    assert_tool_error,
    call_tool,
)

ACCESS_METHODS = ("ctx", "subprocess", "python")


class HelloHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def port():
    with HTTPServer(("127.0.0.1", 0), HelloHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.shutdown()


async def test_each_plugin_is_limited_to_its_own_manifest(config, workspace):
    for name in ("notes/a", "reports/old"):
        (workspace / name).parent.mkdir()
        (workspace / name).write_text("three short words")
    plugins = [f"{EXAMPLES}/counter", f"{EXAMPLES}/reporter"]
    async with seamkit.open(config | {"plugins": plugins}) as box:
        for method in ACCESS_METHODS:
            read_error = "allow.read" if method == "ctx" else READ_BLOCKED
            write_error = "allow.write" if method == "ctx" else WRITE_BLOCKED
            assert await call_tool(box, "count_words", path="notes/a", method=method) == "3"
            await assert_tool_error(
                box, "count_words", read_error, path="reports/old", method=method
            )
            await call_tool(box, "save_report", path=f"reports/{method}", text="new", method=method)
            await assert_tool_error(
                box, "save_report", write_error, path="notes/a", text="new", method=method
            )
            await assert_tool_error(
                box, "save_report", write_error, path="top", text="new", method=method
            )
    assert {path.name: path.read_text() for path in workspace.rglob("*") if path.is_file()} == {
        **dict.fromkeys(ACCESS_METHODS, "new"),
        **dict.fromkeys(("a", "old"), "three short words"),
    }


async def test_plain_python_is_limited_to_the_manifest(
    config, workspace, tmp_path, make_plugin, port, monkeypatch
):
    for name in ("BOTH", "ENTRY_ONLY", "MANIFEST_ONLY", "PASSED"):
        monkeypatch.setenv(name, f"canary-{name}")
    (outside := tmp_path / "outside").write_text("canary")
    (workspace / ".env").write_text("canary")
    directory = make_plugin("probe", secrets=["BOTH", "MANIFEST_ONLY"], **FULL_ACCESS)
    entry = {"use": directory, "secrets": ["BOTH", "ENTRY_ONLY"]}
    async with seamkit.open(config | {"plugins": [entry], "env": {"pass": ["PASSED"]}}) as box:
        await assert_tool_error(box, "read_file", READ_BLOCKED, path=str(outside))
        await assert_tool_error(box, "read_file", READ_BLOCKED, path=".env")
        await assert_tool_error(box, "write_file", WRITE_BLOCKED, path=f"{directory}/probe.py")
        await assert_tool_error(
            box, "connect", "Connection refused|Network is unreachable|Permission denied", port=port
        )
        await assert_tool_error(
            box,
            "call_seam",
            READ_BLOCKED,
            seam="fs",
            method="upload",
            arguments=[str(outside), "copied"],
        )
        await box.fs.write_text("new", "overwritten")
        await box.tools.call(
            "call_seam", {"seam": "fs", "method": "download", "arguments": ["new", str(outside)]}
        )
        upload = {"source": str(outside), "destination": "copied"}
        await assert_tool_error(
            box, "send_raw_call", "cannot call", method="upload", arguments=upload
        )
        variables = json.loads(await call_tool(box, "list_variables"))
    assert outside.read_text() == "canary"
    assert variables["secrets"] == ["BOTH"]
    assert {"BOTH", "ENTRY_ONLY", "MANIFEST_ONLY", "PASSED"} & {*variables["environ"]} == {"BOTH"}


async def test_ctx_has_every_seam_of_the_configured_provider(config, make_plugin):
    plugins = [make_plugin("probe", **FULL_ACCESS)]
    model = Scripted(["Hello there."])
    async with seamkit.open(config | {"plugins": plugins, "llm": {"default": model}}) as box:
        await call_tool(box, "check_files")
        await call_tool(box, "check_commands")
        assert await call_tool(box, "check_model") == "Hello there."
        file_info = await call_tool(box, "call_seam", seam="fs", method="stat", arguments=["."])
        assert json.loads(file_info)["path"] == box.layout.workspace
    assert model.prompts[0].tools[0].name == "echo"


async def test_a_plugin_has_its_own_allowed_hosts_and_home_directory(config, make_plugin, port):
    host = f"127.0.0.1:{port}"
    config |= {"policy": {"allow": {"hosts": [host]}}}
    plugin_with_host = make_plugin("probe", network={"allow": [host]})
    async with seamkit.open(config, plugins=[plugin_with_host]) as box:
        assert await call_tool(box, "fetch", url=f"http://{host}/") == "hello"
        private_path = await call_tool(box, "write_file", path="~/private")
        assert (await box.subprocess.run(["cat", private_path])).exit_code
        await box.unload("probe")
        await box.load(make_plugin("probe", name="other"))
        await assert_tool_error(
            box,
            "fetch",
            "Connection refused|Network is unreachable|Permission denied|403",
            url=f"http://{host}/",
        )


async def test_with_a_container_provider_a_plugin_cannot_read_allowed_paths_on_the_host(
    docker_provider, tmp_path, make_plugin, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "canary").write_text("canary")
    directory = make_plugin("probe", permissions=["fs.write"], filesystem={"write": ["*"]})
    config = {"provider": docker_provider, "plugins": [directory]}
    async with seamkit.open(config, profile="container") as box:
        await assert_tool_error(box, "read_file", READ_BLOCKED, path=str(tmp_path / "canary"))
        await assert_tool_error(box, "read_file", READ_BLOCKED, path="canary")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_crash_hang_or_protocol_violation_fails_only_that_call(local_config, make_plugin):
    error_patterns = {
        "crash": "exited with 3. Its last output:\na banner, printed on import\nbefore exit",
        "hang": "did not finish within 0.3 s",
        "write_garbage": "violated the protocol",
    }
    async with seamkit.open(local_config, plugins=[make_plugin("probe")]) as box:
        for tool, pattern in error_patterns.items():
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(lambda: call_tool(box, "sleep", seconds=0.05))
                await assert_tool_error(box, tool, pattern)
            assert await call_tool(box, "increment_counter") == "1"
        await assert_tool_error(box, "return_invalid_result", "not valid")
        await assert_tool_error(box, "await_cancelled_task", "awaited a cancelled task")
        assert await assert_tool_error(box, "raise_system_exit", "SystemExit") == "SystemExit: 2"
        assert await call_tool(box, "increment_counter") == "2"


async def test_unloading_fails_running_and_queued_calls_with_the_reason(local_config, make_plugin):
    error_texts, command_started = [], anyio.Event()

    async def detect_command(request):
        if isinstance(request, seamkit.CommandRequest):
            command_started.set()

    async def call_sleep():
        error_texts.append(
            await assert_tool_error(
                box,
                "call_seam",
                "ProviderError",
                seam="shell",
                method="run",
                arguments=["sleep 100"],
            )
        )

    plugins = [make_plugin("probe", **FULL_ACCESS)]
    async with (
        seamkit.open(local_config, plugins=plugins, guards=[detect_command]) as box,
        anyio.create_task_group() as calls,
    ):
        calls.start_soon(call_sleep)
        calls.start_soon(call_sleep)
        await command_started.wait()
        await box.unload("probe")
    waiting, running = sorted(error_texts)
    assert "the plugin probe was unloaded" in waiting
    assert "the process of probe was stopped" in running


async def test_a_cancelled_call_kills_the_process_and_its_jobs(
    local_config, workspace, make_plugin
):
    async with seamkit.open(local_config, plugins=[make_plugin("probe", **FULL_ACCESS)]) as box:
        await call_tool(box, "start_job", command="until [ -e go ]; do sleep .01; done; touch late")
        with anyio.move_on_after(0.1):
            await box.tools.call("sleep", {"seconds": 100})
        await box.fs.write_text("go", "")
        assert "was restarted" in await call_tool(box, "increment_counter")
    assert not (workspace / "late").exists()


async def test_a_plugin_process_is_exempt_from_the_command_timeout(
    local_config, make_plugin, caplog
):
    caplog.set_level(logging.INFO, "seamkit.plugins")
    config = {"policy": {"limits": {"timeout": 1}, "deny": {"commands": ["python"]}}}
    async with seamkit.open(local_config | config, plugins=[make_plugin("probe")]) as box:
        assert await call_tool(box, "echo", text="printed too") == "printed too"
        await anyio.sleep(1)  # The process must outlast limits.timeout.
        await assert_tool_error(box, "sleep", "within 1 s", seconds=100)
    assert "printed too" in caplog.text


async def test_guards_see_only_valid_requests_and_the_callers_approver_is_used(
    local_config, make_plugin
):
    config = local_config | {"policy": {"ask": {"commands": ["echo"]}}}
    async with seamkit.open(config, plugins=[make_plugin("probe", **FULL_ACCESS)]) as box:
        await assert_tool_error(
            box, "call_seam", "command", seam="shell", method="run", arguments=[["a"]]
        )
        await assert_tool_error(box, "echo", "bad arguments", text=1)
        arguments = {"seam": "shell", "method": "run", "arguments": ["echo"]}
        assert (await box.tools.call("call_seam", arguments)).rule == "ask.commands echo"
        assert not (
            await box.tools.call("call_seam", arguments, approver=lambda question: True)
        ).is_error


async def test_the_reviewer_example_sends_an_image_to_a_model_and_can_read_nothing_else(
    local_config, workspace, monkeypatch
):
    monkeypatch.setenv("VISION_PROVIDER_KEY", "canary-key")
    (workspace / "assets").mkdir()
    for name in ("assets/logo.png", "assets/notes.txt", "other.png"):
        (workspace / name).write_bytes(b"pixels")
    entry = {"use": f"{EXAMPLES}/reviewer", "secrets": ["VISION_PROVIDER_KEY"]}
    model = Scripted(["More contrast."])
    async with seamkit.open(local_config | {"plugins": [entry], "llm": {"default": model}}) as box:
        assert await call_tool(box, "measure", path="/workspace/assets/logo.png") == "6"
        assert await call_tool(box, "review", path="assets/logo.png") == "More contrast."
        await assert_tool_error(box, "measure", "lacks fs.read", path="assets/notes.txt")
        await assert_tool_error(box, "measure", "allow.read", path="other.png")
    assert model.prompts[0].messages[0].images == (seamkit.Image(b"pixels", "image/png"),)


async def test_a_read_only_plugin_does_not_affect_the_users_new_files(
    local_config, workspace, make_plugin
):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    async with seamkit.open(local_config, plugins=[make_plugin("probe")]) as box:
        (workspace / ".git/config.worktree").write_text("")
        assert await call_tool(box, "echo", text="no notice") == "no notice"
    assert (workspace / ".git/config.worktree").exists()


async def test_a_plugins_process_works_on_a_coherent_copy(config, workspace, make_plugin):
    (workspace / ".env").write_text("secret")
    async with seamkit.open(config, plugins=[make_plugin("probe", **FULL_ACCESS)]) as box:
        await box.fs.write_text("input", "sandbox")
        assert await call_tool(box, "read_file", path=f"{workspace}/input") == "sandbox"
        await assert_tool_error(box, "read_file", "No such file", path=f"{workspace}/.env")
        await call_tool(box, "write_file", path=f"{workspace}/output")
        assert (workspace / "output").exists()
        assert await box.fs.exists("output")

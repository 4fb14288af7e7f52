import asyncio
import os
import subprocess
from pathlib import Path

import anyio
import pytest

import seamkit
from seamkit.providers.local import Local
from tests.support.plugins import (
    FULL_ACCESS,
    call_tool,
    create_service_plugin,
    create_trusted_plugin,
)

UNREACHABLE = {"type": "command", "argv": ["false"]}


@pytest.fixture
def provider_sequence(docker_provider, ssh_provider):
    return [ssh_provider, ssh_provider, docker_provider, "local"]


async def test_the_workspace_checkpoints_and_seam_references_survive_a_swap(
    local_config, workspace, provider_sequence, make_plugin
):
    async with seamkit.open(local_config, plugins=[make_plugin("probe", **FULL_ACCESS)]) as box:
        fs, run, tools = box.fs, box.shell.run, box.tools
        await fs.write_text("log", "")
        start = await box.checkpoint()
        for index, provider in enumerate(provider_sequence):
            await run(f"echo {index} >> log")
            await box.swap(provider)
            file_info = await tools.call(
                "call_seam", {"seam": "fs", "method": "stat", "arguments": ["log"]}
            )
            assert f"{box.layout.workspace}/log" in file_info.text
        assert await fs.read_text("log") == "0\n1\n2\n3\n"
        await box.restore(start)
    assert (workspace / "log").read_text() == ""


async def test_git_ignored_files_migrate_and_reach_the_host(
    local_config, workspace, provider_sequence
):
    (workspace / ".gitignore").write_text("deps/\n*.log\n")
    build_command = (
        "mkdir -p deps/bin deps/empty; echo ls deps > deps/bin/run; chmod +x deps/bin/run"
    )
    async with seamkit.open(local_config | {"provider": provider_sequence[0]}) as box:
        await box.shell.run(f"{build_command}; ln -s deps/bin/run link.log")
        for provider in provider_sequence[1:]:
            await box.swap(provider)
            assert (await box.shell.run("./link.log")).stdout == b"bin\nempty\n"
            assert (workspace / "deps").exists()


async def test_a_migrated_git_ignored_file_obeys_the_rules_and_overwrites_no_file(
    local_config, workspace, ssh_provider, state_directory
):
    (workspace / ".gitignore").write_text("deps/\n")
    config = local_config | {"provider": ssh_provider, "policy": {"deny": {"write": ["*.lock"]}}}
    async with seamkit.open(config) as box:
        await box.shell.run("mkdir deps; echo theirs >deps/new; git init deps/git")
        Path(box.layout.workspace, "deps/a.lock").touch()
        Path(box.layout.workspace, "deps/both").write_text("theirs\n")
        (workspace / "deps/both").write_text("ours\n")
        await box.swap("local")
        assert "'deps/both' changed on both sides" in await call_tool(box, "list")
    files = {path.name: path.read_text() for path in workspace.glob("deps/*") if path.is_file()}
    assert files == {"both": "ours\n", "new": "theirs\n"}
    assert [path.read_text() for path in state_directory.rglob("both")] == ["theirs\n"]


@pytest.mark.parametrize("checkout", ["-b topic", "--detach"])
async def test_the_branch_and_commits_survive_a_swap_and_reach_the_host(
    local_config, workspace, ssh_provider, checkout
):
    def run_git(*argv):
        return subprocess.check_output(["git", *argv], cwd=workspace, text=True)

    run_git("init", "-q", "-b", "main")
    run_git("config", "user.name", "A")
    run_git("config", "user.email", "a@example.test")
    run_git("commit", "-q", "--allow-empty", "-m", "first")
    status_command = "git log --format='%H %s %D'; git status --short"
    async with seamkit.open(local_config | {"provider": ssh_provider}) as box:
        await box.shell.run(f"git checkout {checkout}; touch a b; git add a; git commit -m second")
        before = (await box.shell.run(status_command)).stdout
        for _ in range(2):
            await box.swap(ssh_provider)
            await box.sync()
            assert (await box.shell.run(status_command)).stdout == before
    assert b"second" in before
    assert run_git("log", "--format=%s", "HEAD") == "second\nfirst\n"
    assert run_git("log", "--format=%s", "main") == "first\n"


async def test_the_commits_of_a_new_repository_are_saved_before_a_swap(
    local_config, workspace, state_directory
):
    commit = "git -c user.name=A -c user.email=a@example.test commit --allow-empty -m first"
    async with seamkit.open(local_config) as box:
        await box.shell.run(f"git init new && cd new && {commit}")
        await box.swap("local")
        assert (workspace / "new/.git").exists() or list(state_directory.rglob("*.bundle"))


async def test_an_unset_workspace_migrates_without_touching_the_current_directory(
    docker_provider, provider_sequence, workspace, monkeypatch
):
    monkeypatch.chdir(workspace)
    async with seamkit.open({"provider": docker_provider}) as box:
        await box.shell.run("git init -q; echo ls > run; chmod +x run; ln -s run link; mkdir empty")
        for provider in provider_sequence:
            await box.swap(provider)
            result = await box.shell.run("./link && git status --short")
            assert result.stdout == b"empty\nlink\nrun\n?? link\n?? run\n"
    assert os.listdir(workspace) == []


async def test_an_unset_workspace_overwrites_no_directory(ssh_provider, workspace):
    (workspace / "a").write_text("theirs")
    async with seamkit.open({"provider": ssh_provider}) as box:
        await box.fs.write_text("a", "ours")
        with pytest.raises(seamkit.InvalidArgument, match="not empty"):
            await box.swap(ssh_provider | {"directory": str(workspace)})
        assert await box.fs.read_text("a") == "ours"
    assert (workspace / "a").read_text() == "theirs"


async def test_a_default_workspace_is_not_sent_to_another_provider(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    async with seamkit.open() as box:
        with pytest.raises(seamkit.ConfigError, match="nothing leaves the machine"):
            await box.swap(UNREACHABLE)


async def test_a_provider_that_fails_to_open_leaves_the_sandbox_unchanged(box):
    job = await box.shell.start("cat")
    await box.fs.write_text("/tmp/a", "content")
    with pytest.raises(seamkit.ProviderError):
        await box.swap(UNREACHABLE)
    await job.write(b"alive")
    assert (await job.read(wait=10)).data == b"alive"
    assert await box.fs.read_text("/tmp/a") == "content"


async def test_a_plugin_that_fails_on_the_new_provider_rolls_the_swap_back(
    local_config, ssh_provider
):
    def setup(host):
        assert host.ctx.workspace == local_config["workspace"]

    async with seamkit.open(
        local_config, plugins=[create_trusted_plugin("host_only", setup)]
    ) as box:
        with pytest.raises(seamkit.ConfigError, match="host_only did not start"):
            await box.swap(ssh_provider)
        assert (await call_tool(box, "bash", command="pwd")).startswith(local_config["workspace"])
        assert list(box.plugins) == ["files", "shell", "host_only"]


async def test_every_call_is_denied_after_a_failed_rollback(local_config):
    single_use_iterator = iter([None])
    async with seamkit.open(
        local_config, plugins=[create_trusted_plugin("p", lambda host: next(single_use_iterator))]
    ) as box:
        with pytest.raises(seamkit.ConfigError):
            await box.swap("local")
        with pytest.raises(seamkit.Denied, match="did not start again"):
            await box.fs.exists(".")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_calls_during_a_swap_wait_and_none_is_lost(local_config, workspace, ssh_provider):
    async def append_lines():
        while not moved.is_set():
            assert len(box.tools.list()) == tool_count and "a" in box.services
            lines.append(await call_tool(box, "bash", command="echo >> log"))

    lines, events, moved = [], [], anyio.Event()
    async with seamkit.open(local_config, plugins=[create_service_plugin("a", events)]) as box:
        tool_count = len(box.tools.list())
        async with anyio.create_task_group() as callers:
            for _ in range(3):
                callers.start_soon(append_lines)
            await box.swap(ssh_provider)
            await box.swap("local")
            moved.set()
    assert (workspace / "log").read_text() == "\n" * len(lines)
    assert events == ["start a {}", "stop a"] * 3


async def test_a_swap_that_is_cancelled_midway_leaves_the_sandbox_working(local_config):
    async def setup(host):
        starts.append(host)
        if len(starts) == 2:
            swap.cancel()
            await anyio.sleep_forever()

    starts = []
    async with seamkit.open(local_config, plugins=[create_trusted_plugin("p", setup)]) as box:
        compartments_path = box.layout.compartments_directory
        swap = asyncio.create_task(box.swap("local"))
        await asyncio.wait([swap])
        assert (swap.cancelled(), len(starts), box.layout.compartments_directory) == (
            True,
            3,
            compartments_path,
        )
        await call_tool(box, "bash", command="true")


async def test_a_swap_times_out_on_a_call_that_does_not_end(local_config):
    @seamkit.tool
    async def swap_provider(ctx):
        await box.swap("local")

    async with seamkit.open(local_config | {"policy": {"limits": {"timeout": 0.1}}}) as box:
        await box.load(swap_provider)
        assert "cannot start inside" in (await box.tools.call("swap_provider")).text
        await box.load(seamkit.Tool("wait", "", lambda ctx: anyio.from_thread.run(done.wait)))
        done = anyio.Event()
        async with anyio.create_task_group() as calls:
            calls.start_soon(box.tools.call, "wait")
            with pytest.raises(seamkit.TimedOut, match="did not move"):
                await box.swap("local")
            done.set()


async def test_a_plugin_can_provide_a_provider_and_a_swap_ends_shell_sessions(local_config):
    provider_plugin = create_trusted_plugin(
        "p", lambda host: host.provide("provider.custom", Local()), provides=("provider.custom",)
    )
    async with (
        seamkit.open(local_config, plugins=[provider_plugin]) as box,
        box.shell.session() as session,
    ):
        await session.run("cd /tmp")
        await box.swap("custom")
        with pytest.raises(seamkit.ProviderError, match="swap ended this shell session"):
            await session.run("pwd")

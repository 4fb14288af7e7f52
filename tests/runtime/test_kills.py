"""The client or a worker process is killed during an operation."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import seamkit
from seamkit import ConnectionLost, ProviderError
from seamkit.state.sandboxes import find_unsynced_ref_path
from tests.support.sandbox_processes import (
    create_sleep_command,
    find_pids,
    find_pids_by_role,
    get_worker_state_directory,
    is_alive,
)
from tests.support.waiting import wait_until, wait_until_sync
from tests.targets import create_provider_fixture

CLIENT_SCRIPT = Path(__file__).with_name("client.py")


provider = create_provider_fixture("local", "docker", "ssh")


@pytest.fixture
def has_leftovers(request, provider):
    def check_sandbox(sandbox_id):
        if provider["type"] == "docker":
            return request.getfixturevalue("docker_api").containers(
                all=True, filters={"name": sandbox_id}
            )
        return get_worker_state_directory(sandbox_id).exists()

    return check_sandbox


async def start_job_and_get_pids(box):
    await box.shell.start(f"exec {(sleep_command := create_sleep_command())}")
    await wait_until(lambda: find_pids(sleep_command))
    return find_pids_by_role(sleep_command)


def list_executor_pids(compartment_pid):
    children = Path(f"/proc/{compartment_pid}/task/{compartment_pid}/children").read_text()
    return [int(pid) for pid in children.split()]


async def test_a_kill_during_a_write_preserves_the_old_file(config, workspace, has_leftovers):
    """In a container, killing the supervisor stops the container."""
    (workspace / "f").write_text("old")
    async with seamkit.open(config) as box:
        for role in ("executor", "compartment", "supervisor"):
            pids = await start_job_and_get_pids(box)

            async def generate_chunks(pids=pids, role=role):
                yield bytes(3 << 20)
                for pid in (
                    list_executor_pids(pids["compartment"]) if role == "executor" else [pids[role]]
                ):
                    os.kill(pid, signal.SIGKILL)
                await wait_until(lambda: not is_alive(pids["command"]))
                yield bytes(3 << 20)

            with pytest.raises(ConnectionLost, match="unknown"):
                await box.fs.write_stream("f", generate_chunks())
            assert await box.fs.read_text("f") == "old"
            assert (await box.shell.run("ls -A")).stdout == b"f\n"
    assert os.listdir(workspace) == ["f"]
    await wait_until(lambda: not has_leftovers(box.id))


async def test_a_command_cannot_escape_by_killing_or_stopping_its_executor(box):
    sleep_command = create_sleep_command()
    with pytest.raises(ConnectionLost):
        await box.shell.run(f"setsid {sleep_command} & kill -KILL $PPID; wait")
    await wait_until(lambda: not find_pids(sleep_command))
    assert (await box.shell.run(f"kill -STOP $PPID; {sleep_command}", timeout=0.2)).timed_out


async def test_closing_cleans_up_after_a_killed_worker(config, has_leftovers):
    async with seamkit.open(config) as box:
        os.kill((await start_job_and_get_pids(box))["supervisor"], signal.SIGKILL)
    await wait_until(lambda: not has_leftovers(box.id))


async def test_closing_during_an_upload_leaves_no_temporary_file(workspace, tmp_path):
    (source := tmp_path / "source").mkdir()
    for index in range(64):
        (source / str(index)).write_bytes(bytes(1 << 20))
    box = await seamkit.start({"workspace": str(workspace)})

    async def upload_tree():
        with pytest.raises(ProviderError):
            await box.fs.upload(source, "tree")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(upload_tree)
        await wait_until(lambda: os.listdir(workspace))
        await box.aclose()
    assert not [*workspace.rglob(".seamkit*")]


def terminate_client(mode, signal_number, config):
    """Signal the client (0 lets it exit), wait for the worker's exit, and return the sandbox id."""
    sleep_command = create_sleep_command()
    command = [
        sys.executable,
        "-W",
        "error",
        CLIENT_SCRIPT,
        mode,
        json.dumps(config),
        f"exec {sleep_command}",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as client:
        try:
            sandbox_id = client.stdout.readline().strip()
            assert sandbox_id, client.stderr.read()
            wait_until_sync(lambda: find_pids(sleep_command))
            pids = find_pids_by_role(sleep_command).values()
            if signal_number:
                client.send_signal(signal_number)
            else:
                print(file=client.stdin, flush=True)
            client.wait(30)
            wait_until_sync(lambda: not any(map(is_alive, pids)))
            stderr = client.stderr.read()
        finally:
            client.kill()
    if signal_number == signal.SIGINT:
        assert stderr.rstrip().endswith("KeyboardInterrupt")
    else:
        assert not stderr
    return sandbox_id


@pytest.mark.parametrize("mode", ["asyncio", "forked"])
def test_a_killed_client_leaves_no_process_or_state(mode, provider, workspace, has_leftovers):
    config = {"workspace": str(workspace), "provider": {**provider, "mount": True}}
    if provider["type"] == "ssh":
        config = {"provider": {**provider, "directory": str(workspace)}}
    sandbox_id = terminate_client(mode, signal.SIGKILL, config)
    wait_until_sync(lambda: not has_leftovers(sandbox_id))


def test_sigint_keeps_the_workspace_and_removes_the_sandbox(config, workspace, has_leftovers):
    sandbox_id = terminate_client("asyncio", signal.SIGINT, config)
    assert (workspace / "work").read_text() == "done"
    wait_until_sync(lambda: not has_leftovers(sandbox_id))


@pytest.mark.parametrize("provider", ["ssh"], indirect=True)
@pytest.mark.parametrize(
    ("mode", "signal_number"),
    [
        ("trio", signal.SIGINT),
        ("blocking", signal.SIGINT),
        ("background", 0),
        ("unclosed-blocking", 0),
    ],
)
def test_an_exiting_client_syncs_the_workspace_back(
    mode, signal_number, config, workspace, has_leftovers
):
    sandbox_id = terminate_client(mode, signal_number, config)
    assert (workspace / "work").read_text() == "done"
    assert not has_leftovers(sandbox_id)


@pytest.mark.parametrize("provider", ["local"], indirect=True)
@pytest.mark.parametrize("mode", ["unclosed-asyncio", "unclosed-trio"])
def test_a_client_that_never_closes_exits_without_warnings(mode, config, provider, has_leftovers):
    sandbox_id = terminate_client(mode, 0, {**config, "provider": {**provider, "mount": True}})
    wait_until_sync(lambda: not has_leftovers(sandbox_id))


@pytest.mark.parametrize("provider", ["local"], indirect=True)
@pytest.mark.parametrize("mode", ["unclosed-asyncio", "unclosed-trio"])
async def test_an_unclosed_copy_emits_no_warning_and_is_kept_for_attaching(
    mode, config, workspace, has_leftovers
):
    sandbox_id = terminate_client(mode, 0, config)
    assert (workspace / "work").read_text() == "done"
    assert has_leftovers(sandbox_id)
    ref = find_unsynced_ref_path(sandbox_id).read_text()
    await (await seamkit.start(config, attach=ref)).destroy()
    await wait_until(lambda: not has_leftovers(sandbox_id))

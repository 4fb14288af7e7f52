"""Whole sandboxes over SSH links that stall, break and lag."""

import contextlib
import json
import random
import shutil
import sys
import time

import anyio
import pytest

import seamkit
from seamkit.capabilities.errors import ConnectionLost, ProviderError, SandboxLost
from seamkit.providers.client import connection, multiplexer
from seamkit.providers.transport import pipes
from tests.support.link_faults import break_link
from tests.support.waiting import wait_until
from tests.targets.command import build_openssh_command
from tests.targets.relay import Relay

pytestmark = pytest.mark.parametrize("client", ["paramiko", "openssh"])


@pytest.fixture
def relay(sshd):
    with Relay(sshd.port) as relay:
        yield relay


@pytest.fixture
def remote_directory(tmp_path):
    """The workspace in the target, which is this machine."""
    (tmp_path / "remote").mkdir()
    return tmp_path / "remote"


@pytest.fixture
def relayed_provider(client, sshd, relay):
    provider = sshd.build_provider_config(port=relay.port)
    return (
        {"type": "command", "argv": build_openssh_command(provider)}
        if client == "openssh"
        else provider
    )


@pytest.fixture
async def box(relayed_provider, remote_directory):
    async with seamkit.open(
        {"provider": {**relayed_provider, "directory": str(remote_directory)}}
    ) as box:
        yield box


@pytest.fixture
def short_timeouts(monkeypatch):
    """Make both ends detect a stall sooner. Request this fixture before `box`."""
    monkeypatch.setattr(multiplexer, "HEARTBEAT_INTERVAL", 0.2)
    monkeypatch.setattr(connection, "WORKER_IDLE_TIMEOUT", 12)
    monkeypatch.setattr(pipes, "EXIT_TIMEOUT", 0.2)


async def run_when(condition, action):
    await wait_until(condition)
    action()


@pytest.mark.parametrize("fault", ["stall", "disconnect"])
async def test_an_interrupted_command_is_not_run_twice(
    short_timeouts, box, relay, remote_directory, fault
):
    async with anyio.create_task_group() as group:
        group.start_soon(run_when, (remote_directory / "started").exists, getattr(relay, fault))
        with pytest.raises(ConnectionLost, match="outcome is unknown"):
            await box.shell.run("echo x >> n; touch started; sleep 30")
    result = await box.shell.run("cat n")
    assert result.stdout == b"x\n"
    assert any("lost" in note for note in result.notes)


@pytest.mark.parametrize("fault", ["stall", "disconnect"])
async def test_a_new_link_finds_the_files_and_no_old_process(
    short_timeouts, relayed_provider, relay, fault
):
    async with seamkit.open({"provider": relayed_provider}) as box:
        await box.shell.run("echo 1 > note; echo 2 > ~/note; echo 3 > /tmp/note")
        await box.shell.run("while :; do echo >> heartbeats; sleep 0.01; result &")
        getattr(relay, fault)()
        with contextlib.suppress(ConnectionLost):
            await box.fs.stat("note")
        assert (await box.shell.run("cat note ~/note /tmp/note")).stdout == b"1\n2\n3\n"
        assert (await box.shell.run("rm heartbeats; sleep 0.1; ls")).stdout == b"note\n"


async def test_a_disconnect_during_a_write_leaves_the_old_file(box, relay, remote_directory):
    await box.fs.write_text("file", "old")
    relay.disconnect_after(3 << 20)
    with pytest.raises(ConnectionLost):
        await box.fs.write_bytes("file", bytes(16 << 20))
    assert await box.fs.read_text("file") == "old"
    await wait_until(lambda: [path.name for path in remote_directory.iterdir()] == ["file"])


async def test_a_disconnect_during_a_read_fails_instead_of_truncating(box, relay, remote_directory):
    data = random.Random(0).randbytes(8 << 20)
    (remote_directory / "file").write_bytes(data)
    relay.disconnect_after(3 << 20)
    with pytest.raises(ConnectionLost):
        await box.fs.read_bytes("file")
    assert await box.fs.read_bytes("file") == data


async def test_the_sandbox_reconnects_after_sshd_is_killed_during_a_write(
    box, sshd, remote_directory
):
    async def generate_chunks():
        for index in range(64):
            if index == 32:
                sshd.kill()
            yield bytes(256 << 10)

    await box.fs.write_text("file", "old")
    with pytest.raises(ConnectionLost):
        await box.fs.write_stream("file", generate_chunks())
    with pytest.raises(ProviderError, match=r"Cannot reach|closed|reset") as caught:
        await box.fs.read_text("file")
    assert not isinstance(caught.value, SandboxLost)
    sshd.start()
    assert await box.fs.read_text("file") == "old"
    await wait_until(lambda: [path.name for path in remote_directory.iterdir()] == ["file"])


async def test_a_deleted_workspace_is_not_recreated_on_reconnection(box, relay, remote_directory):
    await box.fs.write_text("file", "old")
    await break_link(box, relay.disconnect)
    shutil.rmtree(remote_directory)
    for _ in range(2):
        with pytest.raises(SandboxLost):
            await box.fs.write_text("file", "new")
    assert not remote_directory.exists()


async def test_concurrent_calls_share_one_reconnection(box, relay):
    await box.fs.write_text("file", "old")
    await break_link(box, relay.disconnect)
    async with anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(box.fs.read_text, "file")
    assert relay.connection_count == 2


async def test_each_operation_takes_one_round_trip(box, relay):
    operations = [
        lambda: box.fs.write_text("file", "old"),
        lambda: box.fs.edit("file", "o", "oo", replace_all=True),
        lambda: box.fs.read_text("file"),
        lambda: box.subprocess.run(["true"]),
    ]
    for operation in operations:
        await operation()
    relay.delay = 0.05
    for operation in operations:
        for _ in range(5):  # A busy machine can add time, but never remove a round trip.
            start_time = time.monotonic()
            await operation()
            if (round_trip_count := (time.monotonic() - start_time) // (2 * relay.delay)) == 1:
                break
        assert round_trip_count == 1
    relay.delay = 0


async def test_a_killed_client_leaves_no_process(relayed_provider, remote_directory, tmp_path):
    config = tmp_path / "seamkit.yaml"
    config.write_text(
        json.dumps({"provider": {**relayed_provider, "directory": str(remote_directory)}})
    )
    script = "exec 3> lock; flock 3; setsid sleep 60 & echo up; wait"
    client = [sys.executable, "-m", "seamkit", "exec", "-c", config, "--", "sh", "-c", script]
    async with await anyio.open_process(client) as process:
        assert await process.stdout.receive() == b"up\n"
        process.kill()
    await anyio.run_process(["flock", "--wait", "5", remote_directory / "lock", "true"])

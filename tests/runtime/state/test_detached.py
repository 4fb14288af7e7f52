import json
import subprocess
import sys

import anyio
import pytest
from click.testing import CliRunner

import seamkit
from seamkit.cli import gc, ps
from seamkit.state.detached import list_provider_sandboxes
from seamkit.state.sandboxes import remove_expired_state
from tests.support.waiting import wait_until
from tests.support.workspaces import COPYING_PROVIDER, create_repository

DETACH_SCRIPT = """
import json, sys, seamkit
with seamkit.open_sync(json.loads(sys.argv[1])) as box:
    box.shell.run("echo kept >note; echo too >/tmp/note")
    print(json.dumps(box.detach()))
"""
KILLED_CLIENT_SCRIPT = """
import json, os, sys, seamkit
with seamkit.open_sync(json.loads(sys.argv[1])) as box:
    box.fs.write_text("work", "unsaved")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def config(provider):
    """No workspace on the host, so that the files can only come from the target."""
    return {"provider": provider}


@pytest.fixture(autouse=True)
def chdir_to_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace)


async def find_sandboxes(config, sandbox_id):
    return [
        sandbox
        for sandbox in await list_provider_sandboxes(seamkit.load_config(config).provider)
        if sandbox.id == sandbox_id
    ]


async def test_one_process_detaches_and_another_attaches(config):
    process = await anyio.run_process(
        [sys.executable, "-c", DETACH_SCRIPT, json.dumps(config, default=str)]
    )
    ref = process.stdout.decode()
    async with seamkit.open(config, attach=ref) as box:
        assert (await box.shell.run("cat note /tmp/note")).stdout == b"kept\ntoo\n"
        assert [sandbox.attached for sandbox in await find_sandboxes(config, box.id)] == [True]
    assert [sandbox.attached for sandbox in await find_sandboxes(config, box.id)] == [False]

    strict_config = {**config, "policy": {"deny": {"write": ["note"]}}}
    async with seamkit.open(strict_config, attach=ref) as box:
        assert (await box.shell.run("echo changed >note")).exit_code
        assert await box.fs.read_text("note") == "kept\n"
        await box.destroy()
    assert await find_sandboxes(config, box.id) == []
    with pytest.raises(seamkit.SandboxLost):
        await seamkit.start(config, attach=ref)
    assert await find_sandboxes(config, box.id) == []


async def test_checkpoints_and_sync_resume_after_attaching(config, workspace):
    config = {**config, "workspace": str(workspace)}
    box = await seamkit.start(config)
    await box.fs.write_text("a", "1\n")
    checkpoint = await box.checkpoint()
    ref = await box.detach()
    (workspace / "a").write_text("2\n")
    async with seamkit.open(config, attach=ref) as box:
        assert "+2" in await box.diff(checkpoint)
    await seamkit.destroy(config, ref)
    assert await find_sandboxes(config, box.id) == []
    assert (workspace / "a").read_text() == "2\n"


@pytest.mark.parametrize("target", ["local", "docker", "ssh"])
async def test_an_expired_sandbox_is_lost(request, target):
    config = {"provider": request.getfixturevalue(f"{target}_provider"), "ttl": 1}
    ref = await (await seamkit.start(config)).detach()
    await anyio.sleep(1.2)  # Exceeds the ttl. Polling by attaching would renew it.
    with pytest.raises(seamkit.SandboxLost):
        await seamkit.start(config, attach=ref)


@pytest.mark.parametrize("target", ["local", "docker"])
async def test_ps_lists_and_gc_removes_only_what_is_not_in_use(request, target, tmp_path):
    config = {"provider": request.getfixturevalue(f"{target}_provider")}
    (path := tmp_path / "config.json").write_text(json.dumps(config))

    def run_cli(*arguments):
        command = [sys.executable, "-m", "seamkit", *arguments, "-c", path, "--json"]
        return subprocess.run(command, capture_output=True, text=True)

    ref = await (await seamkit.start(config)).detach()
    async with seamkit.open(config) as box:
        statuses = {row["id"]: row["status"] for row in json.loads(run_cli("ps").stdout)}
        assert (statuses[ref["id"]], statuses[box.id]) == ("detached", "in use")
        assert "in use" in run_cli("gc", box.id).stderr
        assert json.loads(run_cli("gc", ref["id"]).stdout) == [ref["id"]]
        assert await find_sandboxes(config, ref["id"]) == []


async def test_an_invalid_ref_is_rejected_and_the_sandbox_is_kept(tmp_path):
    ref = await (await seamkit.start()).detach()
    for config, invalid_ref, expected_message in (
        (None, "{}", "not a ref"),
        (None, {**ref, "id": "../../etc"}, "not a ref"),
        (None, {**ref, "version": 2}, "newer"),
        (None, {**ref, "provider": "ssh"}, "provider ssh"),
        ({"workspace": str(tmp_path)}, ref, "workspace"),
    ):
        with pytest.raises(seamkit.InvalidArgument, match=expected_message):
            await seamkit.start(config, attach=invalid_ref)
    await (await seamkit.start(attach=ref)).destroy()


async def test_only_expired_and_unlocked_state_is_removed(workspace, state_directory):
    async def start_with_checkpoint(ttl):
        box = await seamkit.start({"workspace": str(workspace), "ttl": ttl})
        await box.checkpoint()
        return box

    in_use = await start_with_checkpoint(ttl=1)  # First, so that its ttl elapses first.
    expired = await start_with_checkpoint(ttl=1)
    kept = await start_with_checkpoint(ttl=600)
    await expired.detach()
    await kept.detach()

    def is_expired_state_removed():
        remove_expired_state(())
        return not (state_directory / "workspaces" / expired.id).exists()

    await wait_until(is_expired_state_removed)
    remaining_ids = {path.name for path in (state_directory / "workspaces").iterdir()}
    await kept.destroy()
    await in_use.aclose()
    assert remaining_ids == {kept.id, in_use.id}


async def test_the_changes_of_a_killed_client_are_recovered_by_attaching(
    workspace, state_directory
):
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    await anyio.run_process(
        [sys.executable, "-c", KILLED_CLIENT_SCRIPT, json.dumps(config)], check=False
    )
    [ref] = state_directory.glob("workspaces/*/ref.json")
    await (await seamkit.start(config, attach=ref.read_text())).destroy()
    assert (workspace / "work").read_text() == "unsaved"
    assert not ref.parent.exists()


async def test_gc_removes_an_unsynced_sandbox_only_by_id(
    docker_provider, workspace, state_directory, tmp_path, monkeypatch
):
    config = {"workspace": str(workspace), "provider": {**docker_provider, "mount": False}}
    await anyio.run_process(
        [sys.executable, "-c", KILLED_CLIENT_SCRIPT, json.dumps(config)], check=False
    )
    [killed_id] = (ref.parent.name for ref in state_directory.glob("workspaces/*/ref.json"))
    detached_id = (await (await seamkit.start(config)).detach())["id"]

    async def is_detached():
        return not (await find_sandboxes(config, killed_id))[0].attached

    await wait_until(is_detached, timeout=60)

    async def list_own_sandboxes(provider):
        return [
            sandbox
            for sandbox in await list_provider_sandboxes(provider)
            if sandbox.id in (killed_id, detached_id)
        ]

    for module in (gc, ps):  # Other tests share the daemon.
        monkeypatch.setattr(module, list_provider_sandboxes.__name__, list_own_sandboxes)

    async def invoke_cli(command, *arguments):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        arguments = [*arguments, "-c", str(path), "--json"]
        return await anyio.to_thread.run_sync(CliRunner().invoke, command, arguments)

    statuses = {
        row["id"]: row["status"] for row in json.loads((await invoke_cli(ps.command)).stdout)
    }
    assert statuses == {killed_id: "unsynced", detached_id: "detached"}
    gc_result = await invoke_cli(gc.command, "--all")
    assert json.loads(gc_result.stdout) == [detached_id]
    assert f"{killed_id}/ref.json" in gc_result.stderr
    assert json.loads((await invoke_cli(gc.command, killed_id)).stdout) == [killed_id]
    assert await find_sandboxes(config, killed_id) == []


@pytest.mark.parametrize("pattern", ["lease", "sync.json", "git-*.jsonl", "checkpoints/*.json"])
async def test_the_state_of_a_newer_seamkit_is_rejected_and_kept(
    workspace, state_directory, pattern
):
    create_repository(workspace, {"a": "1"})
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    box = await seamkit.start(config)
    await box.checkpoint()
    ref = await box.detach()
    [path] = state_directory.glob(f"workspaces/*/{pattern}")
    path.write_text('{"format": 2}\n')
    with pytest.raises(seamkit.ProviderError, match="newer seamkit"):
        async with seamkit.open(config, attach=ref) as box:
            await box.diff()
    assert path.read_text() == '{"format": 2}\n'
    await seamkit.destroy(config, ref)

"""A closed sandbox's copy is reused by the next one, after a reset."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import seamkit
from seamkit.providers.worker import copy_cache
from seamkit.providers.worker.copy_cache import LARGE_TREE_ENTRY_COUNT, open_copy_cache
from tests.support.commands import run_successfully
from tests.targets import create_provider_fixture

pytestmark = pytest.mark.anyio
provider = create_provider_fixture("local", "command", "ssh")


@pytest.fixture
def workspace(workspace):
    for index in range(LARGE_TREE_ENTRY_COUNT):
        (workspace / f"file-{index}").write_text(str(index))
    return workspace


@pytest.fixture
def list_entries(state_directory):
    """A function that returns the target's cache entries that this test's host has stored."""
    keys = set()

    def list_entries():
        keys.update(path.name for path in (state_directory / "copies").glob("*"))
        return [path for key in keys for path in Path("/var/tmp").glob(f"seamkit-cache-*/{key}")]

    return list_entries


async def get_identity(box):
    """Return a value that changes if file-0 is copied again, even to the same inode."""
    return (await box.shell.run("stat -c '%i %z' file-0")).stdout


async def open_and_close(config):
    async with seamkit.open(config) as box:
        return await get_identity(box)


async def run_gc(config, tmp_path, *options):
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    argv = [sys.executable, "-m", "seamkit", "gc", "-c", tmp_path / "config.yaml", *options]
    await anyio.run_process(argv, stdin=subprocess.DEVNULL)


async def test_the_next_sandbox_reuses_the_copy(config, list_entries):
    identity = await open_and_close(config)
    assert await open_and_close(config) == identity
    assert await open_and_close(config) == identity
    assert len(list_entries()) == 1


async def test_a_reused_copy_equals_the_hosts_workspace(config, workspace):
    async with seamkit.open(config) as box:
        await run_successfully(box, "echo sandbox >file-1; echo new >new; mkdir .git; : >.env")
        identity = await get_identity(box)
    (workspace / "file-1").write_text("host")
    (workspace / "file-2").unlink()
    (workspace / "new").unlink()
    async with seamkit.open(config) as box:
        assert await get_identity(box) == identity
        assert (await box.shell.run("ls -A")).stdout.decode().split() == sorted(
            os.listdir(workspace)
        )
        assert await box.fs.read_text("file-1") == "host"
    assert not (workspace / "new").exists()


async def test_a_copy_without_its_index_is_reset(config, workspace, state_directory, list_entries):
    await open_and_close(config)
    (entry,) = list_entries()
    (entry / "workspace/file-1").write_text("stale")
    (entry / "workspace/extra").write_text("stale")
    shutil.rmtree(state_directory / "copies")
    async with seamkit.open(config) as box:
        assert await box.fs.read_text("file-1") == "1"
    assert not (workspace / "extra").exists()


async def test_a_symlink_in_a_cached_copy_does_not_extend_a_grant(config, tmp_path, list_entries):
    config |= {"policy": {"allow": {"read": ["link"]}}}
    await open_and_close(config)
    (entry,) = list_entries()
    (entry / "workspace/link").symlink_to(tmp_path)
    async with seamkit.open(config) as box:
        assert box.layout.real_paths["link"] == f"{box.layout.workspace}/link"


async def test_two_open_sandboxes_do_not_share_a_copy(config, list_entries):
    identity = await open_and_close(config)
    async with seamkit.open(config) as first, seamkit.open(config) as second:
        assert await get_identity(first) == identity
        assert await get_identity(second) != identity
    assert len(list_entries()) == 1


async def test_other_deny_rules_get_another_copy(config):
    identity = await open_and_close(config)
    assert await open_and_close(config | {"policy": {"deny": {"read": ["file-1"]}}}) != identity


async def test_a_detached_copy_is_not_cached(config, list_entries):
    box = await seamkit.start(config)
    await box.detach()
    assert not list_entries()
    await box.destroy()


async def test_a_small_copy_is_not_cached(config, tmp_path, state_directory):
    (tmp_path / "small").mkdir()
    await open_and_close(config | {"workspace": str(tmp_path / "small")})
    assert not list((state_directory / "copies").glob("*"))


async def test_a_sandbox_cannot_read_the_cache(config, list_entries):
    await open_and_close(config)
    (entry,) = list_entries()
    policy = {"allow": {"read": ["/"]}, "deny": {"read": ["file-1"]}}
    async with seamkit.open(config | {"policy": policy}) as box:
        assert (await box.shell.run(f"cat {entry}/workspace/file-1")).stdout == b""
    assert entry.exists()


async def test_gc_removes_the_copy_of_a_deleted_workspace(
    config, workspace, tmp_path, state_directory, list_entries
):
    await open_and_close(config)
    await run_gc(config, tmp_path)
    assert list_entries()
    shutil.rmtree(workspace)
    await run_gc(config, tmp_path)
    assert not list_entries()
    assert not os.listdir(state_directory / "copies")


def store_entry(cache, tmp_path, key, size, host_directory=None):
    state = tmp_path / f"state-{key}"
    (state / "copy").mkdir(parents=True)
    (state / "copy/file").write_bytes(os.urandom(size))
    entry = {"key": key, "cache_id": "id", "stale_keys": []}
    assert cache.store_copy(entry, f"{state}/copy", str(state), host_directory)


def test_the_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(copy_cache, "MAX_TOTAL_SIZE", 250_000)
    cache = open_copy_cache(str(tmp_path))
    for age, key in enumerate("cba"):
        store_entry(cache, tmp_path, key, 100_000)
        stored_at = tmp_path.stat().st_mtime - 10 * age
        os.utime(f"{cache.path}/{key}/entry.json", (stored_at, stored_at))
    cache.collect_garbage()
    assert sorted(os.listdir(cache.path)) == ["b", "c"]


def test_expired_and_orphaned_entries_are_evicted(tmp_path):
    cache = open_copy_cache(str(tmp_path))
    store_entry(cache, tmp_path, "expired", 1)
    os.utime(f"{cache.path}/expired/entry.json", (0, 0))
    store_entry(cache, tmp_path, "orphaned", 1, str(tmp_path / "missing"))
    store_entry(cache, tmp_path, "current", 1, str(tmp_path))
    cache.collect_garbage()
    assert os.listdir(cache.path) == ["current"]


@pytest.mark.parametrize("defect", ["symlink", "mode"])
def test_a_cache_directory_that_is_not_private_is_not_used(tmp_path, defect):
    path = Path(open_copy_cache(str(tmp_path)).path)
    if defect == "symlink":
        path.symlink_to(path.rename(tmp_path / "other"))
    else:
        path.chmod(0o777)
    assert open_copy_cache(str(tmp_path)) is None

"""The first copy, the reset of a cached copy, and the size limit."""

import os

import pytest

import seamkit
from seamkit.providers.portable.archive.stat_signatures import is_racy
from seamkit.providers.workspace.replica import HostReplica
from tests.support.merging import ReplicaPair, read_tree
from tests.support.waiting import wait_until
from tests.support.workspaces import COPYING_PROVIDER, write_files

FILES = {name: name for name in ("kept", "d/kept", "on-host", "in-copy", "deleted", "e/f")}


@pytest.fixture
async def index_path(tmp_path):
    """Leave a cached copy of `FILES` in `tmp_path`, and return the path of its index."""
    pair = ReplicaPair(tmp_path, state_name="earlier-state")
    write_files(pair.host, FILES)
    await pair.initialize()

    async def has_stable_signatures():
        listing = await HostReplica(str(tmp_path)).list_subtrees(["host", "sandbox"], ())
        return not any(map(is_racy, listing.signatures.values()))

    await wait_until(has_stable_signatures)
    await pair.merger.save_cache_index(tmp_path / "index.json")
    return tmp_path / "index.json"


async def test_a_reset_transfers_only_differences_and_keeps_nothing_else(tmp_path, index_path):
    pair = ReplicaPair(tmp_path)
    write_files(pair.host, {"on-host": "changed"})
    (pair.host / "deleted").unlink()
    status = (pair.sandbox / "in-copy").stat()
    leftovers = ["d/extra", "n/.git/config", ".git/config", f".seamkit-{'0' * 16}", "ro/file"]
    write_files(pair.sandbox, {"in-copy": "IN-COPY", **dict.fromkeys(leftovers, "x")})
    os.utime(pair.sandbox / "in-copy", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.mkfifo(pair.sandbox / "fifo")
    (pair.sandbox / "ro").chmod(0o500)
    (pair.sandbox / "e").chmod(0o1777)
    expected_tree = read_tree(pair.host)
    assert (await pair.initialize(index_path)).sent == ["e", "e/f", "in-copy", "on-host"]
    assert read_tree(pair.sandbox) == expected_tree
    assert (await pair.pull()).received == []
    assert read_tree(pair.host) == expected_tree


@pytest.mark.parametrize(
    "content", [None, "", '{"format":1,"versions":{"a":1}}', '{"format":99,"versions":{}}']
)
async def test_an_unusable_index_causes_a_full_reset(tmp_path, index_path, content):
    index_path.unlink() if content is None else index_path.write_text(content)
    pair = ReplicaPair(tmp_path)
    assert (await pair.initialize(index_path)).sent == sorted(FILES)
    assert read_tree(pair.sandbox) == read_tree(pair.host)


def create_sparse_file(path, size):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, size)


async def test_a_workspace_over_the_limit_is_refused_before_copying(tmp_path):
    pair = ReplicaPair(tmp_path)
    create_sparse_file(pair.host / "data/large", 5 << 30)
    with pytest.raises(seamkit.ProviderError, match=r"5\.0 GiB.*'data'.*provider\.mount"):
        await pair.initialize(can_mount=True)
    assert os.listdir(pair.sandbox) == []


async def test_a_mounted_directory_does_not_count_toward_the_limit(tmp_path):
    async def mount_directories(sizes, repositories):
        assert dict(sizes)["data/large"] == 5 << 30
        return ["data"]

    pair = ReplicaPair(tmp_path)
    write_files(pair.host, {"a": "1"})
    create_sparse_file(pair.host / "data/large", 5 << 30)
    assert (await pair.initialize(mount_directories=mount_directories)).sent == ["a"]


async def test_a_workspace_over_the_free_space_is_refused_before_copying(tmp_path, monkeypatch):
    pair = ReplicaPair(tmp_path)
    write_files(pair.host, {"a": "x" * (2 << 20)})
    listing = (await pair.replica.list_subtrees([""], ()))._replace(free_size=1 << 20)

    async def list_subtrees(*_):
        return listing

    monkeypatch.setattr(pair.replica, "list_subtrees", list_subtrees)
    with pytest.raises(seamkit.ProviderError, match=r"needs 2\.0 MiB.* has 1\.0 MiB free"):
        await pair.initialize()
    assert os.listdir(pair.sandbox) == []


async def test_opening_a_workspace_over_the_limit_fails(workspace):
    create_sparse_file(workspace / "large", 5 << 30)
    with pytest.raises(seamkit.ProviderError, match=r"the limit for a copy is 4\.0 GiB"):
        await seamkit.start({"workspace": str(workspace), "provider": COPYING_PROVIDER})

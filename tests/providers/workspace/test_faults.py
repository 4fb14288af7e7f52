"""Full disks, lost connections and invalid output from the worker."""

import errno
import json
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import seamkit
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.workspace.replica import SandboxReplica
from seamkit.testing.samples import run_shell
from tests.support.workspaces import COPYING_PROVIDER, get_copy_directory, read_files, write_files
from tests.targets.relay import Relay

OVERSIZED_FILES = {f"d/{index}": "x" * 100_000 for index in range(20)}


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path.resolve() / "disk"
    mount_point.mkdir()
    mount_result = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "x", mount_point], capture_output=True
    )
    if mount_result.returncode:
        pytest.skip("mounting a tmpfs requires root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def make_config(workspace, copy_directory):
    return {
        "workspace": str(workspace),
        "provider": {**COPYING_PROVIDER, "directory": str(copy_directory)},
    }


async def test_a_full_host_disk_changes_nothing_and_a_later_sync_succeeds(open_copy, small_disk):
    write_files(small_disk, {"renamed": "1", "filler": "x" * 800_000})
    async with open_copy(small_disk) as box:
        with pytest.raises(seamkit.ProviderError, match=r"free disk space \(on the host\).*sync"):
            await run_shell(box, "for n in 1 2 3 4; do printf %0100000d 0 > $n; done; mv renamed z")
        with pytest.raises(seamkit.FileError, match="on the host") as raised:
            await box.sync()
        assert raised.value.errno == errno.ENOSPC
        assert sorted(read_files(small_disk)) == ["filler", "renamed"]
        (small_disk / "filler").unlink()
        await box.sync()
    assert sorted(read_files(small_disk)) == ["1", "2", "3", "4", "z"]


async def test_changes_are_recovered_by_attaching_if_the_final_pull_fails(small_disk):
    write_files(small_disk, {"a": "1", "filler": "x" * 800_000})
    config = {"workspace": str(small_disk), "provider": COPYING_PROVIDER}
    with pytest.raises(seamkit.FileError, match="No space left") as raised:
        async with seamkit.open(config) as box:
            with pytest.raises(seamkit.ProviderError, match="stay pending"):
                await run_shell(box, "printf %0400000d 0 > large; printf 2 > a")
    (small_disk / "filler").unlink()
    assert read_files(small_disk) == {"a": "1"}
    box = await seamkit.start(config, attach=raised.value.__notes__[0].partition("attach to ")[2])
    await box.destroy()
    assert read_files(small_disk) == {"a": "2", "large": "0" * 400_000}


@pytest.mark.parametrize("changed_replica", ["host", "sandbox"])
async def test_a_disconnect_during_sync_changes_nothing_and_the_next_sync_completes(
    sshd, workspace, changed_replica
):
    write_files(workspace, {"renamed": "1"})
    with Relay(sshd.port) as relay:
        config = {
            "workspace": str(workspace),
            "provider": sshd.build_provider_config(port=relay.port),
        }
        async with seamkit.open(config) as box:
            source, destination = (workspace, get_copy_directory(box))[
                :: 1 if changed_replica == "host" else -1
            ]
            (source / "renamed").rename(source / "z")
            write_files(source, OVERSIZED_FILES)
            relay.disconnect_after(1 << 20)
            with pytest.raises(seamkit.ConnectionLost):
                await box.sync()
            assert (destination / "renamed").exists()
            assert not (destination / "d").exists()
            assert (await box.sync()).conflicts == []
    assert read_files(workspace) == {**OVERSIZED_FILES, "z": "1"}


async def test_a_full_disk_in_the_sandbox_changes_nothing(small_disk, workspace):
    write_files(workspace, {"a": "1"})
    async with seamkit.open(make_config(workspace, small_disk)) as box:
        write_files(workspace, {**OVERSIZED_FILES, "a": "2"})
        with pytest.raises(seamkit.FileError, match=r"No space left.*free disk space"):
            await box.sync()
        with pytest.raises(seamkit.ProviderError, match=r"No space left.*repeat the call"):
            await box.fs.upload(workspace, ".")
        assert read_files(small_disk) == {"a": "1"}
    assert read_files(workspace) == {**OVERSIZED_FILES, "a": "2"}


async def test_a_file_is_not_replaced_while_the_state_directory_is_too_full_to_save_it(
    open_copy, workspace, small_disk, monkeypatch
):
    monkeypatch.setenv("SEAMKIT_STATE_DIR", str(small_disk / "state"))
    old_files = {"removed": "x" * 200_000, "replaced": "y" * 200_000}
    write_files(workspace, old_files)
    async with open_copy() as box:
        write_files(small_disk, {"filler": "x" * 850_000})
        with pytest.raises(seamkit.ProviderError, match=r"undo log.*Free disk space"):
            await run_shell(box, "rm removed; printf new > replaced")
        assert read_files(workspace) == old_files
        (small_disk / "filler").unlink()
        await box.sync()
        assert read_files(workspace) == {"replaced": "new"}
        await box.undo()
    assert read_files(workspace) == old_files


class MockCall:
    """A call that outputs `chunk`, and then returns a valid reply to a scan."""

    def __init__(self, chunk):
        self._chunks = [chunk]

    async def send(self, _):
        pass

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._chunks:
            raise StopAsyncIteration
        return 0, self._chunks.pop()

    async def wait_for_result(self):
        return SimpleNamespace(value={"root_inode": 1, "checksums": [""] * 256})


class MockCompartment:
    def __init__(self, chunk):
        self._chunk = chunk

    @asynccontextmanager
    async def stream(self, *_):
        yield MockCall(self._chunk)


VALID_BATCH = {"paths": ["a"], "stat_signatures": ["s"], "sizes": [0], "ignored_flags": [False]}


async def scan_with_output(batch):
    compartment = MockCompartment(json.dumps(batch).encode() + b"\n")
    return await SandboxReplica(None, compartment).scan([], [])


async def test_a_valid_scan_batch_is_decoded_into_rows():
    assert (await scan_with_output(VALID_BATCH)).rows == [("a", "s", 0, False)]


@pytest.mark.parametrize(
    "batch",
    [
        *(
            VALID_BATCH | {"paths": [path]}
            for path in ("../a", "/a", "a//b", "", "a\0", "\ud800", 1)
        ),
        VALID_BATCH | {"stat_signatures": [None]},
        VALID_BATCH | {"sizes": [-1]},
        VALID_BATCH | {"sizes": []},
        {"paths": ["a"]},
        1,
        None,
    ],
    ids=ascii,
)
async def test_an_invalid_scan_batch_is_a_protocol_error(batch):
    with pytest.raises(ProtocolError):
        await scan_with_output(batch)


@pytest.mark.parametrize(
    "chunk",
    [b'{"versions":["644:../../a"]}\n', b'{"versions":[]}\n', b"[" * 9999 + b"\n", b"\xff\n"],
    ids=len,
)
async def test_an_invalid_version_batch_is_a_protocol_error(chunk):
    with pytest.raises(ProtocolError):
        await SandboxReplica(None, MockCompartment(chunk)).read_versions(["a"])

import os

import pytest

import seamkit
from seamkit.capabilities.errors import CannotEnforce
from seamkit.capabilities.grant import Mask
from seamkit.providers.docker.masks import build_mask_mounts, normalize_masks
from seamkit.providers.docker.mounted_directories import HostDirectory, MountSource
from tests.support.waiting import wait_until_sync


def test_a_mask_neither_follows_a_symlink_nor_leaves_a_placeholder(
    workspace, tmp_path, state_directory
):
    (tmp_path / "outside" / "sub").mkdir(parents=True)
    (workspace / "link").symlink_to(tmp_path / "outside")
    masks = [Mask(f"/workspace/{path}", "pinned", True) for path in ("link", "link/sub", "missing")]
    masks.append(Mask("/workspace/gone", "hidden", False))
    directories = [HostDirectory("/workspace", str(workspace))]
    assert build_mask_mounts(masks, directories, state_directory) == []


async def test_a_mask_that_docker_cannot_mount_refuses_the_open_unless_waived(
    mounted_config, workspace
):
    (workspace / os.fsdecode(b"caf\xe9.key")).touch()
    policy = {"deny": {"read": ["*.key"]}}
    with pytest.raises(CannotEnforce, match=r"not UTF-8.*policy\.unenforced: \[masks\]"):
        await seamkit.start(mounted_config | {"policy": policy})
    async with seamkit.open(mounted_config | {"policy": policy | {"unenforced": ["masks"]}}) as box:
        assert (await box.shell.run("true")).exit_code == 0


async def test_a_missing_mask_ends_the_jobs_and_replaces_the_container(mounted_config, workspace):
    async with seamkit.open(mounted_config) as box:
        job = await box.shell.start("sleep 600")
        (workspace / ".env").write_text("secret")
        with pytest.raises(seamkit.ConnectionLost):
            await job.wait()
        result = await box.shell.run("cat .env")
        assert b"Permission denied" in result.stderr
        assert any("reconnected" in note for note in result.notes)


def test_a_pin_does_not_make_a_read_only_path_writable():
    read_only, hidden = Mask("/w/a", "read-only", True), Mask("/w/a/b/c", "hidden", False)
    pins = [Mask("/w/a", "pinned", True), Mask("/w/a/b", "pinned", True)]
    assert normalize_masks([*pins, hidden, read_only]) == [read_only, hidden]


def test_a_reverted_rename_is_detected_and_a_new_file_is_not(workspace, tmp_path_factory):
    (workspace / ".git").mkdir()
    directory = HostDirectory("/workspace", str(workspace))
    assert directory.find_source("/workspace/.git") == MountSource(
        f"{workspace}/.git", is_directory=True
    )
    clock_file = tmp_path_factory.mktemp("clock") / "file"

    def has_file_system_clock_advanced():
        clock_file.touch()
        return clock_file.stat().st_ctime_ns > (workspace / ".git").stat().st_ctime_ns

    wait_until_sync(has_file_system_clock_advanced)
    (workspace / ".git/index").touch()
    assert directory.find_replaced_path() is None
    (workspace / ".git").rename(workspace / "away").rename(workspace / ".git")
    assert directory.find_replaced_path() == f"{workspace}/.git"

"""The local provider's private copy, and the host directories that are mounted in it."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from errno import ENOENT, EROFS

import pytest

import seamkit
from seamkit.capabilities.errors import ProviderError, SandboxLost
from seamkit.capabilities.manifest import Manifest
from seamkit.providers.local import Local
from seamkit.providers.workspace import large_directories
from seamkit.providers.workspace.host_mounts import share_git_objects
from tests.support.commands import assert_fails_with, run_successfully
from tests.targets import create_provider_fixture

pytestmark = pytest.mark.anyio
provider = create_provider_fixture("local")

READ_PERMISSIONS = ["fs.read"]


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    argv = ["git", "-C", directory, *identity, *arguments]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def create_repository(directory, *paths):
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(path)
    run_git(directory, "init", "-qb", "main")
    run_git(directory, "add", *paths)
    run_git(directory, "commit", "-qm", "first")


async def get_inode(box, path):
    return int((await box.shell.run(f"stat -c %i {path}")).stdout)


async def test_the_copy_is_at_the_path_of_the_workspace(config, workspace):
    (workspace / "file").write_text("host")
    async with seamkit.open(config) as box:
        assert box.layout.workspace == str(workspace)
        assert (await box.shell.run(f"cat {workspace}/file")).stdout == b"host"
        assert await get_inode(box, "file") != (workspace / "file").stat().st_ino


async def test_mount_selects_the_workspace_itself(config, workspace):
    (workspace / "file").write_text("host")
    async with seamkit.open(config | {"provider": {"type": "local", "mount": True}}) as box:
        assert await get_inode(box, "file") == (workspace / "file").stat().st_ino


async def test_the_copy_is_also_at_the_configured_symlink(workspace, tmp_path):
    (workspace / "file").write_text("host")
    (tmp_path / "link").symlink_to(workspace)
    async with seamkit.open({"workspace": str(tmp_path / "link")}) as box:
        assert (await box.shell.run(f"cat {tmp_path}/link/file")).stdout == b"host"


@pytest.mark.parametrize("kind", ["read", "write"])
@pytest.mark.parametrize("is_root", [False, True])
async def test_a_granted_parent_does_not_expose_the_real_workspace(
    config, workspace, kind, is_root
):
    (workspace / ".env").write_text("secret")
    granted_path = "/" if is_root and kind == "read" else str(workspace.parent)
    async with seamkit.open(config | {"policy": {"allow": {kind: [granted_path]}}}) as box:
        assert await get_inode(box, workspace) != workspace.stat().st_ino
        await assert_fails_with(box, f"cat {workspace}/../workspace/.env", ENOENT)


async def test_no_compartment_starts_in_a_replaced_workspace(config, workspace):
    box = await seamkit.start(config)
    workspace.rename(workspace.with_name("old"))
    workspace.mkdir()
    with pytest.raises(SandboxLost):
        async with box.narrowed(Manifest(name="view", permissions=READ_PERMISSIONS)):
            pass
    with pytest.raises(SandboxLost):
        await box.aclose()
    assert not os.listdir(workspace)


async def test_a_git_file_in_the_copy_does_not_grant_the_hosts_repository(config, tmp_path):
    main, linked = tmp_path / "main", tmp_path / "linked"
    create_repository(main, "file")
    run_git(main, "worktree", "add", "-q", linked)
    config |= {"workspace": str(linked), "policy": {"without": ["git-hooks"]}}
    box = await seamkit.start(config)
    await run_successfully(box, f"rm -rf .git; echo gitdir: {main}/.git/worktrees/linked >.git")
    async with seamkit.open(config, attach=await box.detach()) as box:
        await assert_fails_with(box, f"ls {main}/.git", ENOENT)
        await box.destroy()


async def test_a_venv_finds_its_base_interpreter(config, workspace):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    async with seamkit.open(config) as box:
        result = await box.shell.run(".venv/bin/python -c 'import sys; print(sys.prefix)'")
        assert result.stdout.decode().strip() == f"{workspace}/.venv"


async def test_an_allowed_symlink_is_resolved_as_on_the_host(config, workspace, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("data")
    (workspace / "link").symlink_to(tmp_path / "data")
    async with seamkit.open(config | {"policy": {"allow": {"read": ["link"]}}}) as box:
        assert (await box.shell.run("cat link/file")).stdout == b"data"


async def test_a_config_in_the_workspace_is_read_only(workspace):
    (workspace / "seamkit.yaml").write_text("workspace: .")
    async with seamkit.open(workspace / "seamkit.yaml") as box:
        await assert_fails_with(box, "echo >>seamkit.yaml", EROFS)
    assert (workspace / "seamkit.yaml").read_text() == "workspace: ."


async def test_a_workspace_that_would_contain_its_copy_is_refused(config, workspace):
    class NestedLocal(Local):
        def _create_place(self, launch):
            return replace(super()._create_place(launch), scratch=f"{workspace}/state")

    with pytest.raises(ProviderError, match=r"provider\.mount"):
        await seamkit.start(config | {"provider": NestedLocal()})


@pytest.mark.parametrize("is_mounted", [False, True])
async def test_an_attached_sandbox_keeps_its_mode(config, workspace, is_mounted):
    box = await seamkit.start(config | {"provider": {"type": "local", "mount": is_mounted}})
    other_config = config | {"provider": {"type": "local", "mount": not is_mounted}}
    async with seamkit.open(other_config, attach=await box.detach()) as box:
        assert (await get_inode(box, ".") == workspace.stat().st_ino) == is_mounted
        await box.destroy()


async def test_shared_git_objects_are_read_only_and_survive_closing(box, tmp_path):
    objects = tmp_path.resolve() / "objects"
    objects.mkdir()
    (objects / "pack").write_text("pack")
    worker_client = box._deployment.worker_client
    mount_points = await share_git_objects(worker_client, [str(objects), f"{objects}/missing"])
    assert await share_git_objects(worker_client, [str(objects)]) == mount_points
    (mount_point,) = mount_points.values()
    assert (await box.shell.run(f"cat {mount_point}/pack")).stdout == b"pack"
    await assert_fails_with(box, f"rm {mount_point}/pack", EROFS)
    async with box.narrowed(Manifest(name="view", permissions=["shell.run"])) as view:
        await assert_fails_with(view, f"cat {mount_point}/pack", ENOENT)
    await box.aclose()
    assert (objects / "pack").read_text() == "pack"


@pytest.mark.parametrize("is_linked", [False, True])
async def test_a_subdirectory_gets_a_private_git_directory_and_no_siblings(
    config, tmp_path, is_linked
):
    root = tmp_path.resolve() / "repository"
    create_repository(root, "apps/web/file", "apps/other/file")
    if is_linked:
        run_git(root, "worktree", "add", "-q", root.with_name("linked"))
        root = root.with_name("linked")
    async with seamkit.open(config | {"workspace": str(root / "apps/web")}) as box:
        await assert_fails_with(box, "cat ../other/file", ENOENT)
        await run_successfully(box, f"touch {box.layout.git_directories[0]}/canary")
        assert await get_inode(box, "../../.git") != (root / ".git").stat().st_ino
    assert not list(tmp_path.rglob("canary"))


@pytest.fixture
def large_directory(workspace, monkeypatch):
    monkeypatch.setattr(large_directories, "MAX_COPIED_DIRECTORY_SIZE", 10_000)
    create_repository(workspace, "src/tracked")
    (workspace / "src/tracked").write_bytes(bytes(20_000))
    (workspace / "src/data").mkdir()
    (workspace / "src/data/large").write_bytes(bytes(20_000))
    return workspace / "src/data"


async def test_only_a_large_untracked_directory_is_mounted(config, workspace, large_directory):
    async with seamkit.open(config) as box:
        assert box.layout.mounted_paths == (str(large_directory),)
        assert await get_inode(box, "src/data") == large_directory.stat().st_ino
        assert await get_inode(box, "src") != (workspace / "src").stat().st_ino
        await run_successfully(box, "echo output >src/data/new")
        assert not (await box.sync()).received
    assert sorted(os.listdir(large_directory)) == ["large", "new"]


async def test_masks_apply_in_a_mounted_directory(config, large_directory):
    (large_directory / ".env").write_text("secret")
    async with seamkit.open(config) as box:
        (large_directory / ".env.local").write_text("secret")
        result = await box.shell.run("cat src/data/.env src/data/.env.local")
        assert result.stdout == b""
        assert result.stderr.count(b"Permission denied") == 2
    assert (large_directory / ".env.local").read_text() == "secret"


async def test_a_directory_stays_mounted_after_attaching(config, large_directory):
    (large_directory / ".env").write_text("secret")
    box = await seamkit.start(config)
    async with seamkit.open(config, attach=await box.detach()) as box:
        assert await get_inode(box, "src/data") == large_directory.stat().st_ino
        assert (await box.shell.run("cat src/data/.env")).stdout == b""
        await box.destroy()
    assert (large_directory / "large").stat().st_size == 20_000


async def test_a_directory_with_a_repository_is_not_mounted(config, large_directory):
    shutil.move(large_directory / "large", large_directory / "file")
    run_git(large_directory, "init", "-q")
    async with seamkit.open(config) as box:
        assert box.layout.mounted_paths == ()


def test_doctor_lists_the_mounted_directories(workspace):
    (workspace / "data").mkdir()
    with (workspace / "data/sparse").open("wb") as file:
        file.truncate(large_directories.MAX_COPIED_DIRECTORY_SIZE + 1)
    argv = [sys.executable, "-m", "seamkit", "doctor"]
    output = subprocess.run(argv, cwd=workspace, capture_output=True, text=True, check=True).stdout
    assert f"{workspace}/data" in output
    assert "undo does not cover" in output

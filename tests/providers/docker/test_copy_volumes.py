"""The private copy's volume, and its reuse as a cache."""

import subprocess

import pytest

import seamkit
from seamkit.providers.docker import copy_volumes
from seamkit.providers.docker.daemon import connect_daemon
from tests.targets.docker import list_copy_volumes


@pytest.fixture
def provider(docker_provider):
    return docker_provider


async def get_output(box, command):
    result = await box.shell.run(command)
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


def get_volume_name(docker_api, box):
    [summary] = docker_api.containers(filters={"name": box.id})
    return next(
        mount["Name"] for mount in summary["Mounts"] if mount["Destination"] == "/workspace"
    )


@pytest.mark.parametrize("fixture_name", ["docker_provider", "busybox_provider"])
async def test_the_copy_belongs_to_an_ordinary_user(request, fixture_name, workspace):
    (workspace / "a").write_text("text")
    config = {"workspace": str(workspace), "provider": request.getfixturevalue(fixture_name)}
    async with seamkit.open(config) as box:
        assert await get_output(box, "cp a b; pwd; id -u; stat -c %u a") == "/workspace\n1000\n1000"
    assert (workspace / "b").read_text() == "text"


async def test_a_reused_copy_is_reset_to_the_hosts_state(config, workspace, docker_api):
    (workspace / "kept").touch()
    async with seamkit.open(config) as box:
        volume_name = get_volume_name(docker_api, box)
        inode = await get_output(box, "touch removed .env; stat -c %i kept")
    (workspace / "removed").unlink()
    (workspace / "added").touch()
    async with seamkit.open(config) as box:
        assert get_volume_name(docker_api, box) == volume_name
        assert await get_output(box, "ls -A; stat -c %i kept") == f"added\nkept\n{inode}"


async def test_a_copy_is_not_shared_with_an_open_or_detached_sandbox(config, docker_api):
    first = await seamkit.start(config)
    volume_name = get_volume_name(docker_api, first)
    async with seamkit.open(config) as box:
        private_name = get_volume_name(docker_api, box)
    ref = await first.detach()
    async with seamkit.open(config) as box:
        assert volume_name not in (private_name, get_volume_name(docker_api, box))
    async with seamkit.open(config, attach=ref) as box:
        assert get_volume_name(docker_api, box) == volume_name
    await seamkit.destroy(config, ref)
    assert not docker_api.volumes({"name": private_name})["Volumes"]


async def test_other_deny_rules_get_another_volume_up_to_the_limit(
    config, docker_api, state_directory, monkeypatch
):
    for name in "ab":
        async with seamkit.open(config | {"policy": {"deny": {"read": [name]}}}):
            pass
    volumes = list_copy_volumes(docker_api, state_directory)
    assert len(volumes) == 2
    monkeypatch.setattr("docker.APIClient.volumes", lambda _, filters: {"Volumes": volumes})
    monkeypatch.setattr(copy_volumes, "MAX_UNUSED_VOLUMES", 1)
    with connect_daemon(seamkit.load_config(config).provider) as daemon:
        copy_volumes.remove_surplus_volumes(daemon)
    monkeypatch.undo()
    assert len(list_copy_volumes(docker_api, state_directory)) == 1


async def test_a_symlink_in_a_cached_copy_does_not_widen_a_grant(config, workspace):
    async with seamkit.open(config) as box:
        await get_output(box, "ln -s /var/tmp .env")
    config["policy"] = {"allow": {"write": [".", ".env/"]}}
    async with seamkit.open(config) as box:
        assert b"Permission denied" in (await box.shell.run("touch /var/tmp/canary")).stderr


async def test_a_subdirectory_of_a_repository_keeps_its_prefix(config, workspace):
    command = "git init -q && mkdir -p apps/web && touch apps/web/a && git add ."
    subprocess.run(command, shell=True, cwd=workspace, check=True)
    async with seamkit.open(config | {"workspace": str(workspace / "apps/web")}) as box:
        assert (await get_output(box, "cd /workspace && touch b && pwd -P")).endswith("/apps/web")
        await get_output(box, "touch ../../.git/canary")
    assert (workspace / "apps/web/b").exists()
    async with seamkit.open(config | {"workspace": str(workspace / "apps/web")}) as box:
        assert await get_output(box, "test ! -e ../../.git/canary && git ls-files") == "a"


async def test_an_image_volume_in_the_copy_is_empty_and_writable(derive_image, config, workspace):
    image = derive_image(
        "mkdir -p /workspace/a/b && touch /workspace/a/b/old", "VOLUME /workspace/a/b"
    )
    config["provider"] = config["provider"] | {"image": image.image}
    async with seamkit.open(config) as box:
        assert await get_output(box, "touch a/new a/b/new; ls a/b") == "new"
    assert (workspace / "a/b/new").exists()


async def test_a_mounted_sandbox_attaches_without_the_mount_setting(config, mounted_config):
    ref = await (await seamkit.start(mounted_config)).detach()
    async with seamkit.open(config, attach=ref) as box:
        assert "/workspace" in await get_output(box, "pwd")
    await seamkit.destroy(config, ref)

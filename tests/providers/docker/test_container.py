import os

import pytest

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.settings import Limits
from seamkit.providers.docker import Docker, resources


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_local_daemon_mounts_the_workspace(
    start_container, mounting_docker, workspace, anyio_backend
):
    container = await start_container(mounting_docker, workspace=workspace)
    await container.run_shell("echo hello > /workspace/a")
    assert (workspace / "a").read_text() == "hello\n"
    assert (container.link.place.directory, container.link.place.shared) == ("/workspace", True)


@pytest.mark.parametrize("has_workspace", [True, False])
async def test_a_container_has_only_loopback_and_minimal_capabilities(
    start_container, workspace, has_workspace
):
    container = await start_container(workspace=workspace if has_workspace else None)
    assert await container.run_shell("ls /sys/class/net") == "lo"
    assert "localhost" in await container.run_shell("getent hosts localhost")
    status = await container.run_shell("cat /proc/self/status")
    assert "CapEff:\t00000000000000eb" in status
    assert "NoNewPrivs:\t1" in status


async def test_closing_removes_all_resources(
    start_container, workspace, list_resources, state_directory
):
    container = await start_container(workspace=workspace)
    assert list_resources(container.launch.id)
    await container.close()
    assert list_resources(container.launch.id) == []
    assert list((state_directory / "docker/sockets").iterdir()) == []
    assert list(workspace.iterdir()) == []


async def test_limits_are_applied_to_the_container(start_container, docker_api):
    container = await start_container(limits=Limits(memory=1 << 28, cpus=1000, processes=50))
    [summary] = docker_api.containers(filters={"name": container.launch.id})
    host_config = docker_api.inspect_container(summary["Id"])["HostConfig"]
    assert (host_config["Memory"], host_config["MemorySwap"], host_config["PidsLimit"]) == (
        1 << 28,
        1 << 28,
        50,
    )
    assert host_config["NanoCpus"] == docker_api.info()["NCPU"] * 10**9
    assert {"memory", "cpus", "process-count"} <= container.link.place.enforces


async def test_the_clients_proxy_settings_are_not_inherited(start_container, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(
        '{"proxies": {"default": {"httpProxy": "http://u:pw@x"}}}'
    )
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert "pw@" not in await (await start_container()).run_shell("env")


async def test_a_linked_worktree_finds_its_repository(mounting_docker, start_container, tmp_path):
    git = f"git -C {tmp_path}/main -c user.name=a -c user.email=a@example.com"
    assert not os.system(
        f"git init -q {tmp_path}/main && {git} commit -qm first --allow-empty && "
        f"{git} worktree add -q ../linked"
    )
    container = await start_container(mounting_docker, workspace=tmp_path / "linked")
    assert await container.run_shell("git -C /workspace log --format=%s") == "first"


async def test_the_default_is_a_copy_in_a_volume(start_container, workspace, docker_api):
    container = await start_container(workspace=workspace)
    assert (container.link.place.copy_volume.path, container.link.place.shared) == (
        "/workspace",
        False,
    )
    [summary] = docker_api.containers(filters={"name": container.launch.id})
    assert {mount["Destination"]: mount["Type"] for mount in summary["Mounts"]}[
        "/workspace"
    ] == "volume"


async def test_diagnose_returns_stderr_after_the_link_ends(start_container):
    container = await start_container()
    await container.link.send(b"echo fatal error >&2; exit\n")
    assert await container.link.receive() == b""
    assert await container.link.diagnose() == "fatal error"


@pytest.mark.parametrize(
    ("gpus", "expected_fields"),
    [("all", {"Count": -1}), (2, {"Count": 2}), (("0", "3"), {"DeviceIDs": ["0", "3"]})],
)
def test_gpus_become_a_device_request(gpus, expected_fields):
    [request] = resources.build_gpu_config(Docker(gpus=gpus))["DeviceRequests"]
    assert request == {"Capabilities": [["gpu"]], **expected_fields}


@pytest.mark.parametrize("directory", ["", "/", "app", "/app/../etc", "//app"])
def test_directory_must_be_absolute_and_normalized(directory):
    with pytest.raises(ConfigError, match=r"provider\.directory"):
        Docker(directory=directory)

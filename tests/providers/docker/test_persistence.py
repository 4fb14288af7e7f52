import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from seamkit.capabilities.errors import ProviderError, SandboxLost
from seamkit.capabilities.settings import Limits
from seamkit.providers.docker import inventory, labels, persistence
from tests.support.waiting import wait_until


async def list_matching_sandboxes(container):
    return [
        entry for entry in await container.provider.sandboxes() if entry.id == container.launch.id
    ]


async def test_a_container_with_a_ttl_is_restarted(start_container, list_resources):
    container = await start_container(ttl=600)
    await container.run_shell("echo kept > /a")
    await container.link.aclose()
    await container.release(ttl=600)
    resources_before = list_resources(container.launch.id)
    await container.reconnect()
    assert await container.run_shell("cat /a") == "kept"
    assert list_resources(container.launch.id) == resources_before


async def test_a_container_without_a_ttl_can_be_kept_before_its_link_closes(
    start_container, derive_image
):
    container = await start_container(derive_image("true", "VOLUME /data", "ENV COLOUR=blue"))
    await container.run_shell("echo kept > /a; echo too > /data/b")
    assert [entry.attached for entry in await list_matching_sandboxes(container)] == [True]
    await container.release(ttl=600)
    await container.link.aclose()
    [sandbox_info] = await list_matching_sandboxes(container)
    assert not sandbox_info.attached
    assert sandbox_info.state == container.link.place.state
    assert sandbox_info.expires == pytest.approx(time.time() + 600, abs=60)
    await container.reconnect()
    assert await container.run_shell("cat /a /data/b; echo $COLOUR") == "kept\ntoo\nblue"


async def test_attaching_applies_the_current_limits_even_past_the_layer_limit(
    start_container, derive_image, docker_api, monkeypatch
):
    monkeypatch.setattr(persistence, "MAX_LAYERS", 1)
    busybox = replace(derive_image(), image="seamkit-test:busybox")
    container = await start_container(busybox, ttl=600)
    path = await container.run_shell("echo kept > /a; echo $PATH")
    await container.reconnect(limits=Limits(processes=40))
    assert await container.run_shell("cat /a; echo $PATH") == f"kept\n{path}"
    [summary] = docker_api.containers(all=True, filters={"name": container.launch.id})
    assert docker_api.inspect_container(summary)["HostConfig"]["PidsLimit"] == 40
    assert len(docker_api.inspect_image(summary["ImageID"])["RootFS"]["Layers"]) == 1


async def test_a_lost_container_is_replaced_only_if_its_files_are_on_the_host(
    start_container, mounting_docker, workspace, list_resources
):
    mounted = await start_container(mounting_docker, workspace=workspace)
    unmounted = await start_container()
    await mounted.run_shell("echo kept > /workspace/a")
    for container in (mounted, unmounted):
        await container.link.aclose()
    await wait_until(
        lambda: not list_resources(mounted.launch.id) and not list_resources(unmounted.launch.id)
    )
    await mounted.reconnect()
    assert await mounted.run_shell("cat /workspace/a") == "kept"
    with pytest.raises(SandboxLost):
        await unmounted.reconnect()


async def test_a_removed_sandbox_cannot_be_attached(start_container, workspace):
    container = await start_container(workspace=workspace, ttl=600)
    await container.close()
    with pytest.raises(SandboxLost):
        await container.reconnect(attaching=True)


async def test_a_sandbox_cannot_be_attached_with_another_workspace(
    start_container, mounting_docker, workspace, tmp_path
):
    container = await start_container(mounting_docker, workspace=workspace, ttl=600)
    with pytest.raises(ProviderError, match="another workspace"):
        await container.reconnect(workspace=tmp_path)


async def test_orphan_removal_affects_only_seamkit_resources_of_dead_clients(
    docker, docker_api, list_resources
):
    with subprocess.Popen([sys.executable, "-c", ""]) as exited_process:
        pass
    dead, alive, foreign = (os.urandom(8).hex() for _ in range(3))
    for sandbox_id, name, pid in [
        (dead, labels.generate_container_name(dead), exited_process.pid),
        (alive, labels.generate_container_name(alive), os.getpid()),
        (foreign, foreign, exited_process.pid),
    ]:
        container_labels = {
            labels.SANDBOX: sandbox_id,
            labels.CLIENT: f"{labels.get_machine_id()}:{pid}",
        }
        config = labels.build_container_config(
            docker.image, ["true"], {"AutoRemove": True}, container_labels
        )
        docker_api.create_container_from_config(config, name)
    docker_api.create_volume(f"seamkit-files-{dead}", labels={labels.SANDBOX: dead})
    await docker.sandboxes()
    resource_counts = [len(list_resources(sandbox_id)) for sandbox_id in (dead, alive, foreign)]
    for sandbox_id in (alive, foreign):
        docker_api.remove_container(
            docker_api.containers(all=True, filters={"name": sandbox_id})[0]
        )
    assert resource_counts == [0, 1, 1]


async def test_release_removes_sandboxes_expired_past_the_grace_period(
    start_container, list_resources, monkeypatch
):
    expired, kept, last = (
        await start_container(ttl=0.1),
        await start_container(ttl=600),
        await start_container(),
    )
    for container in (expired, kept):
        await container.release(container.launch.ttl)
    sandbox_ids = {entry.launch.id for entry in (expired, kept)}
    list_expired = inventory.list_expired_sandboxes
    monkeypatch.setattr(
        inventory, "list_expired_sandboxes", lambda daemon: sandbox_ids & set(list_expired(daemon))
    )
    monkeypatch.setattr(inventory, "EXPIRY_GRACE_PERIOD", -1)
    monkeypatch.setattr(persistence, "_next_collection_times", {})
    await last.close()
    assert not list_resources(expired.launch.id) and list_resources(kept.launch.id)

"""Preserve a sandbox's files beyond its container's lifetime, and remove them."""

import posixpath
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace

from anyio.from_thread import check_cancelled
from docker.errors import APIError, NotFound

from seamkit.capabilities.errors import SandboxInUse, SandboxLost
from seamkit.capabilities.provider import Launch
from seamkit.providers.docker import copy_volumes, direct_socket, inventory, labels
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.mounts import build_volume_mount
from seamkit.providers.docker.temporary_containers import POLL_INTERVAL, create_lock_container
from seamkit.providers.portable.protocol.messages.supervisor import TAKEOVER_TIMEOUT

MAX_LAYERS = 100
"""Docker's limit is about 125 layers. A snapshot of a deeper image is flattened."""

GARBAGE_COLLECTION_INTERVAL = 600

_next_collection_times: dict[str, float] = {}


def create_lost_error(daemon: Daemon, launch: Launch) -> SandboxLost:
    return SandboxLost(
        f"Sandbox {launch.id} has no container in Docker at {daemon.address}: it ended, expired or "
        "was removed, or it belongs to another daemon. Open a new sandbox; one with a ttl keeps "
        "its files when its link is lost."
    )


def collect_garbage(daemon: Daemon, launch: Launch) -> None:
    """Remove expired sandboxes and orphans, at most once per interval for each daemon."""
    if time.monotonic() > _next_collection_times.get(daemon.address, 0):
        _next_collection_times[daemon.address] = time.monotonic() + GARBAGE_COLLECTION_INTERVAL
        with suppress(APIError):
            for sandbox_id in inventory.list_expired_sandboxes(daemon):
                remove_sandbox(daemon, replace(launch, id=sandbox_id))
        inventory.remove_orphans(daemon)


def remove_sandbox(daemon: Daemon, launch: Launch) -> None:
    for summary in inventory.list_containers(daemon, launch.id):
        daemon.remove_container(summary["Id"])
    for tag in inventory.list_snapshot_tags(daemon, launch.id):
        with suppress(NotFound):
            daemon.api.remove_image(tag, noprune=True)
    for volume in inventory.list_volumes(daemon, launch.id):
        with suppress(NotFound):
            daemon.api.remove_volume(volume["Name"])
    direct_socket.remove_directory(launch)
    if launch.cache_key:
        copy_volumes.remove_surplus_volumes(daemon)


def keep_sandbox(daemon: Daemon, launch: Launch) -> None:
    """Keep the files for `launch.ttl` seconds.

    Labels are immutable, so a different ttl moves the files to a new, unstarted container.
    """
    if not (container := inventory.find_container(daemon, launch.id)):
        raise create_lost_error(daemon, launch)
    container_labels = container["Config"]["Labels"]
    if container_labels[labels.TTL] and float(container_labels[labels.TTL]) == launch.ttl:
        daemon.stop_container(container["Id"])
        return
    container_labels = container_labels | {labels.TTL: str(launch.ttl), labels.SPEC: ""}
    with lock_container(daemon, container), suspend_container(daemon, container):
        host_config = {"Mounts": get_volume_mounts(container)}
        config = labels.build_container_config(
            create_snapshot(daemon, container), ["unused"], host_config, container_labels
        )
        create_replacement(daemon, container, labels.generate_container_name(launch.id), config)
        if not container["HostConfig"]["AutoRemove"]:
            daemon.remove_container(container["Id"])


@contextmanager
def acquire_stopped_container(daemon: Daemon, launch: Launch) -> Iterator[Json]:
    """Wait until the sandbox's container has stopped, and yield it with its lock held."""
    deadline = time.monotonic() + TAKEOVER_TIMEOUT
    while container := inventory.find_container(daemon, launch.id):
        if inventory.is_expired(container):
            break
        if not container["State"]["Running"]:
            with lock_container(daemon, container):
                container = inventory.find_container(daemon, launch.id)
                if container and not container["State"]["Running"]:
                    yield container
                    return
        if time.monotonic() > deadline:
            raise SandboxInUse(f"Sandbox {launch.id} is in use elsewhere. Close it there first.")
        check_cancelled()
        time.sleep(POLL_INTERVAL)
    raise create_lost_error(daemon, launch)


def lock_container(daemon: Daemon, container: Json) -> AbstractContextManager[object]:
    """Return the lock that excludes other clients while a container with a ttl is restarted."""
    if container["HostConfig"]["AutoRemove"]:
        return nullcontext()
    name = f"seamkit-{container['Config']['Labels'][labels.SANDBOX]}-turn"
    return create_lock_container(
        daemon, labels.build_container_config(container["Image"], ["unused"], {}), name
    )


@contextmanager
def suspend_container(daemon: Daemon, container: Json) -> Iterator[None]:
    """Stop the container. If stopping would remove it, pause it for the block instead."""
    if not container["HostConfig"]["AutoRemove"]:
        daemon.stop_container(container["Id"])
        yield
        return
    if not container["State"]["Paused"]:
        daemon.api.pause(container["Id"])
    try:
        yield
    finally:
        with suppress(APIError):
            daemon.api.unpause(container["Id"])


def create_snapshot(daemon: Daemon, container: Json) -> str:
    """Return an image of the container's files, excluding its mounts."""
    if container["State"]["Status"] == "created":
        return str(container["Image"])
    tag = f"{container['Config']['Labels'][labels.SANDBOX]}-{time.time_ns()}"
    if len(daemon.inspect_image(container["Image"])["RootFS"]["Layers"]) < MAX_LAYERS:
        daemon.api.commit(container["Id"], labels.FILES_REPOSITORY, tag, pause=False)
    else:
        archive = daemon.api.export(container["Id"])
        daemon.api.import_image_from_data(archive, labels.FILES_REPOSITORY, tag)
    return f"{labels.FILES_REPOSITORY}:{tag}"


def build_image_volume_mounts(image: Json, launch: Launch) -> list[Json]:
    """Return labeled anonymous volumes for the image's VOLUMEs, removed with their container."""
    options = {"VolumeOptions": {"Labels": {labels.SANDBOX: launch.id}}}
    return [
        build_volume_mount("", posixpath.normpath("/" + path.lstrip("/"))) | options
        for path in image["Config"].get("Volumes") or ()
    ]


def get_volume_mounts(container: Json) -> list[Json]:
    """Return the volumes, which snapshots omit. Docker keeps those that a replacement mounts."""
    return [
        build_volume_mount(mount["Name"], mount["Destination"], read_only=not mount["RW"])
        | {"VolumeOptions": {"NoCopy": True}}
        for mount in sorted(container["Mounts"], key=lambda mount: mount["Destination"])
        if mount["Type"] == "volume"
    ]


def create_replacement(daemon: Daemon, container: Json, name: str, config: Json) -> str:
    """Create a container with the environment of `container`, which a flattened image lacks."""
    return daemon.create_container(name, config | {"Env": container["Config"].get("Env")})

"""The volume that holds a workspace's private copy, which later sandboxes reuse as a cache.

A volume is in use while any container mounts it. A sandbox with unsynced work keeps its stopped
container, so its volume is neither reused nor collected.
"""

import time
from contextlib import suppress

from docker.errors import APIError

from seamkit.capabilities.provider import Launch
from seamkit.providers.docker import labels
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.inventory import parse_timestamp
from seamkit.providers.docker.mounts import build_volume_mount
from seamkit.providers.portable.paths import is_within

NAME_PREFIX = "seamkit-copy-"
MAX_UNUSED_VOLUMES = 8
MAX_VOLUME_AGE = 7 * 24 * 3600
"""Seconds since its creation after which an unused volume is removed."""


def clear_nested_volumes(volumes: list[Json], target: str) -> list[Json]:
    """Return the image's `volumes`, with those in the copy at `target` left empty."""
    return [
        volume | {"VolumeOptions": volume["VolumeOptions"] | {"NoCopy": True}}
        if is_within(volume["Target"], target)
        else volume
        for volume in volumes
    ]


def build_private_mount(launch: Launch, target: str) -> Json:
    """Return the mount of an empty volume that is removed with the sandbox."""
    options = {"NoCopy": True, "Labels": {labels.SANDBOX: launch.id}}
    return build_volume_mount("", target) | {"VolumeOptions": options}


def build_cached_mount(launch: Launch, target: str, user: str) -> Json:
    """Return the mount of the cache volume. Docker creates it with the container if needed."""
    host_id = labels.get_host_id(launch.state_directory)
    key = [host_id, launch.cache_key, launch.disposable, target, user]
    name = NAME_PREFIX + labels.compute_digest(key)
    options = {"NoCopy": True, "Labels": {labels.COPY: host_id}}
    return build_volume_mount(name, target) | {"VolumeOptions": options}


def count_containers(daemon: Daemon, volume_name: str) -> int:
    """Return the number of containers, running or not, that mount the volume."""
    return len(daemon.api.containers(all=True, quiet=True, filters={"volume": volume_name}))


def remove_surplus_volumes(daemon: Daemon) -> None:
    """Remove the unused volumes past `MAX_VOLUME_AGE`, and the oldest past `MAX_UNUSED_VOLUMES`."""
    volumes = daemon.api.volumes({"label": labels.COPY, "dangling": True})["Volumes"] or []
    creation_times = {volume["Name"]: parse_timestamp(volume["CreatedAt"]) for volume in volumes}
    for index, name in enumerate(sorted(creation_times, key=lambda name: -creation_times[name])):
        if index >= MAX_UNUSED_VOLUMES or time.time() - creation_times[name] > MAX_VOLUME_AGE:
            with suppress(APIError):  # Docker refuses if a container has mounted it since.
                daemon.api.remove_volume(name)

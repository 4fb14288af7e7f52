"""List seamkit's resources in a daemon, and remove those that killed clients left behind."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

from docker.errors import APIError, NotFound

from seamkit.capabilities.provider import Remains
from seamkit.providers.docker import labels
from seamkit.providers.docker.daemon import Daemon, Json

ABANDONMENT_TIMEOUT = 3600
"""Seconds after which an idle container without a ttl is removed, whatever its client's state."""

EXPIRY_GRACE_PERIOD = 300


def list_containers(daemon: Daemon, sandbox_id: str | None = None) -> list[Json]:
    """Return summaries, newest first. Names are checked too, as derived images inherit labels."""
    return [
        summary
        for summary in daemon.api.containers(all=True, filters=_build_label_filter(sandbox_id))
        if any(name.startswith("/seamkit-") for name in summary["Names"] or ())
    ]


def list_volumes(daemon: Daemon, sandbox_id: str | None = None) -> list[Json]:
    return daemon.api.volumes(_build_label_filter(sandbox_id))["Volumes"] or []


def _build_label_filter(sandbox_id: str | None) -> Json:
    return {"label": labels.SANDBOX if sandbox_id is None else f"{labels.SANDBOX}={sandbox_id}"}


def find_container(daemon: Daemon, sandbox_id: str) -> Json | None:
    """Return the container that holds the sandbox's files."""
    for summary in list_containers(daemon, sandbox_id):
        with suppress(NotFound):
            container: Json = daemon.api.inspect_container(summary["Id"])
            awaits_removal = (
                container["HostConfig"]["AutoRemove"] and not container["State"]["Running"]
            )
            if not awaits_removal and container["State"]["Status"] not in ("removing", "dead"):
                return container
    return None


def list_snapshot_tags(daemon: Daemon, sandbox_id: str = "*") -> list[str]:
    """Return the tags of the snapshot images, children before their parents."""
    images = daemon.api.images(f"{labels.FILES_REPOSITORY}:{sandbox_id}-*")
    tags = [tag for image in images for tag in image["RepoTags"] or ()]
    return sorted((tag for tag in tags if tag.startswith(labels.FILES_REPOSITORY)), reverse=True)


def list_sandboxes(daemon: Daemon) -> list[Remains]:
    remove_orphans(daemon)
    sandbox_ids = {summary["Labels"][labels.SANDBOX] for summary in list_containers(daemon)} - {""}
    return [
        _describe_sandbox(container)
        for name in sorted(sandbox_ids)
        if (container := find_container(daemon, name))
    ]


def _describe_sandbox(container: Json) -> Remains:
    container_labels, is_attached = container["Config"]["Labels"], container["State"]["Running"]
    expires = None
    if container_labels[labels.TTL] and not is_attached:
        idle_since = max(
            parse_timestamp(container["Created"]), parse_timestamp(container["State"]["FinishedAt"])
        )
        expires = idle_since + float(container_labels[labels.TTL])
    return Remains(
        container_labels[labels.SANDBOX],
        json.loads(container_labels[labels.STATE]),
        is_attached,
        expires,
    )


def is_expired(container: Json, grace_period: float = 0) -> bool:
    expires = _describe_sandbox(container).expires
    return expires is not None and expires + grace_period < time.time()


def list_expired_sandboxes(daemon: Daemon) -> list[str]:
    """Return the ids past the grace period. A short ttl can elapse before a container starts."""
    candidate_ids = {
        summary["Labels"][labels.SANDBOX]
        for summary in list_containers(daemon)
        if (ttl := summary["Labels"].get(labels.TTL))
        and summary["Created"] + float(ttl) < time.time()
    }
    return [
        sandbox_id
        for sandbox_id in candidate_ids - {""}
        if (container := find_container(daemon, sandbox_id))
        and is_expired(container, EXPIRY_GRACE_PERIOD)
    ]


def parse_timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def remove_orphans(daemon: Daemon) -> None:
    """Remove abandoned containers without a ttl, and images and volumes without a container."""
    tags = list_snapshot_tags(daemon)
    volumes = list_volumes(daemon)
    live_sandbox_ids = set()
    # Listed last: a container precedes its images and volume.
    for summary in list_containers(daemon):
        if _is_abandoned(summary):
            with suppress(APIError):
                daemon.remove_container(summary["Id"])
        else:
            live_sandbox_ids.add(summary["Labels"][labels.SANDBOX])
    for tag in tags:
        if tag.partition(":")[2].rpartition("-")[0] not in live_sandbox_ids:
            with suppress(APIError):
                daemon.api.remove_image(tag, noprune=True)
    for volume in volumes:
        if volume["Labels"][labels.SANDBOX] not in live_sandbox_ids:
            with suppress(APIError):
                daemon.api.remove_volume(volume["Name"])


def _is_abandoned(summary: Json) -> bool:
    container_labels = summary["Labels"]
    if container_labels.get(labels.TTL):
        return False
    if container_labels[labels.SANDBOX] and summary["State"] == "running":
        return False  # Its worker exits when the link closes.
    is_idle = summary["State"] in ("created", "exited")
    return is_client_dead(container_labels) or (
        is_idle and time.time() - summary["Created"] > ABANDONMENT_TIMEOUT
    )


def is_client_dead(container_labels: Mapping[str, str]) -> bool:
    """Return whether the creating process has exited. On another machine, assume it has not."""
    machine_id, _, pid = container_labels.get(labels.CLIENT, "").rpartition(":")
    if machine_id != labels.get_machine_id():
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False

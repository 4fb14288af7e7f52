"""Cache volumes, which are populated once and shared by sandboxes."""

import io
import tarfile
from collections.abc import Callable
from typing import IO

from seamkit.providers.docker import labels
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.mounts import build_volume_mount
from seamkit.providers.docker.temporary_containers import create_lock_container

COMPLETION_MARKER = ".complete"


def ensure_cache_volume(
    daemon: Daemon, name: str, image: str, open_archive: Callable[[], IO[bytes]]
) -> Json:
    """Return the volume `name`, populated from a tar archive if it is new or incomplete.

    `image` can be any image, because its container is never started.
    """
    options = {"VolumeOptions": {"Labels": {labels.CACHE: "1"}}}
    mount = build_volume_mount(name, "/.seamkit") | options
    config = labels.build_container_config(image, ["unused"], {"Mounts": [mount]})
    with create_lock_container(daemon, config, name) as container_id:
        if not daemon.stat_path(container_id, f"/.seamkit/{COMPLETION_MARKER}"):
            with open_archive() as archive:
                daemon.api.put_archive(container_id, "/.seamkit", archive)
            with pack_empty_entries(tarfile.TarInfo(COMPLETION_MARKER)) as archive:
                daemon.api.put_archive(container_id, "/.seamkit", archive)
        return daemon.api.inspect_volume(name)


def pack_empty_entries(*entries: tarfile.TarInfo) -> IO[bytes]:
    """Return a tar archive of `entries`, none of which has content."""
    return io.BytesIO(b"".join(entry.tobuf() for entry in entries) + bytes(2 * tarfile.BLOCKSIZE))

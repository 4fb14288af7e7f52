"""Mounts that protect the host's directories where Landlock cannot.

Landlock lets a process change the mode and timestamps of any file that it can see and, before ABI
version 9, connect to any Unix socket. In each `directories` parameter, the workspace comes first.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from seamkit.capabilities.grant import Mask
from seamkit.providers.docker.daemon import Json
from seamkit.providers.docker.mounted_directories import HostDirectory
from seamkit.providers.docker.mounts import build_bind_mount
from seamkit.providers.portable.granted_paths import create_if_missing, looks_like_file
from seamkit.providers.portable.paths import is_within, is_within_any
from seamkit.providers.portable.unix_sockets import SOCKET_TABLE_PATH, parse_bound_paths


def find_socket_masks(
    directories: Sequence[HostDirectory], writable_paths: Sequence[str] | None
) -> Iterator[Mask]:
    """Yield a mask for each bound host socket in `directories` that `allow.write` does not name."""
    allowed_paths = {
        posixpath.normpath(posixpath.join(directories[0].target, path))
        for path in writable_paths or ()
    }
    with suppress(OSError):
        for bound_path in sorted(parse_bound_paths(Path(SOCKET_TABLE_PATH).read_bytes())):
            real_path = os.path.realpath(os.fsdecode(bound_path))
            for directory in directories:
                if is_within(real_path, directory.source):
                    path = directory.get_container_path(real_path)
                    if path not in allowed_paths and Path(real_path).is_socket():
                        yield Mask(path, "hidden", False)


def create_volume_directories(workspace: HostDirectory, volume_paths: Sequence[str]) -> list[str]:
    """Create the host's directory for each VOLUME below the workspace, and return their paths."""
    paths = [path for path in volume_paths if path.startswith(f"{workspace.target}/")]
    for path in paths:
        _prepare_mount_point(workspace, f"{path}/")
    return paths


def create_volume_pins(workspace: HostDirectory, volume_paths: Sequence[str]) -> list[Mask]:
    """Return a pin to override each VOLUME in the workspace, which would divert writes from it."""
    paths = create_volume_directories(workspace, volume_paths)
    return [Mask(path, "pinned", True) for path in paths]


def restrict_writes(
    mounts: list[Json], workspace: HostDirectory, writable_paths: Sequence[str] | None
) -> list[Json]:
    """Return the directory and mask `mounts`, read-only outside `writable_paths` if that is set."""
    if writable_paths is None:
        return mounts
    paths = [
        _prepare_mount_point(workspace, path) for path in writable_paths if not path.startswith("~")
    ]
    if is_within_any(workspace.target, (path.rstrip("/") for path in paths)):
        return mounts
    read_only_targets = [mount["Target"] for mount in mounts if mount["ReadOnly"]]
    writable_mounts = [
        build_bind_mount(source.path, path)
        for path in paths
        if is_within(path, workspace.target) and not is_within_any(path, read_only_targets)
        if (source := workspace.find_source(path))
    ]
    return writable_mounts + [
        mount if is_within_any(mount["Target"], paths) else mount | {"ReadOnly": True}
        for mount in mounts
    ]


def _prepare_mount_point(workspace: HostDirectory, configured_path: str) -> str:
    """Return the real path in the container. Create it if needed, because the worker cannot."""
    path = posixpath.normpath(posixpath.join(workspace.target, configured_path))
    if not is_within(path, workspace.target):
        return path
    real_path = os.path.realpath(workspace.source + path[len(workspace.target) :])
    if not is_within(real_path, workspace.source):
        return real_path
    workspace_stat = os.stat(workspace.source)
    owner = workspace_stat.st_uid, workspace_stat.st_gid
    with suppress(OSError):
        create_if_missing(real_path, owner, is_file=looks_like_file(configured_path))
    return workspace.get_container_path(real_path)

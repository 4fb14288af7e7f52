"""Entries of a container's `HostConfig.Mounts`."""

from seamkit.providers.docker.daemon import Json


def build_bind_mount(source: object, target: str, *, read_only: bool = False) -> Json:
    return {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": read_only}


def build_volume_mount(name: str, target: str, *, read_only: bool = False) -> Json:
    return {"Type": "volume", "Source": name, "Target": target, "ReadOnly": read_only}

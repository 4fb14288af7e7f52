"""The labels and names of seamkit's Docker resources, and the base config of its containers.

Labels and names are stored formats: detached sandboxes are found by them.
"""

import hashlib
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

SANDBOX = "seamkit.sandbox"
"""The sandbox's id. Empty on a temporary container."""
CLIENT = "seamkit.client"
TTL = "seamkit.ttl"
SPEC = "seamkit.spec"
"""A digest of the settings, to decide whether a stopped container can be restarted as it is."""
ORIGIN = "seamkit.origin"
STATE = "seamkit.state"
CACHE = "seamkit.cache"
"""On an image or a volume that sandboxes share, and that is re-created if it is removed."""
COPY = "seamkit.copy"
"""On the volume of a cached workspace copy: the `get_host_id` of its creator."""

FILES_REPOSITORY = "seamkit-files"


def compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def get_machine_id() -> str:
    """Return the hostname and PID namespace in which this process's PID is valid."""
    namespace = os.stat("/proc/self/ns/pid").st_ino if sys.platform == "linux" else ""
    return f"{socket.gethostname()}/{namespace}"


def generate_container_name(sandbox_id: str = "temporary") -> str:
    return f"seamkit-{sandbox_id}-{os.urandom(4).hex()}"


def get_host_id(state_directory: Path) -> str:
    """Return a digest that distinguishes the users and machines that share a daemon."""
    return compute_digest([socket.gethostname(), str(state_directory)])


def build_container_config(
    image: str, argv: list[str], host_config: dict[str, Any], labels: dict[str, str] | None = None
) -> dict[str, Any]:
    """Return a config that runs `argv` as root, with no network unless `host_config` sets one."""
    return {
        "Image": image,
        "Entrypoint": argv,
        "Cmd": [],
        "User": "0:0",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        # The daemon closes stdin when the client disconnects, even if it is killed.
        "OpenStdin": True,
        "StdinOnce": True,
        "Labels": {
            SANDBOX: "",
            TTL: "",
            CLIENT: f"{get_machine_id()}:{os.getpid()}",
            **(labels or {}),
        },
        # A log driver would write the worker's entire output to the daemon's disk.
        "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}, **host_config},
    }

"""The `HostConfig` entries for a container's capabilities, limits and GPUs."""

from typing import NamedTuple

from seamkit.capabilities.settings import Limits, Protection
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.settings import DockerSettings

WORKER_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETUID", "SETGID"]
"""Required to run compartments as another user and to kill them. Compartments drop them all."""


def build_privilege_config(*, disposable: bool) -> Json:
    capabilities = {} if disposable else {"CapDrop": ["ALL"], "CapAdd": WORKER_CAPABILITIES}
    return {"SecurityOpt": ["no-new-privileges"], **capabilities}


class LimitConfig(NamedTuple):
    host_config: Json
    protections: set[Protection]


def build_limit_config(daemon: Daemon, limits: Limits) -> LimitConfig:
    """Configure the `limits` that the daemon supports. It would drop others with a warning."""
    if limits.memory is limits.cpus is limits.processes is None:
        return LimitConfig({}, set())
    info = daemon.api.info()
    host_config: Json = {}
    enforced_limits: set[Protection] = set()
    if limits.memory and info.get("MemoryLimit"):
        host_config |= {"Memory": limits.memory, "MemorySwap": limits.memory}
        enforced_limits.add("memory")
    if limits.cpus and info.get("CpuCfsQuota"):
        host_config["NanoCpus"] = int(min(limits.cpus, info["NCPU"]) * 1e9)
        enforced_limits.add("cpus")
    if limits.processes and info.get("PidsLimit"):
        host_config["PidsLimit"] = limits.processes
        enforced_limits.add("process-count")
    return LimitConfig(host_config, enforced_limits)


def build_gpu_config(settings: DockerSettings) -> Json:
    if not (gpus := settings.gpus):
        return {}
    request: Json = {"Capabilities": [["gpu"]]}
    if isinstance(gpus, str | int):
        request["Count"] = -1 if gpus == "all" else gpus
    else:
        request["DeviceIDs"] = list(gpus)
    return {"DeviceRequests": [request]}

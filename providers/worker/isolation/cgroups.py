"""Limits on memory, CPUs and processes, as cgroups that all compartments of a sandbox join."""

from __future__ import annotations

import contextlib
import os

from seamkit.providers.portable.protocol.messages.supervisor import LimitsMessage

CGROUP_ROOT = "/sys/fs/cgroup"
CPU_PERIOD_US = 100_000
MIN_CPU_QUOTA_US = 1000
SWAP_SETTINGS = ("memory.swap.max", "memory.memsw.limit_in_bytes")
"""These files exist only if the kernel accounts for swap."""


class Cgroups:
    def __init__(self, name: str, limits: LimitsMessage, provider_enforces: set[str]) -> None:
        """Create a cgroup called `name` for each limit that the provider does not enforce."""
        self.enforced: set[str] = set()
        self._created_directories: set[str] = set()
        self._configured_directories: set[str] = set()
        for rule, controller, limit in (
            ("memory", "memory", limits.get("memory")),
            ("cpus", "cpu", limits.get("cpus")),
            ("process-count", "pids", limits.get("processes")),
        ):
            if limit and rule not in provider_enforces:
                # After a failure the rule is not in `enforced`, which the host checks.
                with contextlib.suppress(OSError, KeyError):
                    self._create_cgroup(name, controller, limit)
                    self.enforced.add(rule)

    def add_current_process(self) -> None:
        for directory in self._configured_directories:
            _write_setting(directory + "/cgroup.procs", 0)

    def remove(self) -> None:
        for directory in self._created_directories:
            with contextlib.suppress(OSError):
                os.rmdir(directory)

    def _create_cgroup(self, name: str, controller: str, limit: float) -> None:
        current_cgroups = _read_current_cgroups()
        is_v2 = controller not in current_cgroups
        if is_v2:  # A v2 cgroup with processes cannot have limited children, so create a sibling.
            parent = CGROUP_ROOT + os.path.dirname(current_cgroups[""])
        else:
            parent = f"{CGROUP_ROOT}/{controller}{current_cgroups[controller]}"
        if not os.access(parent + "/cgroup.procs", os.W_OK):
            raise PermissionError
        directory = os.path.join(parent, name)
        os.makedirs(directory, exist_ok=True)
        self._created_directories.add(directory)
        for setting, value in _build_settings(controller, limit, is_v2).items():
            if setting not in SWAP_SETTINGS or os.path.exists(f"{directory}/{setting}"):
                _write_setting(f"{directory}/{setting}", value)
        self._configured_directories.add(directory)


def _read_current_cgroups() -> dict[str, str]:
    """Return this process's cgroup path by controller. The v2 hierarchy has the key ""."""
    with open("/proc/self/cgroup") as file:
        rows = [line.rstrip("\n").split(":", 2) for line in file]
    return {name: path for _, controllers, path in rows for name in controllers.split(",")}


def _build_settings(controller: str, limit: float, is_v2: bool) -> dict[str, object]:
    if controller == "pids":
        return {"pids.max": limit}
    if controller == "cpu":
        quota = max(MIN_CPU_QUOTA_US, int(limit * CPU_PERIOD_US))
        if is_v2:
            return {"cpu.max": f"{quota} {CPU_PERIOD_US}"}
        return {"cpu.cfs_period_us": CPU_PERIOD_US, "cpu.cfs_quota_us": quota}
    if is_v2:
        return {"memory.max": limit, "memory.swap.max": 0}
    return {"memory.limit_in_bytes": limit, "memory.memsw.limit_in_bytes": limit}


def _write_setting(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)

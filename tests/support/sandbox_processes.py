"""Finds a sandbox's processes and files from the host. Every test target is on this machine."""

import os
from contextlib import suppress
from pathlib import Path

from seamkit.providers.worker.state_directory import DIRECTORY_PREFIX, find_temporary_directory


def create_sleep_command():
    """Return a `sleep` command line that no other process has."""
    return f"sleep 600.{int.from_bytes(os.urandom(6))}"


def find_pids(command):
    """Return the pids of the processes whose command line is `command`."""
    expected_cmdline = command.replace(" ", "\0").encode() + b"\0"
    pids = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if Path(f"/proc/{name}/cmdline").read_bytes() == expected_cmdline:
                pids.append(int(name))
    return pids


class SleepCommand:
    """A unique, long-running command line."""

    def __init__(self):
        self.command = create_sleep_command()

    def is_running(self):
        return bool(find_pids(self.command))

    def has_exited(self):
        return not self.is_running()


def is_alive(pid):
    try:
        return _read_stat_fields(pid)[0] != "Z"
    except OSError:
        return False


def find_pids_by_role(command):
    """Return the pid of `command`, and those of the worker processes that are its ancestors."""
    (pid,) = find_pids(command)
    pids = {"command": pid}
    for role in ("executor", "compartment", "supervisor"):
        pid = pids[role] = int(_read_stat_fields(pid)[1])
        assert Path(f"/proc/{pid}/comm").read_text() == "seamkit\n"
    return pids


def get_worker_state_directory(sandbox_id):
    return Path(find_temporary_directory(), DIRECTORY_PREFIX + sandbox_id)


def _read_stat_fields(pid):
    """Return the fields of /proc/`pid`/stat that follow the name: state, parent pid and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

"""Provider configs for the targets of `scripts/services`, and resource counts from /proc.

Those targets are on this machine, so both ends can be inspected. The worker is not dumpable,
so inspecting it needs root.
"""

import getpass
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio


class Usage(NamedTuple):
    mib: float
    descriptors: int
    threads: int
    processes: int

    def __str__(self):
        return "{:6.1f} MiB {:3} fds {:2} threads {:2} processes".format(*self)


def get_provider_config(name):
    if os.geteuid():
        sys.exit("Run this as root: only root can read the worker's entries in /proc.")
    if name == "local":
        return {"type": "local"}
    if "SEAMKIT_TEST_SERVICES" not in os.environ:
        sys.exit("Set SEAMKIT_TEST_SERVICES to the directory of `scripts/services start`.")
    services = Path(os.environ["SEAMKIT_TEST_SERVICES"])
    if name == "docker":
        host = f"unix://{services}/docker.sock"
        return {"type": "docker", "host": host, "image": "seamkit-test:python", "pull": "never"}
    return {
        "type": "ssh",
        "host": "127.0.0.1",
        "port": int((services / "ssh/port").read_text()),
        "user": getpass.getuser(),
        "key_file": str(services / "ssh/client_key"),
        "known_hosts": str(services / "ssh/known_hosts"),
        "config_file": os.devnull,
    }


def read_proc_field(pid, file, key):
    return int(re.search(rf"^{key}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)[1])


def list_children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def list_process_tree(pid):
    with suppress(OSError):
        return [
            pid,
            *(
                descendant
                for child in list_children(pid)
                for descendant in list_process_tree(child)
            ),
        ]
    return []


def get_worker_usage(supervisor_pid):
    """Memory is proportional: a page that forks share counts once among them."""
    rows = [(0, 0, 0, 0)]
    for pid in list_process_tree(supervisor_pid):
        with suppress(OSError, TypeError):
            rows.append(
                (
                    read_proc_field(pid, "smaps_rollup", "Pss") / 1024,
                    *_count_descriptors_and_threads(pid),
                    1,
                )
            )
    return Usage(*map(sum, zip(*rows, strict=True)))


def get_client_usage():
    pid = os.getpid()
    return Usage(
        read_proc_field(pid, "status", "VmRSS") / 1024,
        *_count_descriptors_and_threads(pid),
        1 + len(list_children(pid)),
    )


def _count_descriptors_and_threads(pid):
    return len(os.listdir(f"/proc/{pid}/fd")), read_proc_field(pid, "status", "Threads")


async def find_supervisor_pid(box):
    """A command's ancestors are its executor, its compartment and then the supervisor."""
    argv = ["sleep", f"60.{int.from_bytes(os.urandom(6))}"]
    async with await box.subprocess.spawn(argv):
        while not (pid := _find_process("\0".join(argv).encode() + b"\0")):
            await anyio.sleep(0.01)
        for _ in range(3):
            pid = read_proc_field(pid, "status", "PPid")
    return pid


def _find_process(command_line):
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if Path(f"/proc/{name}/cmdline").read_bytes() == command_line:
                return int(name)
    return None


def exit_with_result(failures):
    print("\n".join(f"FAILED: {failure}" for failure in failures) or "passed")
    sys.exit(bool(failures))

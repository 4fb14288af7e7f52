"""Forking, reaping and killing the worker's descendants."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time

from seamkit.providers.worker import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Container

IS_LINUX = sys.platform == "linux"
PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 4, 15, 36


def run_in_child(function: Callable[[], object]) -> int:
    """Run `function` in a child process, which then exits, and return the child's pid."""
    pid = os.fork()
    if pid:
        return pid
    try:
        function()
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    finally:
        os._exit(0)


class ForkedChildren:
    """The forks that serve calls. A command that kills or stops one must not escape supervision."""

    def __init__(self) -> None:
        self._pids: set[int] = set()

    def start_child(self, function: Callable[[], object]) -> None:
        self._pids.add(run_in_child(function))

    def handle_sigchld(self) -> None:
        """Reap the forks that have exited, and kill the orphans of any that was killed."""
        wait_statuses, _ = reap_children(resume_stopped=True)
        if any(wait_statuses.get(pid) for pid in self._pids):
            wait_statuses.update(kill_descendants(excluded_pids=self._pids - set(wait_statuses)))
        self._pids -= set(wait_statuses)

    def kill_all(self, grace_period: float) -> None:
        """Kill all descendants. Call after closing the forks' connections.

        A fork that is writing a file has `grace_period` seconds to finish or roll back.
        """
        deadline = time.monotonic() + grace_period
        while reap_children(resume_stopped=True)[1] and time.monotonic() < deadline:
            time.sleep(0.0005)
        kill_descendants()
        self._pids.clear()


def close_fds_except(*retained_fds: int) -> None:
    """Close every descriptor above 2 that is not in `retained_fds`."""
    signal.set_wakeup_fd(-1)
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd not in retained_fds:
            with contextlib.suppress(OSError):
                os.close(fd)


def become_subreaper() -> None:
    """Become a subreaper, so that no descendant escapes through `setsid` or a double fork."""
    if IS_LINUX:
        syscalls.prctl(PR_SET_CHILD_SUBREAPER, 1)


def disable_tracing() -> None:
    """Stop other processes of the same user from tracing this one or opening its descriptors."""
    if IS_LINUX:
        syscalls.prctl(PR_SET_DUMPABLE, 0)


def set_process_name(name: bytes) -> None:
    """Set the name that `ps` shows, so that an agent's `pkill python` does not match the worker.

    This also erases the inherited environment from /proc/PID/environ.
    """
    if not IS_LINUX:
        return
    syscalls.prctl(PR_SET_NAME, name)
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    arg_start, _, _, env_end = map(int, fields[45:49])
    if arg_start:
        ctypes.memset(arg_start, 0, env_end - arg_start)
        ctypes.memmove(arg_start, name, len(name))


def create_signal_pipe(*signal_numbers: int) -> int:
    """Return a pipe that receives one byte, the signal's number, for each of these signals."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda *_: None)
    return reader


def reap_children(*, resume_stopped: bool = False) -> tuple[dict[int, int], bool]:
    """Return the wait status of each child that has exited, and whether any child remains."""
    wait_statuses: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG | (os.WUNTRACED if resume_stopped else 0))
        except ChildProcessError:
            return wait_statuses, False
        if not pid:
            return wait_statuses, True
        if os.WIFSTOPPED(status):
            os.kill(pid, signal.SIGCONT)
        else:
            wait_statuses[pid] = status


def kill_descendants(excluded_pids: Container[int] = ()) -> dict[int, int]:
    """Kill all descendants, and return their wait statuses by pid.

    Parents die before their children, so that none can react to a child's exit.
    """
    wait_statuses, has_children = reap_children()
    while has_children:
        killed_pids = []
        for pid in [pid for pid in _list_child_pids() if pid not in excluded_pids]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                killed_pids.append(pid)
        for pid in killed_pids:
            wait_statuses[pid] = os.waitpid(pid, 0)[1]
        new_statuses, has_children = reap_children()
        wait_statuses.update(new_statuses)
        if not killed_pids and not new_statuses:
            break
    return wait_statuses


def _list_child_pids() -> list[int]:
    current_pid = os.getpid()
    try:
        with open(f"/proc/self/task/{current_pid}/children") as file:
            return [int(pid) for pid in file.read().split()]
    except OSError:  # That file requires CONFIG_PROC_CHILDREN.
        names = os.listdir("/proc") if IS_LINUX else []
        return [
            int(name) for name in names if name.isdigit() and _get_parent_pid(name) == current_pid
        ]


def _get_parent_pid(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None

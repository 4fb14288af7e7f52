"""A child process, and the pipes or the PTY that connect it to the executor."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
import termios

from seamkit.providers.portable.protocol.messages.commands import (
    STDERR_STREAM,
    STDOUT_STREAM,
    TerminalSize,
)
from seamkit.providers.worker.operations.commands.spawn import Redirections, spawn_session_leader

STDIN_FD, STDOUT_FD, STDERR_FD = 0, 1, 2
DEFAULT_PIPE_CAPACITY = 1 << 16
F_SETPIPE_SZ = 1031


class ChildProcess:
    def __init__(self) -> None:
        self.pid = 0
        self.stdin_fd: int | None = None
        self.output_streams: dict[int, int] = {}
        """The stream id of each output descriptor that is still open."""
        self._terminal_fd: int | None = None
        self._redirections = Redirections()
        self._child_fds: list[int] = []
        """The child's ends, which this process closes once the child has started."""

    def open_pipes(self, *, has_stdin: bool, merge_stderr: bool) -> None:
        if has_stdin:
            reader, self.stdin_fd = os.pipe()
            self.pass_fd(reader, STDIN_FD)
        if merge_stderr:
            self._open_output_pipe(STDOUT_STREAM, STDOUT_FD, STDERR_FD)
        else:
            self._open_output_pipe(STDOUT_STREAM, STDOUT_FD)
            self._open_output_pipe(STDERR_STREAM, STDERR_FD)

    def open_terminal(self, size: TerminalSize) -> None:
        self._terminal_fd, child_fd = os.openpty()
        self._child_fds.append(child_fd)
        self.resize_terminal(size)
        self.stdin_fd = os.dup(self._terminal_fd)
        self.output_streams[os.dup(self._terminal_fd)] = STDOUT_STREAM
        self._redirections.terminal_path = os.ttyname(child_fd)
        self._redirections.duplicates += [(STDIN_FD, STDOUT_FD), (STDIN_FD, STDERR_FD)]

    def pass_fd(self, fd: int, *target_fds: int) -> None:
        """Take ownership of `fd`, which the child will have as each of `target_fds`."""
        self._child_fds.append(fd)
        self._redirections.duplicates += [(fd, target_fd) for target_fd in target_fds]

    def start(self, argv: list[str], cwd: str, env: dict[str, str]) -> None:
        os.chdir(cwd)
        try:
            path = _find_program(argv[0], env.get("PATH", os.defpath))
            self.pid = _spawn_program(path, argv, env, self._redirections)
        finally:
            os.chdir("/")
            self._close_child_fds()
        for fd in (self.stdin_fd, *self.output_streams):
            if fd is not None:
                os.set_blocking(fd, False)

    def read_output(self, fd: int, max_size: int) -> bytes:
        """Return the bytes that are available, without blocking. Close `fd` at end of file."""
        try:
            data = os.read(fd, max_size)
        except BlockingIOError:
            return b""
        except OSError:  # A PTY reports end of file as EIO.
            data = b""
        if not data:
            del self.output_streams[fd]
            os.close(fd)
        elif len(data) == DEFAULT_PIPE_CAPACITY:  # Heavy output is much faster in large chunks.
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, F_SETPIPE_SZ, max_size)
        return data

    def resize_terminal(self, size: TerminalSize) -> None:
        if self._terminal_fd is not None:
            window_size = struct.pack("HH4x", size["rows"], size["columns"])
            fcntl.ioctl(self._terminal_fd, termios.TIOCSWINSZ, window_size)

    def send_signal(self, signal_number: int) -> None:
        """Signal the child's process group."""
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal_number)

    def close_stdin(self) -> None:
        if self.stdin_fd is not None:
            os.close(self.stdin_fd)
            self.stdin_fd = None

    def close(self) -> None:
        self.close_stdin()
        self._close_child_fds()
        while self.output_streams:
            os.close(self.output_streams.popitem()[0])
        if self._terminal_fd is not None:
            os.close(self._terminal_fd)
            self._terminal_fd = None

    def _open_output_pipe(self, stream_id: int, *target_fds: int) -> None:
        reader, writer = os.pipe()
        self.output_streams[reader] = stream_id
        self.pass_fd(writer, *target_fds)

    def _close_child_fds(self) -> None:
        while self._child_fds:
            os.close(self._child_fds.pop())


def _spawn_program(
    path: str, argv: list[str], env: dict[str, str], redirections: Redirections
) -> int:
    try:
        return spawn_session_leader(path, argv, env, redirections)
    except FileNotFoundError:
        if not os.path.exists(path):
            raise
    message = "Its interpreter is missing (check the #! line, and that it does not end in CRLF)"
    raise OSError(errno.ENOENT, message, path)


def _find_program(name: str, search_path: str) -> str:
    if "/" in name:
        return name
    for directory in search_path.split(":"):
        candidate = f"{directory or '.'}/{name}"
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    raise OSError(errno.ENOENT, "No such program on PATH", name)

"""The `run` operation: start a program, relay its input and output, and report its exit."""

from __future__ import annotations

import functools
import os
import select
import signal
import sys
import time

from seamkit.providers.portable.head_tail_buffer import HeadTailBuffer
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.messages.commands import (
    RUN,
    SCRIPT_FD,
    STARTED_STREAM,
    STATE_FD,
    STDERR_STREAM,
    STDOUT_STREAM,
    KillControl,
    ResizeControl,
    RunReply,
    RunRequest,
    SignalControl,
)
from seamkit.providers.worker import processes, syscalls
from seamkit.providers.worker.calls import CallContext, handles
from seamkit.providers.worker.operations.commands.child_process import ChildProcess

MAX_PIPE_CAPACITY = 1 << 20
MAX_POLL_TIMEOUT = 3600
TERMINAL_EOF = b"\x04\x04"  # After a partial line, the first Ctrl-D only flushes that line.
MFD_CLOEXEC = 1


@handles(RUN)
def run_program(call: CallContext, request: RunRequest) -> RunReply:
    env, script, terminal_size = request["env"], request["script"], request["terminal_size"]
    child, state_fd = ChildProcess(), None
    monitor = ProcessMonitor(
        call, child, request["output_limit"], TERMINAL_EOF if terminal_size else b""
    )
    try:
        if terminal_size:
            child.open_terminal(terminal_size)
        else:
            child.open_pipes(has_stdin=request["has_stdin"], merge_stderr=request["merge_stderr"])
        if script is not None:
            child.pass_fd(_create_anonymous_file(os.fsencode(script), env), SCRIPT_FD)
            state_fd = _create_anonymous_file(b"", env)
            child.pass_fd(os.dup(state_fd), STATE_FD)
        child.start(request["argv"], request["cwd"], env)
        reply = monitor.wait_for_exit(request["timeout"])
        if state_fd is not None:
            state_size = min(os.fstat(state_fd).st_size, frames.MAX_DATA_SIZE)
            call.reply_data = os.pread(state_fd, state_size, 0)
    except BaseException:
        monitor.kill_process_tree()
        child.close()
        raise
    finally:
        if state_fd is not None:
            os.close(state_fd)
    if reply["has_live_descendants"]:
        call.flags |= frames.HAS_CHILD_PROCESSES
        call.after_reply = monitor.wait_for_descendants
    else:
        child.close()
    return reply


class ProcessMonitor:
    """The poll loop between one call and its child process."""

    def __init__(
        self, call: CallContext, child: ChildProcess, output_limit: int | None, eof_sequence: bytes
    ) -> None:
        self._call, self._child = call, child
        self._buffers: dict[int, HeadTailBuffer] = {}
        """The output by stream id. There are no buffers if the output is streamed."""
        if output_limit:
            for stream_id in (STDOUT_STREAM, STDERR_STREAM):
                self._buffers[stream_id] = HeadTailBuffer(output_limit)
        self._wait_status: int | None = None
        self._has_live_descendants = False
        self._pending_input = memoryview(b"")
        self._eof_sequence = eof_sequence
        self._sigchld_fd = _get_sigchld_fd()

    def wait_for_exit(self, timeout: float | None) -> RunReply:
        """Relay I/O until the child exits. After `timeout` seconds, kill its process tree."""
        if not self._buffers:
            self._call.send(b"\0", STARTED_STREAM)
        deadline = None if timeout is None else time.monotonic() + timeout
        timed_out = False
        while self._wait_status is None:
            self._call.process_frames()
            self._handle_control_frames()
            remaining_time = None if deadline is None else deadline - time.monotonic()
            if remaining_time is not None and remaining_time <= 0:
                self._reap_children()
                if self._wait_status is None:
                    timed_out = True
                    self.kill_process_tree()
            elif self._wait_status is None:
                self._write_input()
                self._poll_output(remaining_time)
        self._flush_output()
        was_signaled = os.WIFSIGNALED(self._wait_status)
        return RunReply(
            exit_code=None if was_signaled else os.WEXITSTATUS(self._wait_status),
            signal=os.WTERMSIG(self._wait_status) if was_signaled else None,
            timed_out=timed_out,
            has_live_descendants=self._has_live_descendants,
            stdout_omitted=self._buffers[STDOUT_STREAM].omitted_size if self._buffers else 0,
            stderr_omitted=self._buffers[STDERR_STREAM].omitted_size if self._buffers else 0,
        )

    def kill_process_tree(self) -> None:
        if not self._child.pid:
            return
        if self._wait_status is None:
            self._child.send_signal(signal.SIGKILL)
        wait_statuses = processes.kill_descendants()
        if self._wait_status is None:
            self._wait_status = wait_statuses.get(self._child.pid, signal.SIGKILL)
        self._has_live_descendants = False

    def wait_for_descendants(self) -> None:
        """Remain the subreaper of the surviving descendants, discard their output, then exit."""
        while self._has_live_descendants:
            for fd in self._poll(list(self._child.output_streams), None):
                if fd in self._child.output_streams:
                    self._child.read_output(fd, frames.CHUNK_SIZE)
            self._call.connection.frames.clear()
        sys.exit()

    def _can_accept_output(self) -> bool:
        """Streamed output needs flow-control credit. Without it the child blocks on its pipe."""
        return bool(self._buffers) or self._call.credit > 0

    def _poll_output(self, timeout: float | None) -> None:
        output_fds = list(self._child.output_streams) if self._can_accept_output() else []
        for fd in self._poll(output_fds, timeout):
            if fd in self._child.output_streams and self._can_accept_output():
                self._relay_output(fd)

    def _poll(self, output_fds: list[int], timeout: float | None) -> list[int]:
        """Wait for an event, handle frames and SIGCHLD, and return the ready descriptors."""
        poller = select.poll()
        for fd in (self._call.connection.fd, self._sigchld_fd, *output_fds):
            poller.register(fd, select.POLLIN)
        if self._pending_input and self._child.stdin_fd is not None:
            poller.register(self._child.stdin_fd, select.POLLOUT)
        timeout_ms = None if timeout is None else min(timeout, MAX_POLL_TIMEOUT) * 1000
        ready_fds = [fd for fd, _ in poller.poll(timeout_ms)]
        if self._call.connection.fd in ready_fds:
            self._call.connection.read_frames()
        if self._sigchld_fd in ready_fds:
            os.read(self._sigchld_fd, 4096)
            self._reap_children()
        return ready_fds

    def _reap_children(self) -> None:
        wait_statuses, self._has_live_descendants = processes.reap_children()
        self._wait_status = wait_statuses.get(self._child.pid, self._wait_status)

    def _relay_output(self, fd: int) -> int:
        """Buffer or send one chunk from `fd`, and return its size."""
        stream_id = self._child.output_streams[fd]
        data = self._child.read_output(fd, frames.CHUNK_SIZE)
        if self._buffers:
            self._buffers[stream_id].append(data)
        else:
            self._call.send(data, stream_id)
        return len(data)

    def _handle_control_frames(self) -> None:
        while self._call.control_messages:
            control: ResizeControl | SignalControl | KillControl = (
                self._call.control_messages.popleft()
            )
            if control["action"] == "resize":
                self._child.resize_terminal(control["size"])
            elif control["action"] == "signal":
                self._child.send_signal(getattr(signal, control["signal_name"], 0))
            else:
                self.kill_process_tree()

    def _write_input(self) -> None:
        """Write the host's input to the child until the input runs out or the pipe is full."""
        while self._child.stdin_fd is not None:
            if not self._pending_input and self._call.input_chunks:
                self._pending_input = memoryview(self._call.receive())
            if not self._pending_input and self._call.has_input_ended:
                self._pending_input, self._eof_sequence = memoryview(self._eof_sequence), b""
                if not self._pending_input:
                    self._child.close_stdin()
            if not self._pending_input:
                return
            try:
                written_size = os.write(self._child.stdin_fd, self._pending_input)
                self._pending_input = self._pending_input[written_size:]
            except BlockingIOError:
                return
            except OSError:  # The child has closed its stdin.
                self._child.close_stdin()
                self._call.discard_input()

    def _flush_output(self) -> None:
        """Send the remaining output. The reads are bounded, since a descendant may still write."""
        self._child.close_stdin()
        self._call.discard_input()
        for fd in list(self._child.output_streams):
            total_size = 0
            while total_size < MAX_PIPE_CAPACITY and (chunk_size := self._relay_output(fd)):
                total_size += chunk_size
        for stream_id, buffer in self._buffers.items():
            for chunk in buffer.get_chunks():
                self._call.send(chunk, stream_id, buffered=True)


@functools.lru_cache(maxsize=None)
def _get_sigchld_fd() -> int:
    return processes.create_signal_pipe(signal.SIGCHLD)


def _create_anonymous_file(data: bytes, env: dict[str, str]) -> int:
    """Return an unlinked file. On Linux it is in memory, since shell state may contain secrets."""
    if processes.IS_LINUX:
        fd = syscalls.check_result(syscalls.libc.memfd_create(b"seamkit", MFD_CLOEXEC))
    else:
        path = os.path.join(env.get("TMPDIR", "/tmp"), os.urandom(8).hex())
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
    os.pwrite(fd, data, 0)
    return fd

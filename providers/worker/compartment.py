"""A compartment's process. It serves non-blocking calls and forks executors for the others."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import struct

from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.errors import build_error_payload
from seamkit.providers.worker import processes
from seamkit.providers.worker.calls import CallContext, SupervisorConnection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

EXIT_GRACE_PERIOD = 0.5
"""Seconds that executors get to exit before they are killed."""


def run_compartment(
    connection: SupervisorConnection,
    fork_socket: socket.socket,
    start_call_id: int,
    confine: Callable[[], None],
) -> None:
    """Confine this process, reply to the call that started it, and serve until disconnected.

    The supervisor sends the socket of each new executor over `fork_socket`.
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signal_number, signal.SIG_IGN)
    try:
        confine()
    except Exception as error:
        connection.write(frames.encode(frames.ERROR, start_call_id, build_error_payload(error)))
        return
    processes.become_subreaper()
    connection.write(frames.encode(frames.RESULT, start_call_id, Empty()))
    executors = processes.ForkedChildren()
    try:
        _serve_calls(connection, fork_socket, executors)
    finally:
        executors.kill_all(EXIT_GRACE_PERIOD)


def _serve_calls(
    connection: SupervisorConnection,
    fork_socket: socket.socket,
    executors: processes.ForkedChildren,
) -> None:
    sigchld_fd = processes.create_signal_pipe(signal.SIGCHLD)
    poller = select.poll()
    for fd in (connection.fd, fork_socket.fileno(), sigchld_fd):
        poller.register(fd, select.POLLIN)
    while True:
        for fd, _ in poller.poll():
            if fd == connection.fd:
                connection.read_frames()
                _run_pending_calls(connection)
            elif fd == sigchld_fd:
                os.read(sigchld_fd, 4096)
                executors.handle_sigchld()
            else:
                message, ancillary_data, _, _ = fork_socket.recvmsg(1, socket.CMSG_LEN(4))
                if ancillary_data:
                    (executor_fd,) = struct.unpack("i", ancillary_data[0][2])
                    inherited_fds = (connection.fd, fork_socket.fileno(), sigchld_fd)
                    _fork_executor(
                        SupervisorConnection(executor_fd, connection.state),
                        inherited_fds,
                        executors,
                    )
                elif not message:
                    return


def _run_pending_calls(connection: SupervisorConnection) -> None:
    while connection.frames:
        frame = connection.frames.popleft()
        if frame.kind == frames.CALL:
            operation_name, request = frame.value
            CallContext(connection, frame).run_handler(operation_name, request)


def _fork_executor(
    connection: SupervisorConnection,
    inherited_fds: tuple[int, ...],
    executors: processes.ForkedChildren,
) -> None:
    os.set_inheritable(connection.fd, False)

    def run_executor() -> None:
        for fd in (*inherited_fds, signal.set_wakeup_fd(-1)):
            os.close(fd)
        processes.become_subreaper()
        try:
            while True:
                connection.read_frames()
                _run_pending_calls(connection)
        finally:
            processes.kill_descendants()

    try:
        executors.start_child(run_executor)
    except OSError as error:  # The limit on processes or memory has been reached.
        with contextlib.suppress(SystemExit):
            _fail_first_call(connection, error)
    os.close(connection.fd)


def _fail_first_call(connection: SupervisorConnection, error: OSError) -> None:
    while not connection.frames:
        connection.read_frames()
    call_id, payload = connection.frames[0].call_id, build_error_payload(error)
    connection.write(
        frames.encode(frames.ERROR, call_id, payload, stream_id=frames.HAS_CHILD_PROCESSES)
    )

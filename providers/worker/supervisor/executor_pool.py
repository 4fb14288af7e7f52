"""The supervisor's connections to one compartment and its executors."""

from __future__ import annotations

import selectors
import socket
import struct
from collections import deque

from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.worker.supervisor.peer import Peer

MAX_EXECUTORS = 1024
MAX_IDLE_EXECUTORS = 2


class ExecutorPool:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        compartment_fd: int,
        fork_socket: socket.socket,
        granted_inodes: dict[str, int | None],
    ) -> None:
        self.granted_inodes = granted_inodes
        """The inode of each granted path when the compartment started."""
        self.compartment = Peer(selector, compartment_fd)
        self.executors: set[Peer] = set()
        self.command_executors: set[Peer] = set()
        """The executors that run a command, or whose command left processes running."""
        self._idle_executors: list[Peer] = []
        self._fork_socket = fork_socket
        self._selector = selector
        self._unsent_fds: deque[int] = deque()
        fork_socket.setblocking(False)

    def acquire_executor(self) -> Peer:
        """Return an executor for one call. Frames wait in its socket until it has been forked."""
        if self._idle_executors:
            return self._idle_executors.pop()
        if len(self.executors) >= MAX_EXECUTORS:
            raise WorkerError(
                ErrorCode.INVALID_ARGUMENT,
                f"{MAX_EXECUTORS} commands and transfers are in progress. End some first.",
            )
        local_fd, remote_fd = (end.detach() for end in create_socket_pair())
        executor = Peer(self._selector, local_fd)
        self.executors.add(executor)
        self._unsent_fds.append(remote_fd)
        self.send_executor_sockets()
        return executor

    def release_executor(self, executor: Peer) -> None:
        """Make `executor` available for another call."""
        self._idle_executors.append(executor)
        self.command_executors.discard(executor)

    def send_executor_sockets(self) -> None:
        """Send the sockets of new executors to the compartment, without blocking."""
        while self._unsent_fds:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._unsent_fds[0]))
            try:
                self._fork_socket.sendmsg([b"r"], [rights])
            except BlockingIOError:
                break
            except OSError:
                pass  # The compartment has exited. Closing the socket fails the call.
            socket.close(self._unsent_fds.popleft())
        is_registered = self._fork_socket in self._selector.get_map()
        if self._unsent_fds and not is_registered:
            self._selector.register(
                self._fork_socket, selectors.EVENT_WRITE, self.send_executor_sockets
            )
        elif is_registered and not self._unsent_fds:
            self._selector.unregister(self._fork_socket)

    def close_executor(self, executor: Peer) -> None:
        executor.close()
        self.executors.discard(executor)
        self.command_executors.discard(executor)
        if executor in self._idle_executors:
            self._idle_executors.remove(executor)

    def close_surplus_executors(self) -> None:
        for executor in self._idle_executors[:-MAX_IDLE_EXECUTORS]:
            self.close_executor(executor)

    def close(self) -> None:
        while self._unsent_fds:
            socket.close(self._unsent_fds.pop())
        self.send_executor_sockets()  # With nothing to send, this unregisters the socket.
        self._fork_socket.close()
        self.compartment.close()
        for executor in list(self.executors):
            self.close_executor(executor)


def create_socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.WINDOW)
    return pair

"""The supervisor's event loop, which routes frames between the host and the compartments."""

from __future__ import annotations

import os
import selectors
import signal
import sys
import time

from seamkit.providers.portable.granted_paths import get_inodes
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError, build_error_payload
from seamkit.providers.portable.protocol.frames import Frame
from seamkit.providers.portable.protocol.notices import GrantReplacedNotice
from seamkit.providers.worker import compartment, processes
from seamkit.providers.worker.bootstrap import Base64Codec
from seamkit.providers.worker.calls import OPERATIONS
from seamkit.providers.worker.standard_library import LibraryServer
from seamkit.providers.worker.supervisor.change_reporter import ChangeReporter
from seamkit.providers.worker.supervisor.executor_pool import ExecutorPool
from seamkit.providers.worker.supervisor.peer import Peer
from seamkit.providers.worker.supervisor.resources import SandboxResources
from seamkit.providers.worker.supervisor.sandbox import Sandbox

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from seamkit.providers.portable.protocol.notices import Notice

TICK_INTERVAL = 1.0
INITIAL_IDLE_TIMEOUT = 60
TAKEOVER_TIMEOUT_DIVISOR = 12
"""Divides the idle timeout while another worker waits for the lease."""
KILLED_MESSAGE = "the process that served the call was killed"


class Route:
    """The process that serves a call in progress."""

    __slots__ = ("peer", "pool", "reports_changes")

    def __init__(self, pool: ExecutorPool, peer: Peer, reports_changes: bool = False) -> None:
        self.reports_changes = reports_changes
        self.pool = pool
        self.peer = peer


class Supervisor:
    def __init__(
        self, codec: Base64Codec | None, dispatch_request: Callable[[Supervisor, Frame], None]
    ) -> None:
        """`dispatch_request` handles each call that is addressed to the supervisor itself."""
        self.selector = selectors.DefaultSelector()
        """The data of each key is a `Peer` or a callback."""
        self.host = Peer(self.selector, os.dup(0), os.dup(1), codec)
        self.resources = SandboxResources()
        self.sandbox: Sandbox | None = None
        """None until `OPEN` has succeeded."""
        self.change_reporter: ChangeReporter | None = None
        """None unless the host has requested `WATCH_WORKSPACE`."""
        self.library_server = LibraryServer()
        self.compartment_processes = processes.ForkedChildren()
        self.pools: dict[int, ExecutorPool] = {}
        """By compartment id."""
        self.routes: dict[int, Route] = {}
        """By call id."""
        self.idle_timeout: float | None = INITIAL_IDLE_TIMEOUT
        self.last_receive_time = self._last_tick_time = time.monotonic()
        self._dispatch_request = dispatch_request
        self._command_call_ids: set[int] = set()
        self._unflushed_peers: set[Peer] = set()
        self._signal_fd = processes.create_signal_pipe(
            signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP
        )
        self.selector.register(self._signal_fd, selectors.EVENT_READ, self._handle_signals)
        self.selector.register(
            self.library_server.socket, selectors.EVENT_READ, self.library_server.handle_request
        )
        null_fd = os.open(os.devnull, os.O_RDWR)
        os.dup2(null_fd, 0)
        os.dup2(null_fd, 1)
        os.close(null_fd)

    def run(self, initial_data: bytes) -> None:
        """Route frames until `SystemExit` is raised."""
        self._handle_host_frames(self.host.decoder.feed(initial_data))
        while True:
            lost_mask_path = self.sandbox.lost_mask_path if self.sandbox else None
            if lost_mask_path and any(pool.command_executors for pool in self.pools.values()):
                self.kill_all_processes(
                    f"{lost_mask_path} is denied, and this container cannot mask it, "
                    "so every command was ended"
                )
            timeout = self._report_due_changes()
            while self._unflushed_peers:
                self._unflushed_peers.pop().flush()
            for key, events in self.selector.select(timeout):
                if isinstance(key.data, Peer):
                    self._handle_peer_events(key.data, events)
                else:
                    key.data()
            if time.monotonic() - self._last_tick_time > TICK_INTERVAL:
                self._run_periodic_tasks()

    def get_sandbox(self) -> Sandbox:
        if self.sandbox is None:
            raise WorkerError(ErrorCode.PROVIDER_ERROR, "the sandbox is not open")
        return self.sandbox

    def send_to_host(self, kind: int, call_id: int, value: object) -> None:
        self._send_frame(self.host, frames.encode(kind, call_id, value))

    def send_notice(self, notice: Notice) -> None:
        self.send_to_host(frames.NOTICE, 0, notice)
        if notice["kind"] == "exempt_paths":
            frame = frames.encode(frames.NOTICE, 0, notice["paths"])
            for pool in self.pools.values():
                for peer in (pool.compartment, *pool.executors):
                    self._send_frame(peer, frame)

    def stop_compartment(self, compartment_id: int) -> None:
        self.pools.pop(compartment_id).close()
        self._fail_disconnected_calls()

    def kill_all_processes(self, reason: str = KILLED_MESSAGE) -> None:
        self._stop_all_compartments()
        self._fail_disconnected_calls(reason)

    def abandon_sandbox(self) -> None:
        """Clean up after the event loop has stopped without a `close` request."""
        self._stop_all_compartments()
        self.resources.release_after_disconnect()

    def _report_due_changes(self) -> float:
        """Report a batch of changes if it is due. Return how long the event loop may wait."""
        reporter = self.change_reporter
        if reporter is None or reporter.deadline is None:
            return TICK_INTERVAL
        timeout = reporter.deadline - time.monotonic()
        if timeout > 0:
            return timeout
        reporter.handle_deadline()
        return TICK_INTERVAL

    def _handle_peer_events(self, peer: Peer, events: int) -> None:
        if peer.is_closed:
            return
        if events & selectors.EVENT_WRITE:
            peer.flush()
        if not events & selectors.EVENT_READ:
            return
        try:
            received_frames = peer.read_frames()
        except EOFError:
            self._handle_disconnect(peer)
            return
        if peer is self.host:
            self._handle_host_frames(received_frames)
        else:
            for frame in received_frames:
                self._forward_to_host(peer, frame)

    def _handle_signals(self) -> None:
        if set(os.read(self._signal_fd, 4096)) - {signal.SIGCHLD}:
            sys.exit()
        self.compartment_processes.handle_sigchld()

    def _run_periodic_tasks(self) -> None:
        self._last_tick_time = time.monotonic()
        self.resources.renew_lease()
        if self.idle_timeout:
            # After a stall the host reconnects on another link long before this one times out.
            divisor = TAKEOVER_TIMEOUT_DIVISOR if self.resources.has_lease_waiter() else 1
            if self._last_tick_time - self.last_receive_time > self.idle_timeout / divisor:
                sys.exit()
        for pool in self.pools.values():
            pool.close_surplus_executors()

    def _handle_host_frames(self, received_frames: list[Frame]) -> None:
        for frame in received_frames:
            if frame.kind == frames.CALL:
                try:
                    if frame.compartment_id == frames.SUPERVISOR_ID:
                        self._dispatch_request(self, frame)
                    else:
                        self._route_call(frame)
                except Exception as error:
                    self.send_to_host(frames.ERROR, frame.call_id, build_error_payload(error))
            elif frame.kind == frames.PING:
                self._send_frame(self.host, frame.raw)
            elif frame.call_id in self.routes:
                self._send_frame(self.routes[frame.call_id].peer, frame.raw)
        # A request can block for longer than `idle_timeout`, and that time is not idle time.
        self.last_receive_time = time.monotonic()

    def _route_call(self, frame: Frame) -> None:
        sandbox = self.get_sandbox()
        if sandbox.check_masks():
            self.kill_all_processes()
        pool = self.pools.get(frame.compartment_id)
        if not pool:
            raise WorkerError(
                ErrorCode.NOT_STARTED,
                "the sandbox's own process was killed; running jobs were lost",
            )
        inodes = pool.granted_inodes
        if inodes and inodes != get_inodes(inodes):
            self._handle_replaced_path(frame.compartment_id, pool)
        operation = OPERATIONS[frame.operation_name]
        peer = pool.acquire_executor() if operation.in_executor else pool.compartment
        if operation.creates_unchecked_paths:
            sandbox.begin_command()
            self._command_call_ids.add(frame.call_id)
            pool.command_executors.add(peer)
        self.routes[frame.call_id] = Route(pool, peer, frame.stream_id == frames.REPORTS_CHANGES)
        self._send_frame(peer, frame.raw)

    def _handle_replaced_path(self, compartment_id: int, pool: ExecutorPool) -> None:
        """A granted path names a different file, which only a new compartment can be granted."""
        if pool.command_executors:
            self.send_notice(GrantReplacedNotice(kind="grant_replaced"))
        elif all(route.peer is not pool.compartment for route in self.routes.values()):
            self.stop_compartment(compartment_id)
            raise WorkerError(
                ErrorCode.NOT_STARTED,
                "an allowed path was replaced; the sandbox now has the new one",
            )

    def _forward_to_host(self, peer: Peer, frame: Frame) -> None:
        route = self.routes.get(frame.call_id)
        if route is None or route.peer is not peer:
            return
        if frame.kind in (frames.RESULT, frames.ERROR):
            self._end_call(frame.call_id)
            if (
                peer is not route.pool.compartment
                and not frame.stream_id & frames.HAS_CHILD_PROCESSES
            ):
                route.pool.release_executor(peer)
        self._send_frame(self.host, frame.raw)

    def _end_call(self, call_id: int) -> None:
        route = self.routes.pop(call_id)
        if call_id in self._command_call_ids:
            self._command_call_ids.remove(call_id)
            self.get_sandbox().end_command()
        if route.reports_changes and self.change_reporter:
            self.change_reporter.report_changes()

    def _handle_disconnect(self, peer: Peer) -> None:
        if peer is self.host:
            sys.exit()
        for compartment_id, pool in list(self.pools.items()):
            if peer is pool.compartment:
                self.pools.pop(compartment_id).close()
            elif peer in pool.executors:
                pool.close_executor(peer)
        self._fail_disconnected_calls()

    def _fail_disconnected_calls(self, reason: str = KILLED_MESSAGE) -> None:
        error = WorkerError(ErrorCode.CONNECTION_LOST, f"{reason}. The call's outcome is unknown.")
        for call_id, route in list(self.routes.items()):
            if route.peer.is_closed:
                self._end_call(call_id)
                self.send_to_host(frames.ERROR, call_id, error.to_payload())

    def _send_frame(self, peer: Peer, frame: bytes | memoryview) -> None:
        peer.queue_frame(frame)
        self._unflushed_peers.add(peer)

    def _stop_all_compartments(self) -> None:
        while self.pools:
            self.pools.popitem()[1].close()
        self.compartment_processes.kill_all(2 * compartment.EXIT_GRACE_PERIOD)

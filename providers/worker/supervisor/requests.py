"""The handlers of the operations that the host addresses to the supervisor itself."""

from __future__ import annotations

import contextlib
import os
import selectors
import time

from seamkit.providers.portable.path_rules import PathRuleSet
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.base import Empty, Operation
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages import supervisor as messages
from seamkit.providers.portable.protocol.messages import watch
from seamkit.providers.worker import processes, state_directory, users
from seamkit.providers.worker.calls import CompartmentState, SupervisorConnection
from seamkit.providers.worker.compartment import run_compartment
from seamkit.providers.worker.copy_cache import open_copy_cache
from seamkit.providers.worker.standard_library import install_fallback_finder
from seamkit.providers.worker.supervisor.change_reporter import ChangeReporter
from seamkit.providers.worker.supervisor.event_loop import Route, Supervisor
from seamkit.providers.worker.supervisor.executor_pool import ExecutorPool, create_socket_pair
from seamkit.providers.worker.supervisor.opening import open_sandbox

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from seamkit.providers.portable.protocol.base import ReplyT, RequestT

    Handler = Callable[[Supervisor, RequestT], ReplyT]
    RawHandler = Callable[[Supervisor, int, RequestT], None]

MAX_COMPARTMENTS = 256

_HANDLERS: dict[str, RawHandler[Any]] = {}


def dispatch_request(supervisor: Supervisor, frame: frames.Frame) -> None:
    operation_name, request = frame.value
    _HANDLERS[operation_name](supervisor, frame.call_id, request)


def _handles(operation: Operation[RequestT, ReplyT]) -> Callable[[Handler[RequestT, ReplyT]], None]:
    """Register a handler that returns its reply."""

    def register(handler: Handler[RequestT, ReplyT]) -> None:
        _HANDLERS[operation.name] = lambda supervisor, call_id, request: supervisor.send_to_host(
            frames.RESULT, call_id, handler(supervisor, request)
        )

    return register


def _handles_raw(operation: Operation[RequestT, ReplyT]) -> Callable[[RawHandler[RequestT]], None]:
    """Register a handler that gets the call id, and is responsible for sending the reply."""

    def register(handler: RawHandler[RequestT]) -> None:
        _HANDLERS[operation.name] = handler

    return register


@_handles(messages.OPEN)
def _open_sandbox(supervisor: Supervisor, request: messages.OpenRequest) -> messages.OpenReply:
    supervisor.idle_timeout = request["idle_timeout"]
    supervisor.sandbox, reply = open_sandbox(request, supervisor.resources, supervisor.send_notice)
    return reply


@_handles(messages.LIST_SANDBOXES)
def _list_sandboxes(
    supervisor: Supervisor, request: messages.ListSandboxesRequest
) -> messages.ListSandboxesReply:
    sandboxes = state_directory.list_sandboxes(
        should_remove=lambda sandbox_id, _: sandbox_id in request["ids_to_remove"]
    )
    cache_keys = request["cache_keys_to_remove"]
    if cache_keys is not None and (
        cache := open_copy_cache(state_directory.find_temporary_directory())
    ):
        cache.discard_entries(cache_keys)
        cache.collect_garbage()
    return messages.ListSandboxesReply(sandboxes=sandboxes)


@_handles(messages.RESOLVE_PATHS)
def _resolve_paths(
    supervisor: Supervisor, request: messages.PathsRequest
) -> messages.ResolvePathsReply:
    real_paths = supervisor.get_sandbox().resolve_paths(request["paths"])
    return messages.ResolvePathsReply(real_paths=real_paths)


@_handles(messages.MOUNT_IN_PLACE)
def _mount_in_place(supervisor: Supervisor, request: messages.PathsRequest) -> Empty:
    with supervisor.resources.modify_copy_mounts() as copy_mounts:
        for path in request["paths"]:
            copy_mounts.add_in_place_path(path)
    return Empty()


@_handles(messages.MOUNT_GIT_OBJECTS)
def _mount_git_objects(
    supervisor: Supervisor, request: messages.PathsRequest
) -> messages.MountGitObjectsReply:
    mount_points = {}
    with supervisor.resources.modify_copy_mounts() as copy_mounts:
        for path in request["paths"]:
            with contextlib.suppress(OSError):
                mount_points[path] = copy_mounts.add_object_directory(path)
    return messages.MountGitObjectsReply(mount_points=mount_points)


@_handles(messages.FIND_ACCOUNT)
def _find_account(
    supervisor: Supervisor, request: messages.FindAccountRequest
) -> messages.FindAccountReply:
    account = users.find_account(supervisor.get_sandbox().environment, request["user"])
    return messages.FindAccountReply(account=account)


@_handles(messages.PROTECT_PATHS)
def _protect_paths(supervisor: Supervisor, request: messages.ProtectPathsRequest) -> Empty:
    sandbox = supervisor.get_sandbox()
    watch_fd = sandbox.protect_paths(request)
    if watch_fd is not None:
        supervisor.selector.register(watch_fd, selectors.EVENT_READ, sandbox.refresh_masks)
    supervisor.last_receive_time = time.monotonic()  # The scan does not count as idle time.
    sandbox.check_masks()
    return Empty()


@_handles(watch.WATCH_WORKSPACE)
def _watch_workspace(
    supervisor: Supervisor, request: watch.WatchWorkspaceRequest
) -> watch.WatchWorkspaceReply:
    workspace = supervisor.get_sandbox().environment.workspace
    reporter = supervisor.change_reporter = supervisor.change_reporter or ChangeReporter(
        workspace, request, supervisor.selector, supervisor.send_notice
    )
    return watch.WatchWorkspaceReply(has_unwatched_subtrees=reporter.has_unwatched_subtrees)


@_handles(watch.REPORT_CHANGES)
def _report_changes(supervisor: Supervisor, request: Empty) -> Empty:
    if supervisor.change_reporter:
        supervisor.change_reporter.report_changes()
    return Empty()


@_handles_raw(messages.START_COMPARTMENT)
def _start_compartment(
    supervisor: Supervisor, call_id: int, request: messages.StartCompartmentRequest
) -> None:
    """Fork a compartment. It replies to the call itself, once it has verified its confinement."""
    sandbox, grant = supervisor.get_sandbox(), request["grant"]
    if len(supervisor.pools) >= MAX_COMPARTMENTS:
        message = f"a sandbox holds at most {MAX_COMPARTMENTS} compartments"
        raise WorkerError(ErrorCode.INVALID_ARGUMENT, message)
    if grant["account"]:
        users.require_user_switching(sandbox.environment, grant["account"]["name"])
    sandbox.prepare_grant(grant)
    granted_inodes = sandbox.get_granted_inodes(grant)
    call_socket, child_call_socket = create_socket_pair()
    fork_socket, child_fork_socket = create_socket_pair()
    library_socket = supervisor.library_server.client_socket

    def confine() -> None:
        sandbox.confine_process(grant, request["is_masked"])
        install_fallback_finder(library_socket)

    def run_child() -> None:
        sockets = (child_call_socket, child_fork_socket, library_socket)
        processes.close_fds_except(*(end.fileno() for end in sockets), *sandbox.confinement_fds)
        rules = PathRuleSet.from_messages(
            rule for rule in grant["denies"] if rule["scope"] != "sync"
        )
        state = CompartmentState(sandbox.environment.workspace, rules, sandbox.exempt_paths)
        connection = SupervisorConnection(child_call_socket.fileno(), state)
        run_compartment(connection, child_fork_socket, call_id, confine)

    with call_socket, child_call_socket, child_fork_socket:
        supervisor.compartment_processes.start_child(run_child)
        pool = ExecutorPool(supervisor.selector, call_socket.detach(), fork_socket, granted_inodes)
    supervisor.pools[request["compartment_id"]] = pool
    supervisor.routes[call_id] = Route(pool, pool.compartment)


@_handles(messages.STOP_COMPARTMENT)
def _stop_compartment(supervisor: Supervisor, request: messages.StopCompartmentRequest) -> Empty:
    sandbox = supervisor.get_sandbox()
    if request["compartment_id"] in supervisor.pools:
        supervisor.stop_compartment(request["compartment_id"])
    if request["directory_name"]:
        sandbox.environment.state_directory.remove_compartment_directory(request["directory_name"])
    return Empty()


@_handles(messages.KILL_ALL_PROCESSES)
def _kill_all_processes(supervisor: Supervisor, request: Empty) -> Empty:
    supervisor.kill_all_processes()
    return Empty()


@_handles_raw(messages.CLOSE)
def _close_sandbox(supervisor: Supervisor, call_id: int, request: messages.CloseRequest) -> None:
    supervisor.kill_all_processes()
    is_cached = supervisor.resources.release(request["ttl"], request["cache_entry"])
    supervisor.send_to_host(frames.RESULT, call_id, messages.CloseReply(is_cached=is_cached))
    supervisor.host.drain()
    os._exit(0)

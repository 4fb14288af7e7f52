"""The connection to a worker, and reconnection to the same files after its link is lost."""

import contextlib
import enum
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio

from seamkit.capabilities.errors import (
    CannotEnforce,
    ConnectionLost,
    ProviderError,
    SandboxLost,
    SeamkitError,
)
from seamkit.capabilities.grant import Layout
from seamkit.capabilities.provider import Keeper, Launch, Link, Place, Provider
from seamkit.capabilities.settings import Protection
from seamkit.providers.client.bootstrap import open_bytecode_cache, start_worker
from seamkit.providers.client.call import call_supervisor
from seamkit.providers.client.conversions import (
    build_layout,
    build_limits_message,
    build_place_message,
)
from seamkit.providers.client.errors import MasksMissing
from seamkit.providers.client.multiplexer import MAX_MISSED_HEARTBEATS, Multiplexer
from seamkit.providers.client.notices import decode_notice, format_notice
from seamkit.providers.client.tasks import BackgroundTask, BackgroundTasks, run_shielded
from seamkit.providers.portable.protocol.base import Operation
from seamkit.providers.portable.protocol.messages.supervisor import (
    CLOSE,
    OPEN,
    PROTECT_PATHS,
    CacheEntryMessage,
    CloseRequest,
    OpenRequest,
    ProtectPathsRequest,
)
from seamkit.providers.portable.protocol.notices import WorkspaceChangedNotice
lazy from seamkit.providers.client.bytecode_cache import BytecodeCache

START_TIMEOUT = 60
CLOSE_TIMEOUT = 30
CLOSE_RECONNECT_TIMEOUT = 5
"""Seconds that closing spends on reconnecting to a lost target, in order to clean up in it."""

WORKER_IDLE_TIMEOUT = 60
"""Seconds without a frame from the host after which a remote worker exits."""

MAX_NOTICE_COUNT = 50


class ConnectionState(enum.Enum):
    """The states follow in this order. Losing the link and reconnecting does not change it."""

    NEW = enum.auto()
    OPEN = enum.auto()
    CLOSING = enum.auto()
    """Only internal compartments start, so that the workspace can be copied back."""
    CLOSED = enum.auto()


class Session(NamedTuple):
    """One worker process that has opened the sandbox. Reconnecting replaces it."""

    multiplexer: Multiplexer
    layout: Layout
    is_resumed: bool
    """The worker found the /tmp and HOME of an earlier one."""
    cache_id: str | None
    """The id with which the workspace was stored, if it is a cached copy."""
    in_place_paths: tuple[str, ...]
    """The directories that were mounted in place under an earlier worker."""


class Connection:
    def __init__(
        self, provider: Provider, launch: Launch, unenforced: Collection[Protection] = ()
    ) -> None:
        self.provider = provider
        self.launch = replace(launch, unenforced=frozenset(unenforced))
        self.unenforced = sorted(unenforced)
        self.state = ConnectionState.NEW
        self.exempt_paths: set[str] = set()
        """The tracked files that are exempt from deny rules, as the worker last reported them."""
        self.cache_entry: CacheEntryMessage | None = None
        """If set, closing offers the copy to the target's cache."""
        self.is_copy_cached = False
        """The target has accepted `cache_entry`."""
        self.on_workspace_changed: Callable[[WorkspaceChangedNotice], None] = lambda _: None
        self._notices: deque[str] = deque(maxlen=MAX_NOTICE_COUNT)
        self._tasks = BackgroundTasks()
        self._place: Place | None = None
        """None until the provider has reached the target."""
        self._session: Session | None = None
        self._reconnect_task: BackgroundTask | None = None
        self._paths_to_resolve: Sequence[str] = ()
        self._protect_request: ProtectPathsRequest | None = None
        """Sent again to each new worker."""

    @property
    def session(self) -> Session:
        assert self._session, "the sandbox has not been opened"
        return self._session

    @property
    def layout(self) -> Layout:
        assert self._session, "the sandbox has not been opened"
        return self._session.layout

    @property
    def place(self) -> Place:
        assert self._place, "the target has not been reached"
        return self._place

    @property
    def is_reconnecting(self) -> bool:
        return self._reconnect_task is not None and not self._reconnect_task.done_event.is_set()

    def add_mounted_paths(self, paths: Sequence[str]) -> None:
        """Record in the layout that `paths` are now mounted in place."""
        mounted_paths = tuple(dict.fromkeys((*self.layout.mounted_paths, *paths)))
        layout = replace(self.layout, mounted_paths=mounted_paths)
        self._session = self.session._replace(layout=layout)

    def begin_closing(self) -> None:
        if self.state is not ConnectionState.CLOSED:
            self.state = ConnectionState.CLOSING

    def notify(self, text: str) -> None:
        """Queue a notice for the user. It is delivered with the next result."""
        if text not in self._notices:
            self._notices.append(text)

    def drain_notices(self) -> tuple[str, ...]:
        notices = tuple(self._notices)
        self._notices.clear()
        return notices

    async def get_multiplexer(self) -> Multiplexer:
        """Return the current multiplexer, after reconnecting if the link was lost."""
        self._require_not_closed()
        if self.session.multiplexer.link_error or self.is_reconnecting:
            await self._wait_for_reconnect()
            self._require_not_closed()
        return self.session.multiplexer

    def abandon_target(self, multiplexer: Multiplexer, error: MasksMissing) -> None:
        """Drop the link to a container that lacks a mask. The next call gets a new container.

        Raises:
            CannotEnforce: no other target would have the mask either.
        """
        if not (self.place.shared and self.place.container):
            raise self._create_mask_error(error) from None
        multiplexer.drop(ConnectionLost("the container was stopped, because a mask is missing"))

    def _create_mask_error(self, error: MasksMissing) -> CannotEnforce:
        if not self.place.masks_by_ownership:
            cause = "without user namespaces. Enable them in the target"
        elif self.place.shared or not self.launch.disposable:
            cause = "in this container. Change the rule"
        else:
            cause = "for a root user with capabilities. Set provider.user or provider.mount"
        return CannotEnforce(
            f"the rule 'masks' cannot be enforced: {error.path} cannot be masked {cause}, or add "
            "masks to policy.unenforced; denied paths are then enforced on calls only, not on "
            "processes.",
            rule="masks",
        )

    def _require_not_closed(self) -> None:
        if self.state is ConnectionState.CLOSED:
            raise ProviderError("the sandbox is closed")

    async def _wait_for_reconnect(self) -> None:
        """All callers share one attempt. None can cancel it, because that could lose the files."""
        if not (self._reconnect_task and self.is_reconnecting):
            self._reconnect_task = self._tasks.create_task(self._reconnect)
        await self._reconnect_task.wait()

    async def _reconnect(self) -> None:
        """Start another worker on the same files."""
        try:
            session = await self._connect()
        except MasksMissing as error:
            raise self._create_mask_error(error) from None
        if self.state is ConnectionState.OPEN:
            losses = "running jobs" if session.is_resumed else "running jobs, /tmp and HOME"
            self.notify(f"the sandbox was reconnected to the same files; {losses} were lost")

    async def _connect(self) -> Session:
        """Start a worker, open the sandbox in it, and make that the current session."""
        launch = self.launch
        is_resuming = launch.state is not None
        link = await self.provider.connect(launch)
        self._place = link.place
        self.launch = replace(self.launch, state=link.place.state, attaching=False)
        if self._session:
            error = ConnectionLost("the sandbox was restarted. The outcome is unknown.")
            self._session.multiplexer.drop(error)
        bytecode_cache = await _start_worker_or_close_link(launch, link)
        multiplexer = Multiplexer(link, self._tasks, self._handle_notice)
        try:
            session = await self._open_session(multiplexer, is_resuming)
        except BaseException as error:
            if bytecode_cache and isinstance(error, ConnectionLost):
                bytecode_cache.discard()  # The worker may have exited because of its bytecode.
            if not is_resuming:
                await run_shielded(partial(_remove_new_sandbox, multiplexer))
            multiplexer.drop(ConnectionLost("the sandbox could not be reached again"))
            raise
        try:
            if self._protect_request:
                await call_slow_operation(multiplexer, PROTECT_PATHS, self._protect_request)
        except BaseException:
            multiplexer.drop(ConnectionLost("the sandbox could not be reached again"))
            raise
        self._session = session
        return session

    async def _open_session(self, multiplexer: Multiplexer, is_resuming: bool) -> Session:
        place, launch = self.place, self.launch
        request = OpenRequest(
            sandbox_id=launch.id,
            place=build_place_message(place),
            resume=is_resuming,
            is_workspace_copied=bool(launch.workspace) and not place.shared,
            workspace_alias=launch.workspace_alias if place.host_directory else None,
            repository_prefix=launch.repository_prefix,
            cache_key=launch.cache_key,
            is_disposable=launch.disposable,
            ttl=launch.ttl,
            # A worker on this machine always sees the end of the stream.
            idle_timeout=None if place.shared or place.host_directory else WORKER_IDLE_TIMEOUT,
            unenforced=list(self.unenforced),
            limits=build_limits_message(launch.limits),
            paths_to_resolve=list(self._paths_to_resolve),
        )
        reply = await call_slow_operation(multiplexer, OPEN, request)
        layout = build_layout(reply, place)
        if self._session:
            if layout.workspace != self.layout.workspace:
                raise SandboxLost(f"the workspace is no longer at {self.layout.workspace}")
            layout = self.layout  # The grants were computed from it.
        return Session(
            multiplexer,
            layout,
            reply["is_resumed"],
            reply["cache_id"],
            tuple(reply["in_place_paths"]),
        )

    async def _stop_worker(self, ttl: float | None) -> None:
        if not self._session:
            return
        request = CloseRequest(ttl=ttl, cache_entry=self.cache_entry)
        with anyio.move_on_after(CLOSE_TIMEOUT), contextlib.suppress(SeamkitError, TimeoutError):
            try:
                reply = await call_supervisor(self.session.multiplexer, CLOSE, request)
                self.is_copy_cached = reply["is_cached"]
            except ConnectionLost:
                # Unless the provider releases the files, only a worker can remove or keep them.
                if not isinstance(self.provider, Keeper):
                    with anyio.fail_after(CLOSE_RECONNECT_TIMEOUT):
                        await self._wait_for_reconnect()
                    await call_supervisor(self.session.multiplexer, CLOSE, request)
        self.session.multiplexer.drop(ProviderError("the sandbox is closed"))

    def _handle_notice(self, value: object) -> None:
        notice = decode_notice(value)
        if notice["kind"] == "workspace_changed":
            self.on_workspace_changed(notice)
            return
        if notice["kind"] == "exempt_paths":
            self.exempt_paths.clear()
            self.exempt_paths.update(notice["paths"])
            return
        self.notify(format_notice(notice))


async def call_slow_operation[RequestT, ReplyT](
    multiplexer: Multiplexer, operation: Operation[RequestT, ReplyT], request: RequestT
) -> ReplyT:
    """Call the supervisor, which answers no heartbeat while it starts or scans a large tree."""
    multiplexer.max_missed_heartbeats = 10 * MAX_MISSED_HEARTBEATS
    try:
        return await call_supervisor(multiplexer, operation, request)
    finally:
        multiplexer.max_missed_heartbeats = MAX_MISSED_HEARTBEATS


async def _start_worker_or_close_link(launch: Launch, link: Link) -> BytecodeCache | None:
    """Start the worker, and return the bytecode cache that was used for it."""
    try:
        bytecode_cache = open_bytecode_cache(launch, link)
        with anyio.move_on_after(START_TIMEOUT):
            await start_worker(link, bytecode_cache)
            return bytecode_cache
        raise ProviderError(
            f"the worker did not answer within {START_TIMEOUT} s. Check that nothing on "
            "the way to it, such as a login script, reads stdin or waits for an answer."
        )
    except BaseException:
        await run_shielded(link.aclose)
        raise


async def _remove_new_sandbox(multiplexer: Multiplexer) -> None:
    """Remove what a worker created before it failed to open a new sandbox."""
    with anyio.move_on_after(CLOSE_TIMEOUT), contextlib.suppress(SeamkitError):
        await call_supervisor(multiplexer, CLOSE, CloseRequest(ttl=None, cache_entry=None))

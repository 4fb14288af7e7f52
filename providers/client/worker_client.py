"""The host's handle on one worker: the supervisor's operations, from opening to closing."""

import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from seamkit.capabilities.errors import ProviderError, SandboxInUse, SandboxLost
from seamkit.capabilities.grant import Grant, Layout
from seamkit.capabilities.provider import Keeper, Launch, Provider
from seamkit.capabilities.settings import Protection
from seamkit.providers.client.barrier import CallBarrier
from seamkit.providers.client.call import Call, Route, call_supervisor
from seamkit.providers.client.connection import Connection, ConnectionState, call_slow_operation
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.client.errors import MasksMissing
from seamkit.providers.client.multiplexer import Multiplexer
from seamkit.providers.client.tasks import AsyncFunction, BackgroundTask, run_shielded
from seamkit.providers.portable.protocol.base import Empty
from seamkit.providers.portable.protocol.messages import supervisor as messages
from seamkit.providers.portable.protocol.messages.git_export import GitFiles

logger = logging.getLogger("seamkit")

MAX_COMPARTMENT_ID = 0xFFFF
FAILED_START_CLEANUP_TIMEOUT = 1


class LoggedNotice(str):
    """A notice that is already in the `seamkit` logger, so it must not be printed again."""


class WorkerClient(Connection):
    def __init__(
        self, provider: Provider, launch: Launch, unenforced: Collection[Protection] = ()
    ) -> None:
        super().__init__(provider, launch, unenforced)
        self.barrier: CallBarrier | None = None
        """None unless the workspace is a copy that is being synchronized."""
        self.close_callbacks: list[Callable[[], None]] = []
        """Called when the sandbox closes, after its background tasks have ended."""
        self.command_count = 0
        """How many of the user's commands are running."""
        self.has_killed_processes = False
        self._compartment_counter = itertools.count()
        self._singletons: dict[object, Any] = {}
        self._unmasked_client: WorkerClient | None = None
        self._unmasked_client_lock = anyio.Lock(fast_acquire=True)

    async def open(self, paths: Sequence[str] = ()) -> None:
        """Start the worker, and resolve `paths` into the layout. Call `aclose` even on failure."""
        self._paths_to_resolve = paths
        is_attaching = self.launch.state is not None
        self.launch = replace(self.launch, attaching=is_attaching)
        try:
            session = await self._connect()
        except SandboxInUse:
            self.launch = replace(self.launch, attaching=True)
            raise
        if is_attaching and not session.is_resumed:
            await self.aclose()
            raise SandboxLost(
                f"the sandbox {self.launch.id} is not in this target: it has expired, was "
                "destroyed, or was detached from another one"
            )
        if self.state is ConnectionState.NEW:
            self.state = ConnectionState.OPEN

    async def protect_paths(self, grant: Grant, git_files: GitFiles) -> None:
        """Have the worker mask the denied paths in `grant` until the sandbox closes."""
        request = self._protect_request = messages.ProtectPathsRequest(
            rules=[rule.to_message() for rule in grant.denies],
            roots=[*grant.read, *grant.write],
            writable_paths=list(grant.write),
            git_files=git_files,
        )
        multiplexer = await self.get_multiplexer()
        try:
            await call_slow_operation(multiplexer, messages.PROTECT_PATHS, request)
        except MasksMissing as error:
            self.abandon_target(multiplexer, error)
            await self.get_multiplexer()

    async def resolve_paths(self, paths: Sequence[str]) -> Layout:
        """Return the layout, extended with the current real path of each of `paths`."""
        request = messages.PathsRequest(paths=list(paths))
        reply = await call_supervisor(await self.get_multiplexer(), messages.RESOLVE_PATHS, request)
        real_paths = reply["real_paths"]
        if not real_paths.keys() >= set(paths):
            raise ProtocolError(real_paths, "a real path for each requested path")
        return replace(self.layout, real_paths={**self.layout.real_paths, **real_paths})

    async def find_account(self, user: str) -> messages.AccountMessage | None:
        """Return the account of `user`, or None if the sandbox already runs as that user."""
        request = messages.FindAccountRequest(user=user)
        reply = await call_supervisor(await self.get_multiplexer(), messages.FIND_ACCOUNT, request)
        return reply["account"]

    async def get_unmasked_client(self) -> WorkerClient:
        """Return a client whose worker can start a compartment without masks.

        A container's masks apply to all of it, so in that case this opens a second container.
        """
        if self.layout.has_private_tmp or not self.place.shared:
            return self
        async with self._unmasked_client_lock:
            self._require_not_closed()
            if not self._unmasked_client:
                launch = replace(
                    self.launch, id=self.launch.id + "0", ttl=None, state=None, denies=()
                )
                client = WorkerClient(self.provider, launch, self.unenforced)
                try:
                    await client.open()
                except BaseException:
                    await client.aclose()
                    raise
                self._unmasked_client = client
            return self._unmasked_client

    def get_singleton[T](self, factory: Callable[[WorkerClient], T]) -> T:
        """Return the object that `factory` creates for this client. It is called only once."""
        if factory not in self._singletons:
            self._singletons[factory] = factory(self)
        singleton: T = self._singletons[factory]
        return singleton

    def spawn(self, function: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run `function` in the background until it returns or the sandbox closes."""
        self._tasks.spawn(function, *args)

    def create_task(self, function: AsyncFunction) -> BackgroundTask:
        """Like `spawn`, but the caller retrieves the task's error with `wait`."""
        return self._tasks.create_task(function)

    def track_command(self, call: Call[Any]) -> None:
        """Count `call` in `command_count` until it ends."""

        def decrement_count() -> None:
            self.command_count -= 1

        self.command_count += 1
        call.on_done = decrement_count
        if self.barrier:
            self.barrier.wake_background()

    async def push_changes(self) -> None:
        """Wait until the sandbox has the host's changes. `Compartment` does this for its calls."""
        if self.barrier:
            await self.barrier.before_call()

    async def pull_changes(self) -> None:
        """Wait until the host has the sandbox's changes, at the cost of a round trip."""
        if self.barrier:
            await self.barrier.pull_changes()

    async def start_compartment(
        self, multiplexer: Multiplexer, grant: messages.GrantMessage, *, is_masked: bool
    ) -> Route:
        route = Route(multiplexer, next(self._compartment_counter) % MAX_COMPARTMENT_ID + 1)
        request = messages.StartCompartmentRequest(
            compartment_id=route.compartment_id, grant=grant, is_masked=is_masked
        )
        try:
            await call_supervisor(multiplexer, messages.START_COMPARTMENT, request)
        except BaseException:
            with anyio.move_on_after(FAILED_START_CLEANUP_TIMEOUT, shield=True):
                await self.stop_compartment(route)
            raise
        return route

    async def stop_compartment(self, route: Route, directory_name: str | None = None) -> None:
        request = messages.StopCompartmentRequest(
            compartment_id=route.compartment_id, directory_name=directory_name
        )
        with contextlib.suppress(ProviderError):  # A compartment exits along with its worker.
            await call_supervisor(route.multiplexer, messages.STOP_COMPARTMENT, request)

    async def kill_all_processes(self) -> None:
        """Kill every process in the sandbox. Compartments restart when they are next used."""
        self.has_killed_processes = True
        if self._session and not self._session.multiplexer.link_error:
            with contextlib.suppress(ProviderError):
                await call_supervisor(
                    self.session.multiplexer, messages.KILL_ALL_PROCESSES, Empty()
                )

    async def aclose(self, ttl: float | None = None) -> None:
        """Stop the worker. Keep the sandbox's files for `ttl` seconds, or else remove them."""
        if self.state is not ConnectionState.CLOSED:
            self.state = ConnectionState.CLOSED
            await run_shielded(partial(self._close_sandbox, ttl or None))

    async def _close_sandbox(self, ttl: float | None) -> None:
        # A container is removed when its link closes, so it must be kept first. Any other target
        # is released once no worker runs in it.
        keeps_container = ttl is not None and self._place is not None and self._place.container
        try:
            async with self._unmasked_client_lock:
                if self._unmasked_client:
                    await self._unmasked_client.aclose()
            if self._reconnect_task and isinstance(self.provider, Keeper):
                # What it creates must be released too.
                await self._reconnect_task.done_event.wait()
            if keeps_container:
                await self.kill_all_processes()
                await self._release_target(ttl)
        finally:
            await self._stop_worker(ttl)
            await self._tasks.aclose()
            for callback in self.close_callbacks:
                callback()
            for notice in self.drain_notices():
                if not isinstance(notice, LoggedNotice):
                    logger.warning("%s", notice)
        if not keeps_container:
            await self._release_target(ttl)

    async def _release_target(self, ttl: float | None) -> None:
        if not isinstance(self.provider, Keeper) or self._place is None:
            return
        if self.launch.attaching:
            await leave_target(self.provider, self.launch, ttl)
        elif ttl is None:
            await remove_target(self.provider, self.launch)
        else:
            await keep_target(self.provider, self.launch, ttl)


async def keep_target(keeper: Keeper, launch: Launch, ttl: float) -> None:
    """Have `keeper` keep the sandbox's files for `ttl` seconds."""
    await keeper.release(replace(launch, ttl=ttl, attaching=False))


async def remove_target(keeper: Keeper, launch: Launch) -> None:
    """Have `keeper` remove the sandbox's files."""
    await keeper.release(replace(launch, ttl=None, attaching=False))


async def leave_target(keeper: Keeper, launch: Launch, ttl: float | None) -> None:
    """Have `keeper` free its own resources, and leave the files to the client that holds them."""
    await keeper.release(replace(launch, ttl=ttl, attaching=True))

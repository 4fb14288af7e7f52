"""The host's handle on a compartment: a fork of the worker that is confined to one grant."""

import itertools
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import anyio
import anyio.lowlevel

from seamkit.capabilities.errors import InvalidArgument, ProviderError
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.grant import Grant, Layout
from seamkit.capabilities.syntax import WORKSPACE
from seamkit.providers.client.call import Call, Reply, Route, wait_for_reply
from seamkit.providers.client.connection import ConnectionState
from seamkit.providers.client.conversions import build_grant_message
from seamkit.providers.client.decoding import MAX_PATH_LENGTH
from seamkit.providers.client.errors import MasksMissing, NotStarted
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.paths import add_trailing_slash, is_within
from seamkit.providers.portable.protocol.base import Operation
lazy from seamkit.providers.network.proxy import HttpProxy

MAX_NOTICE_LENGTH = 200
WORKSPACE_COMPARTMENT_NAME = "workspace-copy"

# The other surrogates are allowed, because they encode bytes that are not UTF-8.
_INVALID_PATH_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")

# Above the ephemeral port range. A target may share the host's loopback interface, so each host
# process starts at a random offset.
_FIRST_PROXY_PORT, _PROXY_PORT_COUNT = 61000, 4500
_proxy_port_offsets = itertools.count(int.from_bytes(os.urandom(2)))


class Compartment:
    def __init__(
        self,
        worker_client: WorkerClient,
        grant: Grant,
        *,
        is_masked: bool = True,
        is_internal: bool = False,
    ) -> None:
        """An internal compartment can start while the sandbox is closing, and causes no sync."""
        self.worker_client = worker_client
        self.grant = grant
        self.is_masked = is_masked
        self.proxy_port: int | None = None
        """It stays the same across restarts, because shell sessions store it in their variables."""
        if grant.hosts and is_masked:
            self.proxy_port = _FIRST_PROXY_PORT + next(_proxy_port_offsets) % _PROXY_PORT_COUNT
        self._is_internal = is_internal
        self._is_closed = False
        self._route: Route | None = None
        self._start_lock = anyio.Lock(fast_acquire=True)
        self._start_callbacks: list[Callable[[Route], None]] = []
        self._approved_compartment: Compartment | None = None

    @property
    def layout(self) -> Layout:
        return self.worker_client.layout

    @cached_property
    def proxy(self) -> HttpProxy:
        assert self.proxy_port, "the grant allows no host"
        proxy = HttpProxy(
            self.proxy_port,
            self.grant.hosts,
            spawn=self.worker_client.spawn,
            notify=self.worker_client.notify,
        )
        self.add_start_callback(proxy.start_accepting)
        return proxy

    def get_absolute_path(self, path: StrPath) -> str:
        """Return `path` in the target. ".." is kept, since it may follow a symlink."""
        text = os.fspath(path)
        if (
            not isinstance(text, str)
            or _INVALID_PATH_CHARACTER.search(text)
            or len(text) > MAX_PATH_LENGTH
        ):
            raise InvalidArgument(
                f"a path is text of at most {MAX_PATH_LENGTH} characters, without NUL or a lone "
                f"surrogate, not {text!r:.80}"
            )
        workspace = self.worker_client.layout.workspace
        if not text.startswith("/"):
            return workspace if text in ("", ".") else add_trailing_slash(workspace) + text
        if text.startswith("//"):
            text = "/" + text.lstrip("/")
        if is_within(text, WORKSPACE) and not is_within(text, workspace):
            text = text[len(WORKSPACE) :].lstrip("/")
        return workspace if text in ("", ".") else posixpath.join(workspace, text)

    async def call[RequestT, ReplyT](
        self, operation: Operation[RequestT, ReplyT], request: RequestT, data: bytes = b""
    ) -> Reply[ReplyT]:
        return await wait_for_reply(await self.start_call(operation, request, data))

    def stream[RequestT, ReplyT](
        self, operation: Operation[RequestT, ReplyT], request: RequestT, data: bytes = b""
    ) -> _CallContextManager[RequestT, ReplyT]:
        """Return a context manager that starts a call and closes it on exit."""
        return _CallContextManager(self, operation, request, data)

    async def start_call[RequestT, ReplyT](
        self, operation: Operation[RequestT, ReplyT], request: RequestT, data: bytes = b""
    ) -> Call[ReplyT]:
        """Start a call, which the caller must close."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        barrier = None if self._is_internal else self.worker_client.barrier
        if barrier:
            self._require_open()
            await barrier.before_call()
        route = self._route
        if not route or route.multiplexer.link_error or self.worker_client.is_reconnecting:
            route = await self.ensure_started()
        pull_changes = self._pull_changes if barrier and not operation.is_read_only else None
        return Call(operation, request, data, self._reroute, pull_changes).start(route)

    async def ensure_started(self) -> Route:
        """Return the compartment's route, after reconnecting and starting it if necessary."""
        self._require_open()
        # Before the lock, so that all callers share a failure.
        await self.worker_client.get_multiplexer()
        async with self._start_lock:
            multiplexer = await self.worker_client.get_multiplexer()
            self._require_open()
            if not self._route or self._route.multiplexer is not multiplexer:
                grant = build_grant_message(self.grant, self.proxy_port)
                self._route = await self.worker_client.start_compartment(
                    multiplexer, grant, is_masked=self.is_masked
                )
                for callback in self._start_callbacks:
                    callback(self._route)
            return self._route

    def add_start_callback(self, callback: Callable[[Route], None]) -> None:
        """Call `callback` at every start of the compartment, and immediately if it is running."""
        self._start_callbacks.append(callback)
        if self._route:
            callback(self._route)

    async def get_approved_compartment(self) -> Compartment:
        """Return the compartment for an approved file call, in which `ask` paths are not masked."""
        if not any(rule.asks for rule in self.grant.denies):
            return self
        if not self._approved_compartment:
            denies = tuple(rule for rule in self.grant.denies if not rule.asks)
            client = await self.worker_client.get_unmasked_client()
            self._approved_compartment = self._approved_compartment or Compartment(
                client, replace(self.grant, denies=denies), is_masked=False
            )
        return self._approved_compartment

    async def aclose(self) -> None:
        """Kill the compartment's processes, and remove its HOME and temporary files."""
        self._is_closed = True
        route, self._route = self._route, None
        if self._approved_compartment:
            await self._approved_compartment.aclose()
        if route and not route.multiplexer.link_error:
            await self.worker_client.stop_compartment(
                route, self.grant.compartment_name if self.is_masked else None
            )

    async def _pull_changes(self) -> None:
        if barrier := self.worker_client.barrier:
            if not self.is_masked:  # The supervisor's watches do not reach below a mask.
                barrier.invalidate_sandbox()
            await barrier.after_call()

    def _require_open(self) -> None:
        # A change made after the workspace was last copied back would be lost.
        is_closing = self.worker_client.state is not ConnectionState.OPEN
        if self._is_closed or (is_closing and not self._is_internal):
            raise ProviderError("the sandbox is closed, or the plugin was unloaded")

    async def _reroute(self, route: Route, error: NotStarted) -> Route:
        if isinstance(error, MasksMissing):
            self.worker_client.abandon_target(route.multiplexer, error)
        elif self._route == route:
            self._route = None
            if self.is_masked and not self.worker_client.has_killed_processes:
                self.worker_client.notify(str(error)[:MAX_NOTICE_LENGTH])
        return await self.ensure_started()


async def start_compartment(worker_client: WorkerClient, grant: Grant) -> Compartment:
    compartment = Compartment(worker_client, grant)
    await compartment.ensure_started()
    return compartment


def get_workspace_compartment(worker_client: WorkerClient) -> Compartment:
    """Return the unmasked compartment that copies the workspace. No user command may run in it."""
    return worker_client.get_singleton(_create_workspace_compartment)


def _create_workspace_compartment(worker_client: WorkerClient) -> Compartment:
    layout = worker_client.layout
    directory = f"{layout.compartments_directory}/{WORKSPACE_COMPARTMENT_NAME}"
    home = f"{directory}/home"
    tmp = "/tmp" if layout.has_private_tmp else f"{directory}/tmp"
    grant = Grant(
        WORKSPACE_COMPARTMENT_NAME,
        read=layout.system_paths,
        write=(layout.workspace, *layout.git_directories),
        private=(home, tmp),
        home=home,
        tmp=tmp,
    )
    return Compartment(worker_client, grant, is_masked=False, is_internal=True)


class _CallContextManager[RequestT, ReplyT]:
    def __init__(
        self,
        compartment: Compartment,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        data: bytes,
    ) -> None:
        self._compartment = compartment
        self._operation, self._request, self._data = operation, request, data

    async def __aenter__(self) -> Call[ReplyT]:
        self._call = await self._compartment.start_call(self._operation, self._request, self._data)
        return self._call

    async def __aexit__(self, *exc_info: object) -> None:
        await self._call.aclose()

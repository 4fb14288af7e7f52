"""The blocking counterparts of `Sandbox`, `Narrowed` and `seamkit.open`."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Unpack

from anyio.from_thread import start_blocking_portal

from seamkit.blocking.bridge import BlockingWrapper, make_blocking, make_blocking_factory
from seamkit.blocking.context import SyncContext, SyncSeams
from seamkit.capabilities.grant import Layout
from seamkit.capabilities.guards import StreamRedaction
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.tools import Tool, Tools
from seamkit.config import Config, ConfigSource
from seamkit.core.sandbox import Options, Sandbox, start
from seamkit.plugins.discovery import Plugin
from seamkit.policies.enforcer import PolicyEnforcer
from seamkit.policies.policy import Policy
from seamkit.providers.network.ports import Ports
lazy from seamkit.core.narrowed import Narrowed


class SyncPorts(BlockingWrapper[Ports]):
    forward = make_blocking(Ports.forward)
    close = make_blocking(Ports.close)

    @property
    def forwarded(self) -> dict[int, int]:
        return self.inner.forwarded


class SyncTools(BlockingWrapper[Tools]):
    call = make_blocking(Tools.call)

    def list(self) -> Sequence[Tool]:
        return self.inner.list()

    def watch(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Like `Tools.watch`. `callback` runs in the event loop's thread, and must not block."""
        return self.inner.watch(callback)


class SyncView[Inner: Sandbox | Narrowed](SyncSeams[Inner]):
    """The members that a sandbox and a narrowed view have in common."""

    @property
    def tools(self) -> SyncTools:
        return SyncTools(self.portal, self.inner.tools)

    @property
    def services(self) -> Mapping[str, Any]:
        return self.inner.services

    @contextmanager
    def narrowed(self, manifest: Manifest) -> Iterator[SyncView[Narrowed]]:
        with self.portal.wrap_async_context_manager(self.inner.narrowed(manifest)) as view:
            yield SyncView(self.portal, view)


class SyncSandbox(SyncView[Sandbox]):
    as_user = make_blocking_factory(SyncContext, Sandbox.as_user)
    locate = make_blocking(Sandbox.locate)
    load = make_blocking(Sandbox.load)
    unload = make_blocking(Sandbox.unload)
    swap = make_blocking(Sandbox.swap)
    detach = make_blocking(Sandbox.detach)
    destroy = make_blocking(Sandbox.destroy)
    sync = make_blocking(Sandbox.sync)
    undo = make_blocking(Sandbox.undo)
    checkpoint = make_blocking(Sandbox.checkpoint)
    diff = make_blocking(Sandbox.diff)
    restore = make_blocking(Sandbox.restore)

    @property
    def ports(self) -> SyncPorts:
        return SyncPorts(self.portal, self.inner.ports)

    @property
    def plugins(self) -> Mapping[str, Plugin]:
        return self.inner.plugins

    @property
    def id(self) -> str:
        return self.inner.id

    @property
    def config(self) -> Config:
        return self.inner.config

    @property
    def layout(self) -> Layout:
        return self.inner.layout

    @property
    def policy(self) -> Policy:
        return self.inner.policy

    @property
    def enforcers(self) -> Mapping[str, PolicyEnforcer]:
        return self.inner.enforcers

    @property
    def tmp(self) -> str:
        return self.inner.tmp

    @property
    def closed(self) -> bool:
        return self.inner.closed

    def redact(self, text: str) -> str:
        return self.inner.redact(text)

    def redact_stream(self) -> StreamRedaction:
        return self.inner.redact_stream()


@contextmanager
def open_sync(config: ConfigSource = None, **options: Unpack[Options]) -> Iterator[SyncSandbox]:
    """The blocking counterpart of `seamkit.open`. Any thread may use the sandbox."""
    owner_pid = os.getpid()

    def close_sandbox() -> None:
        # A forked child does not own the sandbox, and has no event loop thread.
        if os.getpid() == owner_pid:
            portal.call(sandbox.aclose)

    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal(name="seamkit"))
        sandbox = portal.call(partial(start, config, **options))
        stack.callback(close_sandbox)
        # Close at exit if the block is never left. After atexit, the loop's thread cannot run.
        stack.callback(atexit.unregister, atexit.register(stack.close))
        yield SyncSandbox(portal, sandbox)

"""The sandbox interface that the backends depend on."""

from typing import Protocol

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.grant import Layout
from seamkit.capabilities.shell import Shell
from seamkit.capabilities.subprocess import Subprocess


class Seams(Protocol):
    """The seams that both a sandbox and the result of its `as_user` provide."""

    @property
    def fs(self) -> FileSystem: ...

    @property
    def subprocess(self) -> Subprocess: ...

    @property
    def shell(self) -> Shell: ...


class AsyncSandbox(Seams, Protocol):
    """The part of `seamkit.Sandbox` that the backends use."""

    @property
    def id(self) -> str: ...

    @property
    def tools(self) -> object: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def tmp(self) -> str: ...

    @property
    def closed(self) -> bool: ...

    def redact(self, text: str) -> str: ...

    async def locate(self, path: str) -> tuple[str, str]: ...

    async def as_user(self, user: str) -> Context: ...

    async def aclose(self) -> None: ...


def require_async_sandbox(sandbox: object) -> None:
    """Raise `InvalidArgument` if `sandbox` comes from `seamkit.open_sync`."""
    if hasattr(sandbox, "portal"):
        raise InvalidArgument("this framework is async: use seamkit.open, not seamkit.open_sync")

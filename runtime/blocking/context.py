"""The blocking counterpart of `Context`."""

from collections.abc import Mapping
from typing import Any, Protocol

from seamkit.blocking.bridge import BlockingWrapper
from seamkit.blocking.seams import SyncFileSystem, SyncLLM, SyncShell, SyncSubprocess
from seamkit.capabilities.context import Context
from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Shell
from seamkit.capabilities.subprocess import Subprocess


class HasSeams(Protocol):
    """A `Context`, a `Sandbox` or a `Narrowed` view."""

    @property
    def fs(self) -> FileSystem: ...

    @property
    def subprocess(self) -> Subprocess: ...

    @property
    def shell(self) -> Shell: ...

    @property
    def llm(self) -> LLM: ...


class SyncSeams[Inner: HasSeams](BlockingWrapper[Inner]):
    @property
    def fs(self) -> SyncFileSystem:
        return SyncFileSystem(self.portal, self.inner.fs)

    @property
    def subprocess(self) -> SyncSubprocess:
        return SyncSubprocess(self.portal, self.inner.subprocess)

    @property
    def shell(self) -> SyncShell:
        return SyncShell(self.portal, self.inner.shell)

    @property
    def llm(self) -> SyncLLM:
        return SyncLLM(self.portal, self.inner.llm)


class SyncContext(SyncSeams[Context]):
    """A `Context` with blocking methods, which a non-async tool receives."""

    @property
    def workspace(self) -> str:
        return self.inner.workspace

    @property
    def tmp(self) -> str:
        return self.inner.tmp

    @property
    def secrets(self) -> Mapping[str, str]:
        return self.inner.secrets

    @property
    def state(self) -> dict[str, Any]:
        return self.inner.state

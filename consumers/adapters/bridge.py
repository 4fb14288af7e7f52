"""A sandbox's tools, callable from any thread or event loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from seamkit.capabilities.guards import Approver
from seamkit.capabilities.tools import Tool, ToolResult, Tools
from seamkit.consumers.loops import AnySandbox, SandboxLoop

type ToolArguments = Mapping[str, Any] | str | None


class ToolBridge:
    """Implements `Tools`. Each call runs on the sandbox's loop and is cancelled with its caller."""

    def __init__(self, box: AnySandbox) -> None:
        self._sandbox_loop = SandboxLoop(box)
        self._tools: Tools = self._sandbox_loop.box.tools

    def list(self) -> Sequence[Tool]:
        return self._tools.list()

    def watch(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Never call `callback`: the frameworks poll `list` and do not subscribe to changes."""
        return nullcontext()

    async def call(
        self, name: str | Tool, arguments: ToolArguments = None, *, approver: Approver | None = None
    ) -> ToolResult:
        call_tool = partial(self._tools.call, name, arguments, approver=approver)
        return await self._sandbox_loop.run_async(call_tool)

    def call_sync(self, name: str, arguments: ToolArguments = None) -> ToolResult:
        return self._sandbox_loop.run_sync(partial(self._tools.call, name, arguments))

"""A sandbox's tools. A call is validated, authorized and run, and its result is redacted."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple
lazy import difflib

import anyio.lowlevel
lazy from pydantic_core import to_jsonable_python

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import ConfigError, InvalidArgument
from seamkit.capabilities.guards import Approver, Enforcer, ToolRequest
from seamkit.capabilities.tools import Tool, ToolResult
from seamkit.core.tool_execution import create_error_result, escape_invalid_utf8, execute_tool
from seamkit.policies.approval import current_approver

MAX_RESULT_LENGTH = 30_000
MAX_NOTICES_LENGTH = 1500


class RegisteredTool(NamedTuple):
    """A tool, with the enforcer and the context of the plugin that registered it."""

    tool: Tool
    enforcer: Enforcer
    context: Context


class ToolRegistry:
    def __init__(
        self,
        redact: Callable[[str], str],
        take_notices: Callable[[], Sequence[str]],
        bind_direct_tool: Callable[[Tool], RegisteredTool],
        track_call: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> None:
        """`bind_direct_tool` is applied to an unregistered `Tool` that is passed to `call`.

        Each call runs inside the context manager that `track_call` returns.
        """
        self.registered_tools: dict[str, RegisteredTool] = {}
        self.event_loop = anyio.lowlevel.current_token().native_token
        """The event loop that calls must run on. An adapter in another thread submits to it."""
        self._redact, self._take_notices = redact, take_notices
        self._bind_direct_tool, self._track_call = bind_direct_tool, track_call
        self._snapshot: Sequence[Tool] | None = None
        self._watchers: list[Callable[[], object]] = []

    def register_tool(self, entry: RegisteredTool) -> Callable[[], object]:
        """Add `entry`, and return a function that removes it."""
        name = entry.tool.name
        if name in self.registered_tools:
            first, second = self.registered_tools[name].enforcer.plugin, entry.enforcer.plugin
            if first == second:
                raise ConfigError(f"the plugin {first} has two tools called {name}")
            raise ConfigError(f"the plugins {first} and {second} both have a tool called {name}")
        self.registered_tools[name] = entry
        self._notify_watchers()
        return partial(self._unregister_tool, name)

    @contextmanager
    def watch(self, callback: Callable[[], object]) -> Iterator[None]:
        self._watchers.append(callback)
        try:
            yield
        finally:
            self._watchers.remove(callback)

    @contextmanager
    def freeze_listing(self) -> Iterator[None]:
        """Within the block, `list` returns the current tools and watchers are not notified."""
        self._snapshot = self.list()
        try:
            yield
        finally:
            self._snapshot = None
            self._notify_watchers()

    def list(self) -> Sequence[Tool]:
        if self._snapshot is not None:
            return [*self._snapshot]
        return [entry.tool for entry in self.registered_tools.values()]

    async def call(
        self,
        name: str | Tool,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        approver: Approver | None = None,
    ) -> ToolResult:
        token = current_approver.set(approver or current_approver.get())
        try:
            async with self._track_call():
                result = await _run_tool(self._find_tool(name), arguments)
        except Exception as error:
            result = create_error_result(error)
        finally:
            current_approver.reset(token)
        notices = "".join(f"\n[note: {notice}]" for notice in self._take_notices())
        notices = self._redact(notices)[:MAX_NOTICES_LENGTH]
        text = _truncate_middle(self._redact(result.text), MAX_RESULT_LENGTH - len(notices))
        text += notices
        if not text.isascii():  # A model's API would reject a file name that is not UTF-8.
            text = escape_invalid_utf8(text)
        return result if text == result.text else replace(result, text=text)

    def _unregister_tool(self, name: str) -> None:
        del self.registered_tools[name]
        self._notify_watchers()

    def _notify_watchers(self) -> None:
        if self._snapshot is None:
            for callback in tuple(self._watchers):
                callback()

    def _find_tool(self, name: str | Tool) -> RegisteredTool:
        if isinstance(name, Tool):
            return self._bind_direct_tool(name)
        if entry := self.registered_tools.get(name):
            return entry
        if not self.registered_tools:
            raise InvalidArgument("there are no tools: the sandbox is closed, or has no plugins")
        if matches := difflib.get_close_matches(name[:100], self.registered_tools, 1):
            hint = f"Did you mean {matches[0]}?"
        else:
            hint = f"Available tools: {', '.join(self.registered_tools)}."
        raise InvalidArgument(f"there is no tool called {name!r:.100}. {hint}")


async def _run_tool(
    entry: RegisteredTool, raw_arguments: Mapping[str, Any] | str | None
) -> ToolResult:
    tool = entry.tool
    # Copied, so that the caller cannot mutate the arguments after they are authorized.
    arguments = {
        name: value if isinstance(value, str | int | float | None) else copy.deepcopy(value)
        for name, value in tool.argument_validator.validate(raw_arguments).items()
    }
    request = ToolRequest(entry.enforcer.plugin, tool.name, _freeze_value(arguments))
    async with entry.enforcer.authorize_request(request) as outcome:
        result = await execute_tool(tool, entry.context, arguments)
        if not isinstance(result.text, str):
            raise TypeError(f"a ToolResult's text must be a str, not {result.text!r:.80}")
        outcome.summary = "error" if result.is_error else "ok"
    return result


def _freeze_value(value: Any) -> Any:
    """Return a deeply immutable copy of `value`, for the guards."""
    if isinstance(value, str | int | float | bytes | None):
        return value
    if isinstance(value, Mapping):
        return MappingProxyType({key: _freeze_value(item) for key, item in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(map(_freeze_value, value))
    return _freeze_value(to_jsonable_python(value, fallback=repr))


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half = max_length // 2 - 40
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters omitted]\n{text[-half:]}"

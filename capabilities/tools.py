"""Tools: functions that a model may call, implemented on the seams."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, overload

# Lazy, because importing pydantic takes longer than opening a sandbox.
lazy from seamkit.capabilities.arguments import ArgumentValidator
lazy from seamkit.capabilities.guards import Approver


@dataclass(frozen=True, slots=True)
class Image:
    data: bytes = field(repr=False)
    media_type: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    rule: str | None = None
    """The name of the rule that denied the call, or None."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    function: Callable[..., Any]
    """Called with a `Context` if async, otherwise a `SyncContext`, and keyword arguments."""
    read_only: bool = False
    idempotent: bool = False
    """Whether a call whose outcome is unknown is safe to retry."""
    timeout: float | None = None
    schema: Mapping[str, Any] | None = None
    """A JSON Schema for the arguments, used instead of the function's signature."""

    @property
    def input_schema(self) -> dict[str, Any]:
        return self.argument_validator.schema

    @cached_property
    def argument_validator(self) -> ArgumentValidator:
        return ArgumentValidator(self.name, self.function, self.schema)


class Tools(Protocol):
    def list(self) -> Sequence[Tool]: ...

    def watch(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the block, call `callback` whenever a tool is added or removed."""

    def call(
        self,
        name: str | Tool,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        approver: Approver | None = None,
    ) -> Awaitable[ToolResult]:
        """Run a tool. `arguments` may be JSON text. Failures and denials are returned as results.

        If `name` is a `Tool`, it is authorized and run as a direct call, and is not registered.
        `approver` replaces the sandbox's approver for this call.
        """


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    timeout: float | None = None,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    timeout: float | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Create a tool. The signature defines its schema, and the docstring its description."""
    if function is not None and not callable(function):
        raise TypeError(f"tool takes a function. For a name, write tool(name={function!r:.80})")

    def decorate(function: Callable[..., Any]) -> Tool:
        description = inspect.getdoc(function) or ""
        return Tool(
            name or function.__name__, description, function, read_only, idempotent, timeout
        )

    return decorate(function) if function else decorate

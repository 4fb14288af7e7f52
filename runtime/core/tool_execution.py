"""Runs a tool's function and converts its outcome, in the host or in a confined plugin."""

import inspect
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import anyio
lazy from pydantic_core import to_json

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import ConnectionLost, Denied, FileError, TimedOut
from seamkit.capabilities.tools import Image, Tool, ToolResult
lazy from seamkit.blocking.tools import run_tool_in_thread


async def execute_tool(tool: Tool, context: Context, arguments: dict[str, Any]) -> ToolResult:
    """Run `tool` with validated `arguments`. Retry an idempotent tool once on `ConnectionLost`."""
    try:
        return await _execute_once(tool, context, arguments)
    except ConnectionLost:
        if not tool.idempotent:
            raise
        return await _execute_once(tool, context, arguments)


async def _execute_once(tool: Tool, context: Context, arguments: dict[str, Any]) -> ToolResult:
    if inspect.iscoroutinefunction(tool.function):
        call = partial(tool.function, context, **arguments)
    else:
        call = partial(run_tool_in_thread, tool.function, context, arguments)
    if tool.timeout is None:
        return _convert_return_value(await call())
    with anyio.move_on_after(tool.timeout):
        return _convert_return_value(await call())
    raise TimedOut(f"{tool.name} did not finish within {tool.timeout:g} s")


def create_error_result(error: Exception) -> ToolResult:
    if isinstance(error, Denied):
        return ToolResult(f"Denied: {error}", is_error=True, rule=error.rule)
    text = str(error)
    if isinstance(error, FileError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return ToolResult(f"{type(error).__name__}: {text}", is_error=True)


def escape_invalid_utf8(value: str | bytes) -> str:
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return data.decode(errors="backslashreplace")


def _convert_return_value(value: object) -> ToolResult:
    match value:
        case ToolResult():
            return value
        case str():
            return ToolResult(value)
        case bytes():
            return ToolResult(escape_invalid_utf8(value))
        case Image():
            return ToolResult("", images=(value,))
        case list() | tuple() if any(isinstance(item, Image) for item in value):
            parts = [_convert_return_value(item) for item in value]
            text = "\n".join(part.text for part in parts if part.text)
            return ToolResult(text, images=tuple(image for part in parts for image in part.images))
        case None:
            return ToolResult("Done.")
    return ToolResult(to_json(_escape_strings(value), fallback=repr, bytes_mode="base64").decode())


def _escape_strings(value: Any) -> Any:
    """Recursively convert what JSON cannot represent: bytes, and file names that are not UTF-8."""
    if isinstance(value, str | bytes):
        return escape_invalid_utf8(value)
    if isinstance(value, list | tuple):
        return [_escape_strings(item) for item in value]
    if isinstance(value, Mapping):
        return {
            escape_invalid_utf8(key) if isinstance(key, str) else key: _escape_strings(item)
            for key, item in value.items()
        }
    if is_dataclass(value) and not hasattr(value, "__pydantic_serializer__"):
        return {field.name: _escape_strings(getattr(value, field.name)) for field in fields(value)}
    return value

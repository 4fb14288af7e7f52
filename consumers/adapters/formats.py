"""Tool schemas and a dispatcher in each model API's format, for a hand-written agent loop.

No SDK is imported. A reply may be the SDK's object or its JSON.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.tools import Tool, ToolResult
from seamkit.consumers.adapters.bridge import ToolArguments, ToolBridge
from seamkit.consumers.images import encode_base64, encode_data_url
from seamkit.consumers.loops import AnySandbox

# Any, so that the lists are assignable to the SDKs' parameters, which are TypedDicts.
type Json = Any


class _ToolCall(NamedTuple):
    id: str
    name: str
    arguments: ToolArguments


class _CompletedCall(NamedTuple):
    id: str
    result: ToolResult


class _ToolFormat(ABC):
    def __init__(self, box: AnySandbox) -> None:
        self._bridge = ToolBridge(box)

    def schemas(self) -> list[Json]:
        """Return the value of the request's `tools` parameter."""
        return [self._format_schema(tool) for tool in self._bridge.list()]

    async def dispatch(self, reply: object) -> list[Json]:
        """Run the tool calls in `reply` in order, and return the messages to append after it.

        The list is empty if the model called no tool.
        """
        completed_calls = [
            _CompletedCall(call.id, await self._bridge.call(call.name, call.arguments))
            for call in self._parse_calls(reply)
        ]
        return self._format_results(completed_calls)

    def dispatch_sync(self, reply: object) -> list[Json]:
        """The blocking version of `dispatch`, for a sandbox from `seamkit.open_sync`."""
        completed_calls = [
            _CompletedCall(call.id, self._bridge.call_sync(call.name, call.arguments))
            for call in self._parse_calls(reply)
        ]
        return self._format_results(completed_calls)

    @abstractmethod
    def _format_schema(self, tool: Tool) -> Json: ...

    @abstractmethod
    def _parse_calls(self, reply: object) -> list[_ToolCall]: ...

    @abstractmethod
    def _format_results(self, calls: list[_CompletedCall]) -> list[Json]: ...


class OpenAIChatTools(_ToolFormat):
    """The Chat Completions format. The reply is `completion.choices[0].message`."""

    def _format_schema(self, tool: Tool) -> Json:
        return {"type": "function", "function": _format_function(tool)}

    def _parse_calls(self, reply: object) -> list[_ToolCall]:
        _require_field(reply, "role", "completion.choices[0].message")
        return [
            _ToolCall(
                id=_get_field(call, "id"),
                name=_get_field(function, "name"),
                arguments=_get_field(function, "arguments"),
            )
            for call in _get_field(reply, "tool_calls") or ()
            if (function := _get_field(call, "function"))
        ]

    def _format_results(self, calls: list[_CompletedCall]) -> list[Json]:
        messages: list[Json] = [
            {"role": "tool", "tool_call_id": call.id, "content": call.result.text} for call in calls
        ]
        # A tool message cannot contain an image, and the tool messages must be consecutive.
        image_parts = [
            part
            for call in calls
            for image in call.result.images
            for part in (
                {"type": "text", "text": f"An image from the tool call {call.id}:"},
                {"type": "image_url", "image_url": {"url": encode_data_url(image)}},
            )
        ]
        if image_parts:
            messages.append({"role": "user", "content": image_parts})
        return messages


class OpenAIResponsesTools(_ToolFormat):
    """The Responses API format. The reply is the response."""

    def _format_schema(self, tool: Tool) -> Json:
        return {"type": "function", **_format_function(tool), "strict": False}

    def _parse_calls(self, reply: object) -> list[_ToolCall]:
        return [
            _ToolCall(
                id=_get_field(item, "call_id"),
                name=_get_field(item, "name"),
                arguments=_get_field(item, "arguments"),
            )
            for item in _require_field(reply, "output", "the response")
            if _get_field(item, "type") == "function_call"
        ]

    def _format_results(self, calls: list[_CompletedCall]) -> list[Json]:
        return [
            {
                "type": "function_call_output",
                "call_id": call.id,
                "output": self._format_output(call.result),
            }
            for call in calls
        ]

    def _format_output(self, result: ToolResult) -> Json:
        if not result.images:
            return result.text
        return _format_text_blocks("input_text", result) + [
            {"type": "input_image", "image_url": encode_data_url(image)} for image in result.images
        ]


class AnthropicTools(_ToolFormat):
    """The Messages API format. The reply is the message."""

    def _format_schema(self, tool: Tool) -> Json:
        return {
            "name": tool.name,
            "description": tool.description,
            "input_schema": tool.input_schema,
        }

    def _parse_calls(self, reply: object) -> list[_ToolCall]:
        return [
            _ToolCall(
                id=_get_field(block, "id"),
                name=_get_field(block, "name"),
                arguments=_get_field(block, "input"),
            )
            for block in _require_field(reply, "content", "the message")
            if _get_field(block, "type") == "tool_use"
        ]

    def _format_results(self, calls: list[_CompletedCall]) -> list[Json]:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": self._format_content(call.result),
                "is_error": call.result.is_error,
            }
            for call in calls
        ]
        return [{"role": "user", "content": blocks}] if blocks else []

    def _format_content(self, result: ToolResult) -> Json:
        blocks = _format_text_blocks("text", result)
        for image in result.images:
            source = {
                "type": "base64",
                "media_type": image.media_type,
                "data": encode_base64(image),
            }
            blocks.append({"type": "image", "source": source})
        return blocks


def _format_function(tool: Tool) -> dict[str, Json]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}


def _format_text_blocks(block_type: str, result: ToolResult) -> list[Json]:
    """Return one text block, or none if the text is empty: the APIs reject an empty block."""
    return [{"type": block_type, "text": result.text}] if result.text else []


def _get_field(value: object, name: str) -> Json:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _require_field(reply: object, name: str, expected_object: str) -> Json:
    """Raise if the field is missing, so that a wrong object is not read as "no tool calls"."""
    if (value := _get_field(reply, name)) is None:
        raise InvalidArgument(
            f"reply, of type {type(reply).__name__}, has no field {name!r}. Pass {expected_object}."
        )
    return value

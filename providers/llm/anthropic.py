"""The provider for Anthropic's Messages API: Anthropic, DeepSeek, llama.cpp."""

import base64
import json
import os
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import anthropic
from anthropic.types import RawMessageStreamEvent

from seamkit.capabilities.llm import (
    Delta,
    FinishReason,
    Message,
    Prompt,
    Reply,
    Route,
    ToolCall,
    Usage,
)
from seamkit.providers.llm.http import Endpoint, sanitize_arguments, sanitize_body

DEFAULT_MAX_TOKENS = 8192
"""The API has no default."""

_FINISH_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}

Block = dict[str, Any]


class AnthropicModel:
    def __init__(self, name: str, route: Route) -> None:
        self.name = route.model
        self._route = route
        self._endpoint = Endpoint(name, route)
        headers = self._endpoint.build_headers(anthropic.omit)
        if route.base_url or os.environ.get("ANTHROPIC_BASE_URL"):
            # The SDK sends the key as a bearer token; compatible servers read this header.
            headers["X-Api-Key"] = self._endpoint.key
        self._client = anthropic.AsyncAnthropic(
            api_key=self._endpoint.key,
            base_url=route.base_url,
            timeout=anthropic.Timeout(route.timeout, connect=min(route.timeout, 10)),
            max_retries=0,
            default_headers=headers,
            # A redirect would send X-Api-Key to the host in its Location header.
            http_client=anthropic.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self._messages = self._client.messages

    async def aclose(self) -> None:
        await self._client.close()

    async def generate(self, prompt: Prompt, emit: Callable[[Delta], None]) -> Reply:
        with self._endpoint.translate_errors(anthropic.APIError, is_streaming=False):
            events = await self._messages.create(
                **sanitize_body(self._build_request(prompt)), stream=True
            )
        builder = _ReplyBuilder(emit)
        with self._endpoint.translate_errors(anthropic.APIError, is_streaming=True):
            async with events:
                async for event in events:
                    builder.add_event(event)
            message = builder.build_message()
        if builder.stop_reason not in _FINISH_REASONS:
            raise self._endpoint.create_incomplete_reply_error(
                builder.stop_reason, events.response.headers
            )
        return Reply(
            message, _FINISH_REASONS[builder.stop_reason], builder.build_usage(), self.name
        )

    def _build_request(self, prompt: Prompt) -> dict[str, Any]:
        temperature = {} if prompt.temperature is None else {"temperature": prompt.temperature}
        request = {
            "model": self.name,
            "max_tokens": prompt.max_tokens or DEFAULT_MAX_TOKENS,
            "system": "\n\n".join(
                message.content for message in prompt.messages if message.role == "system"
            ),
            "messages": _encode_turns(
                [message for message in prompt.messages if message.role != "system"]
            ),
            "tools": [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.input_schema,
                }
                for tool in prompt.tools
            ],
            "extra_body": {**self._route.extra_body, **temperature},
        }
        return {key: value for key, value in request.items() if value}


class _ReplyBuilder:
    """Accumulates events. The SDK's accumulator would silently repair truncated arguments."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self.stop_reason = ""
        self._emit = emit
        self._blocks: dict[int, Block] = {}
        self._token_counts: dict[str, Any] = {}

    def add_event(self, event: RawMessageStreamEvent) -> None:
        if event.type == "message_start" and event.message.usage:
            self._token_counts = event.message.usage.to_dict(exclude_none=True, warnings=False)
        elif event.type == "content_block_start":
            self._blocks[event.index] = event.content_block.to_dict(warnings=False)
        elif event.type == "content_block_delta":
            self._apply_delta(self._blocks[event.index], event.delta.to_dict(warnings=False))
        elif event.type == "message_delta":
            self.stop_reason = event.delta.stop_reason or self.stop_reason
            if event.usage:
                self._token_counts |= event.usage.to_dict(exclude_none=True, warnings=False)

    def build_message(self) -> Message:
        calls = tuple(
            ToolCall(
                block["id"],
                block["name"],
                block.get("partial_json") or json.dumps(block.get("input") or {}),
            )
            for block in self._filter_blocks("tool_use")
        )
        thinking = self._filter_blocks("thinking", "redacted_thinking")
        if self.stop_reason == "max_tokens":  # The API rejects a block without its signature.
            thinking = [block for block in thinking if block.get("signature") or block.get("data")]
        return Message(
            "assistant",
            "".join(block.get("text", "") for block in self._filter_blocks("text")),
            tool_calls=calls,
            reasoning="".join(
                block.get("thinking", "") for block in self._filter_blocks("thinking")
            ),
            signed_reasoning=tuple(thinking),
        )

    def build_usage(self) -> Usage:
        get_count = self._token_counts.get
        cached_tokens = get_count("cache_read_input_tokens", 0)
        uncached_tokens = get_count("input_tokens", 0) + get_count("cache_creation_input_tokens", 0)
        return Usage(uncached_tokens + cached_tokens, get_count("output_tokens", 0), cached_tokens)

    def _apply_delta(self, block: Block, delta: dict[str, Any]) -> None:
        for key in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
            block[key] = (block.get(key) or "") + delta[key]
        if delta.get("text"):
            self._emit(Delta("text", delta["text"]))
        if delta.get("thinking"):
            self._emit(Delta("reasoning", delta["thinking"]))

    def _filter_blocks(self, *types: str) -> list[Block]:
        return [block for block in self._blocks.values() if block["type"] in types]


def _encode_turns(messages: list[Message]) -> list[dict[str, Any]]:
    """Merge consecutive messages of one role into a turn. Tool results have the user role."""
    blocks = [
        ("assistant" if message.role == "assistant" else "user", block)
        for message in messages
        for block in _encode_blocks(message)
    ]
    return [
        {"role": role, "content": [block for _, block in group]}
        for role, group in groupby(blocks, lambda pair: pair[0])
    ]


def _encode_blocks(message: Message) -> Iterator[Block]:
    if message.role == "tool":
        yield {
            "type": "tool_result",
            "tool_use_id": message.tool_call_id,
            "content": list(_encode_content(message)),
            "is_error": message.is_error,
        }
        return
    yield from map(dict, message.signed_reasoning)
    yield from _encode_content(message)
    for call in message.tool_calls:
        arguments = json.loads(sanitize_arguments(call))
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _encode_content(message: Message) -> Iterator[Block]:
    if message.content.strip():  # The API rejects a blank text block.
        yield {"type": "text", "text": message.content}
    for image in message.images:
        data = base64.b64encode(image.data).decode()
        source = {"type": "base64", "media_type": image.media_type, "data": data}
        yield {"type": "image", "source": source}

"""The provider for OpenAI's Chat Completions API: OpenAI, DeepSeek, vLLM, Ollama, llama.cpp."""

import base64
import secrets
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import openai
from openai.types import CompletionUsage
from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, ChoiceDeltaToolCall

from seamkit.capabilities.llm import (
    Delta,
    FinishReason,
    Message,
    Prompt,
    Reply,
    Route,
    ToolCall,
    ToolSpec,
    Usage,
)
from seamkit.capabilities.tools import Image
from seamkit.providers.llm.http import Endpoint, sanitize_arguments, sanitize_body

_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "eos": "stop",
    "tool_calls": "tool_calls",
    "length": "length",
    "content_filter": "refusal",
}
"""Any other value, such as DeepSeek's insufficient_system_resource, means an incomplete reply."""


class OpenAIModel:
    def __init__(self, name: str, route: Route) -> None:
        self.name = route.model
        self._route = route
        self._endpoint = Endpoint(name, route)
        self._client = openai.AsyncOpenAI(
            api_key=self._endpoint.key,
            base_url=route.base_url or openai.not_given,
            timeout=openai.Timeout(route.timeout, connect=min(route.timeout, 10)),
            max_retries=0,
            default_headers=self._endpoint.build_headers(openai.omit),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self._completions = self._client.chat.completions

    async def aclose(self) -> None:
        await self._client.close()

    async def generate(self, prompt: Prompt, emit: Callable[[Delta], None]) -> Reply:
        with self._endpoint.translate_errors(openai.APIError, is_streaming=False):
            chunks = await self._completions.create(
                **sanitize_body(self._build_request(prompt)), stream=True
            )
        builder = _ReplyBuilder(emit)
        with self._endpoint.translate_errors(openai.APIError, is_streaming=True):
            async with chunks:
                async for chunk in chunks:
                    builder.add_chunk(chunk)
            message = builder.build_message()
        if builder.finish_reason not in _FINISH_REASONS:
            raise self._endpoint.create_incomplete_reply_error(
                builder.finish_reason, chunks.response.headers
            )
        reason = "refusal" if builder.is_refusal else _FINISH_REASONS[builder.finish_reason]
        return Reply(message, reason, builder.usage, self.name)

    def _build_request(self, prompt: Prompt) -> dict[str, Any]:
        # OpenAI's reasoning models reject `max_tokens`; most other servers support only that name.
        is_official_api = self._client.base_url.host.endswith((".openai.com", ".azure.com"))
        uses_reasoning = "deepseek" in self.name.lower() or any(
            message.reasoning for message in prompt.messages
        )
        include_reasoning = uses_reasoning and bool(prompt.tools) and not is_official_api
        request = {
            "model": self.name,
            "messages": list(_encode_messages(prompt.messages, include_reasoning)),
            "tools": [_encode_tool(tool) for tool in prompt.tools] or None,
            "max_completion_tokens" if is_official_api else "max_tokens": prompt.max_tokens,
            "temperature": prompt.temperature,
            "stream_options": {"include_usage": True},
            "extra_body": self._route.extra_body,
        }
        return {key: value for key, value in request.items() if value is not None}


class _ReplyBuilder:
    """Accumulates streamed chunks into a reply."""

    def __init__(self, emit: Callable[[Delta], None]) -> None:
        self.finish_reason = ""
        self.is_refusal = False
        self.usage = Usage()
        self._emit = emit
        self._deltas: list[Delta] = []
        self._call_fragments: list[list[ChoiceDeltaToolCall]] = []
        self._fragments_by_index: dict[int, list[ChoiceDeltaToolCall]] = {}

    def add_chunk(self, chunk: ChatCompletionChunk) -> None:
        if chunk.usage:
            self.usage = _decode_usage(chunk.usage)
        for choice in (chunk.choices or ())[:1]:
            self.finish_reason = choice.finish_reason or self.finish_reason
            if not (delta := choice.delta):
                continue
            extra = delta.model_extra or {}
            if reasoning := extra.get("reasoning_content") or extra.get("reasoning"):
                self._add_delta(Delta("reasoning", reasoning))
            self.is_refusal |= bool(delta.refusal)
            if text := delta.content or delta.refusal:
                self._add_delta(Delta("text", text))
            for fragment in delta.tool_calls or ():
                self._add_fragment(fragment)

    def build_message(self) -> Message:
        text = "".join(delta.text for delta in self._deltas if delta.kind == "text")
        reasoning = "".join(delta.text for delta in self._deltas if delta.kind == "reasoning")
        calls = tuple(map(_join_fragments, self._call_fragments))
        return Message("assistant", text, tool_calls=calls, reasoning=reasoning)

    def _add_delta(self, delta: Delta) -> None:
        if not isinstance(delta.text, str):
            raise TypeError("a delta's text is not a string")
        self._deltas.append(delta)
        self._emit(delta)

    def _add_fragment(self, fragment: ChoiceDeltaToolCall) -> None:
        call = self._fragments_by_index.get(fragment.index)
        # Some servers use index 0 for every call, and some give each fragment a different id.
        function_name = fragment.function and fragment.function.name
        if call is None or (function_name and fragment.id and fragment.id != call[0].id):
            call = self._fragments_by_index[fragment.index] = []
            self._call_fragments.append(call)
        call.append(fragment)


def _join_fragments(fragments: list[ChoiceDeltaToolCall]) -> ToolCall:
    functions = [fragment.function for fragment in fragments if fragment.function]
    return ToolCall(
        next(
            (fragment.id for fragment in fragments if fragment.id), f"call_{secrets.token_hex(8)}"
        ),
        next((function.name for function in functions if function.name), ""),
        "".join(function.arguments or "" for function in functions) or "{}",
    )


def _decode_usage(usage: CompletionUsage) -> Usage:
    details = usage.prompt_tokens_details
    cached_tokens = (details and details.cached_tokens) or getattr(
        usage, "prompt_cache_hit_tokens", 0
    )
    return Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0, cached_tokens or 0)


def _encode_tool(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _encode_messages(
    messages: Sequence[Message], include_reasoning: bool
) -> Iterator[dict[str, Any]]:
    for role, group in groupby(messages, lambda message: message.role):
        group_messages = list(group)
        if role == "assistant":
            yield from (
                _encode_assistant_message(message, include_reasoning) for message in group_messages
            )
        elif role == "tool":
            yield from (
                {"role": role, "tool_call_id": message.tool_call_id, "content": message.content}
                for message in group_messages
            )
            # Tool messages cannot contain images and must be consecutive, so images follow them.
            if images := [image for message in group_messages for image in message.images]:
                yield {"role": "user", "content": _encode_content("The tools' images:", images)}
        else:
            yield from (
                {"role": role, "content": _encode_content(message.content, message.images)}
                for message in group_messages
            )


def _encode_assistant_message(message: Message, include_reasoning: bool) -> dict[str, Any]:
    encoded: dict[str, Any] = {"role": "assistant", "content": message.content}
    if include_reasoning:  # With tools, DeepSeek requires it on every turn, even if empty.
        encoded["reasoning_content"] = message.reasoning
    if message.tool_calls:
        encoded["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": sanitize_arguments(call)},
            }
            for call in message.tool_calls
        ]
    return encoded


def _encode_content(text: str, images: Sequence[Image]) -> str | list[dict[str, Any]]:
    if not images:
        return text
    urls = [
        f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
        for image in images
    ]
    image_parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": text}, *image_parts]

"""Redaction of model replies and tool schemas, before they are logged or displayed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from seamkit.capabilities.guards import StreamRedaction
from seamkit.capabilities.llm import Delta, Reply, Retry, ToolCall

Redact = Callable[[str], str]


def redact_reply(reply: Reply, redact: Redact) -> Reply:
    """Return `reply` with secrets redacted. A model receives no secret, but it can decode one."""
    original = reply.message
    reasoning = redact(original.reasoning)
    message = replace(
        original,
        content=redact(original.content),
        tool_calls=tuple(
            ToolCall(call.id, redact(call.name), redact(call.arguments))
            for call in original.tool_calls
        ),
        reasoning=reasoning,
        # The server rejects modified thinking blocks, so omit them if redaction applies.
        signed_reasoning=original.signed_reasoning if reasoning == original.reasoning else (),
    )
    return replace(reply, message=message)


def redact_schema(value: Any, redact: Redact, key: str = "") -> Any:
    """Redact free text only. Names and types are preserved, so that the tool remains callable."""
    if isinstance(value, Mapping):
        return {name: redact_schema(item, redact, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_schema(item, redact, key) for item in value]
    is_free_text = isinstance(value, str) and key in ("description", "default", "examples")
    return redact(value) if is_free_text else value


class DeltaRedactor:
    """Redacts a streamed reply. A secret may span deltas, so a possible prefix is buffered."""

    def __init__(self, box: Any, emit: Callable[[Delta | Retry], object]) -> None:
        self._box, self._emit = box, emit
        self._streams: dict[Literal["text", "reasoning"], StreamRedaction] = {}

    def feed(self, event: Delta | Reply | Retry) -> None:
        match event:
            case Delta(kind, text) if hasattr(self._box, "redact_stream"):
                stream = self._streams.setdefault(kind, self._box.redact_stream())
                self._emit_redacted(kind, stream.feed(text.encode(errors="replace")))
            case Reply():
                for kind, stream in self._streams.items():
                    self._emit_redacted(kind, stream.flush())
            case _:
                self._streams.clear()  # An interrupted reply may end with part of a secret.
                self._emit(event)

    def _emit_redacted(self, kind: Literal["text", "reasoning"], data: bytes) -> None:
        if data:  # `redact` also matches a secret's prefix that is followed by an ellipsis.
            self._emit(Delta(kind, self._box.redact(data.decode(errors="replace"))))

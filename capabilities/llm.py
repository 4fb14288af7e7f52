"""The LLM seam: messages in, one reply out, the same for every provider.

SeamkitError
└── ModelError              the model's server refused the request
    ├── AuthFailed          the key is missing or wrong
    ├── QuotaExceeded       the account has no credit
    ├── ContextOverflow     the request is too long for the model
    └── ModelUnavailable    the server is down or overloaded; retryable
        ├── RateLimited     too many requests
        └── StreamCut       the reply stopped before its end
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypedDict, get_args, runtime_checkable
lazy import base64

from seamkit.capabilities.errors import InvalidArgument, SeamkitError
from seamkit.capabilities.tools import Image, Tool

MIN_SECRET_KEY_LENGTH = 12
"""A shorter API key is a placeholder, such as "ollama". Redacting it would corrupt other text."""


class ModelError(SeamkitError):
    pass


class AuthFailed(ModelError):
    pass


class QuotaExceeded(ModelError):
    pass


class ContextOverflow(ModelError):
    pass


class ModelUnavailable(ModelError):
    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimited(ModelUnavailable):
    pass


class StreamCut(ModelUnavailable):
    pass


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str = "{}"
    """JSON text, as the model wrote it. `Tools.call` parses it strictly."""

    def __post_init__(self) -> None:
        if not all(isinstance(value, str) for value in (self.id, self.name, self.arguments)):
            raise InvalidArgument("a tool call's id, name and arguments must be strings")


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    input_schema: Mapping[str, Any]

    @classmethod
    def from_tool(cls, tool: Tool | ToolSpec) -> Self:
        return cls(tool.name, tool.description, tool.input_schema)


def _decode_image(value: Image | Mapping[str, str]) -> Image:
    if isinstance(value, Image):
        return value
    return Image(base64.b64decode(value["data"]), value["media_type"])


Role = Literal["system", "user", "assistant", "tool"]
_ROLES = get_args(Role)


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    images: tuple[Image, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """The call that a "tool" message answers."""
    is_error: bool = False
    reasoning: str = ""
    signed_reasoning: tuple[Mapping[str, str], ...] = ()
    """Anthropic's thinking blocks, which must be sent back unmodified."""

    def __post_init__(self) -> None:
        if self.role not in _ROLES or not isinstance(self.content, str):
            raise InvalidArgument(
                f"a message needs a role ({', '.join(_ROLES)}) and a string as its content. "
                "Pass images in `images`."
            )

    @cached_property
    def estimated_tokens(self) -> int:
        """An estimate that needs no tokenizer: one token per three bytes of UTF-8."""
        calls = "".join(call.name + call.arguments for call in self.tool_calls)
        text = self.content + self.reasoning + calls
        return 4 + len(text.encode(errors="replace")) // 3 + 1500 * len(self.images)

    def to_json(self) -> dict[str, Any]:
        fields = {
            "images": [
                {"data": base64.b64encode(image.data).decode(), "media_type": image.media_type}
                for image in self.images
            ],
            "tool_calls": [
                {"id": call.id, "name": call.name, "arguments": call.arguments}
                for call in self.tool_calls
            ],
            "tool_call_id": self.tool_call_id,
            "is_error": self.is_error,
            "reasoning": self.reasoning,
            "signed_reasoning": list(self.signed_reasoning),
        }
        return {"role": self.role, "content": self.content} | {
            name: value for name, value in fields.items() if value
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        try:
            fields = dict(value)
            if images := fields.get("images"):
                fields["images"] = tuple(map(_decode_image, images))
            if calls := fields.get("tool_calls"):
                fields["tool_calls"] = tuple(ToolCall(**call) for call in calls)
            if blocks := fields.get("signed_reasoning"):
                fields["signed_reasoning"] = tuple(blocks)
            return cls(**fields)
        except (TypeError, KeyError, ValueError) as error:
            raise InvalidArgument(f"not a valid message: {error}") from None


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """Includes `cached_tokens`."""
    output_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    """Whether the counts are estimated from the text, because the server reported none."""

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens


FinishReason = Literal["stop", "tool_calls", "length", "refusal"]


@dataclass(frozen=True, slots=True)
class Reply:
    message: Message
    """Holds tool calls only if `finish_reason` is "tool_calls"."""
    finish_reason: FinishReason = "stop"
    usage: Usage = Usage()
    model: str = ""

    @property
    def text(self) -> str:
        return self.message.content

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.message.tool_calls

    def to_json(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "message": self.message.to_json(),
            "finish_reason": self.finish_reason,
            "usage": {name: getattr(usage, name) for name in usage.__slots__},
            "model": self.model,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        message, usage = Message.from_json(value["message"]), Usage(**value["usage"])
        return cls(message, value["finish_reason"], usage, value["model"])


@dataclass(frozen=True, slots=True)
class Delta:
    kind: Literal["text", "reasoning"]
    text: str


@dataclass(frozen=True, slots=True)
class Retry:
    """The attempt failed and will be retried after `wait` seconds. Discard earlier deltas."""

    reason: str
    wait: float


Event = Delta | Retry | Reply
"""A stream ends with one `Reply`, or raises."""

Messages = str | Sequence[Message | Mapping[str, Any]]
"""A string is one user message; a mapping has the fields of `Message`."""


class Options(TypedDict, total=False):
    route: str
    """A name under `llm` in the config; "default" unless given."""
    tools: Sequence[Tool | ToolSpec]
    max_tokens: int | None
    temperature: float | None


@dataclass(frozen=True, slots=True)
class Prompt:
    """The complete input of one model request."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None

    @property
    def estimated_tokens(self) -> int:
        schemas = sum(
            len(f"{tool.name}{tool.description}{tool.input_schema}") for tool in self.tools
        )
        return schemas // 3 + sum([message.estimated_tokens for message in self.messages])


@runtime_checkable
class Model(Protocol):
    """A provider of the seam. It makes one attempt; the seam applies retries and policy."""

    @property
    def name(self) -> str:
        """The model's name in `allow.models` and in the audit log."""

    async def generate(self, prompt: Prompt, emit: Callable[[Delta], None]) -> Reply:
        """Return the reply, and pass each delta to `emit`. Raise `ModelError` on failure."""


_BASE_URL_PATTERN = r"https?://([^/\s]+@)?([\w.-]+|\[[^\]\s]+\])(:[0-9]{1,5})?([/?]\S*)?"


@dataclass(frozen=True, slots=True)
class Route:
    """One entry of the config's `llm` section. From Python, a `Model` can be passed instead."""

    type: Literal["openai", "anthropic", "scripted", "replay"]
    model: str = ""
    base_url: str | None = None
    api_key_env: str | None = None
    """The host's variable that holds the key. With `base_url` and without this, none is sent."""
    fallback: str | tuple[str, ...] = ()
    """Routes to try, in order, when this one fails."""
    max_tokens: int | None = None
    images: bool = True
    """False for a text-only model: a notice replaces each image."""
    retries: int = 2
    timeout: float = 600
    """The maximum number of seconds without data from the server."""
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    """Server-specific fields that are added to each request body."""
    replies: tuple[str | Mapping[str, Any], ...] = ()
    """For `scripted`."""
    log: Path | None = None
    """For `replay`."""

    def __post_init__(self) -> None:
        if self.type in ("openai", "anthropic") and not self.model:
            raise ValueError(f"a route of type {self.type} needs a model")
        if self.type == "replay" and self.log is None:
            raise ValueError("a route of type replay needs a log")
        if self.base_url is not None and not re.fullmatch(_BASE_URL_PATTERN, self.base_url):
            raise ValueError("base_url must have the form http[s]://HOST[:PORT][/PATH]")
        # Require upper case, or a key such as gsk_... would be accepted and quoted in errors.
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError("api_key_env takes the name of a variable, in upper case, not the key")
        if self.retries < 0 or self.timeout <= 0 or (self.max_tokens or 0) < 0:
            raise ValueError("retries, timeout and max_tokens must be positive")

    @property
    def key_variable(self) -> str | None:
        """The API key's variable. A route with `base_url` has no default variable."""
        uses_default_server = self.type in ("openai", "anthropic") and not self.base_url
        return self.api_key_env or (f"{self.type.upper()}_API_KEY" if uses_default_server else None)

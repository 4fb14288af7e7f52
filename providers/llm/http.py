"""API key handling and error translation for the HTTP providers."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import Any

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import (
    MIN_SECRET_KEY_LENGTH,
    AuthFailed,
    ContextOverflow,
    ModelError,
    ModelUnavailable,
    QuotaExceeded,
    RateLimited,
    Route,
    StreamCut,
    ToolCall,
)

PLACEHOLDER_KEY = "none"
"""The SDKs require a key, and would otherwise send the user's real key to any base URL."""

_OVERFLOW_MARKERS = (
    "context_length_exceeded",
    "maximum context length",
    "maximum model length",
    "exceed_context_size",
    "exceeds the available context size",
    "exceeds the context window",
    "prompt is too long",
    "exceed context limit",
)
_QUOTA_MARKERS = ("insufficient_quota", "credit balance", "billing_error")


class Endpoint:
    def __init__(self, name: str, route: Route) -> None:
        self._route = route
        self._label = f"llm.{name} ({route.model})"
        self._key_env = route.key_variable
        self.key = os.environ.get(self._key_env, "").strip() if self._key_env else PLACEHOLDER_KEY
        if not self.key:
            raise AuthFailed(f"{self._label}: set the variable {self._key_env} to the API key.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise AuthFailed(f"{self._label}: {self._key_env} must be printable ASCII.")

    def build_headers(self, omit: object) -> dict[str, Any]:
        """Return header overrides. `*_CUSTOM_HEADERS` may hold keys, so omit it with `base_url`."""
        if not self._route.base_url:
            return {}
        lines = os.environ.get(f"{self._route.type.upper()}_CUSTOM_HEADERS", "").split("\n")
        omitted_headers = {line.split(":")[0].strip(): omit for line in lines if ":" in line}
        return omitted_headers | {"Authorization": f"Bearer {self.key}"}

    def create_incomplete_reply_error(self, reason: str, headers: Mapping[str, str]) -> ModelError:
        """Return the error for a reply whose finish reason is missing or unknown."""
        if reason:
            return StreamCut(self._format_message(f"the server aborted the reply ({reason})"))
        if "event-stream" in (content_type := headers.get("content-type", "event-stream")):
            return StreamCut(self._format_message("the reply ended without a finish reason"))
        return ModelError(
            self._format_message(f"the server sent {content_type}, not a stream. Check base_url")
        )

    @contextmanager
    def translate_errors(self, sdk_error: type[Exception], *, is_streaming: bool) -> Iterator[None]:
        """Translate SDK errors to `ModelError`. Drop the cause: its request contains the key."""
        try:
            yield
        except sdk_error as error:
            raise self._translate_error(error, is_streaming) from None
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            if not is_streaming:
                raise
            # The SDKs do not validate what a server sends.
            detail = f"the server sent a malformed event ({type(error).__name__}: {error})"
            raise StreamCut(self._format_message(detail)) from None

    def _format_message(self, detail: str) -> str:
        if len(self.key) >= MIN_SECRET_KEY_LENGTH:
            detail = detail.replace(self.key, "[key]")
        return f"{self._label}: {detail[:500].strip().rstrip('.')}."

    def _translate_error(self, error: Exception, is_streaming: bool) -> ModelError:
        response, body = getattr(error, "response", None), getattr(error, "body", None)
        status = 0 if response is None else response.status_code
        error_text = f"{error} {body}".lower()
        detail = _extract_server_message(body) or f"{error} {error.__cause__ or ''}"
        if response is not None and response.is_redirect:
            detail = f"moved to {response.headers.get('location')}. Correct base_url"
        message = self._format_message(f"HTTP {status}: {detail}" if status >= 300 else detail)
        retry_after = None if response is None else _parse_retry_after(response.headers)

        if status == 402 or any(marker in error_text for marker in _QUOTA_MARKERS):
            return QuotaExceeded(message)
        if status in (401, 403):
            hint = f"Check {self._key_env}." if self._key_env else "Set api_key_env on the route."
            return AuthFailed(f"{message} {hint}")
        if status == 413 or any(marker in error_text for marker in _OVERFLOW_MARKERS):
            return ContextOverflow(message)
        if status == 429 or "rate_limit" in error_text:
            return RateLimited(message, retry_after=retry_after)
        if is_streaming:
            return StreamCut(message)
        if status in (0, 408, 409) or status >= 500:
            return ModelUnavailable(message, retry_after=retry_after)
        return ModelError(message)


def sanitize_body(body: dict[str, Any]) -> Any:
    """Replace lone surrogates, as in a file name that is not UTF-8: the SDKs cannot send them."""
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, default=dict)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the options, tools and extra_body must be JSON: {error}") from None
    return json.loads(text.encode(errors="replace"))


def sanitize_arguments(call: ToolCall) -> str:
    """Servers parse the calls in the history, so one bad call would fail every later request."""
    try:
        parsed = json.loads(call.arguments)
        json.dumps(parsed, allow_nan=False)
    except ValueError, RecursionError:
        return "{}"
    return call.arguments if isinstance(parsed, dict) else "{}"


def _extract_server_message(body: object) -> str:
    while body and isinstance(body, dict | list):
        body = body[0] if isinstance(body, list) else body.get("message") or body.get("error")
    return body if isinstance(body, str) else ""


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("retry-after", "")
    try:
        if milliseconds := headers.get("retry-after-ms"):
            return max(0, float(milliseconds) / 1000)
        if value[:1].isdigit():
            return float(value)
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return None

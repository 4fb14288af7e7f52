"""Redaction of secret values from results, errors and logs."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
lazy from urllib.parse import quote

_ELLIPSIS = "…"
# Anything shorter reveals little of a secret, and often occurs in ordinary text.
_MIN_FRAGMENT_LENGTH = 6
_MIN_LINE_LENGTH = 12


class _SecretSpan(NamedTuple):
    start: int
    end: int
    label: bytes


class Redactor:
    """Replaces each secret's value, and its common escaped forms, with `[redacted NAME]`."""

    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        self._secrets: dict[tuple[str, str], None] = {}
        self.add_secrets(secrets or {})

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def add_secrets(self, secrets: Mapping[str, str]) -> None:
        self._secrets.update(dict.fromkeys(secrets.items()))
        self._rebuild_variants()

    def redact_text(self, text: str) -> str:
        """Redact `text`, including a fragment next to an ellipsis, where a tool cut a line."""
        variants = self._variants
        if not variants or not any(variant in text for variant in (_ELLIPSIS, *variants)):
            return text
        parts = self.redact_bytes(text.encode(errors="surrogatepass")).split(_ELLIPSIS.encode())
        for index in range(1, len(parts)):
            for value, label in self._label_by_value.items():
                if (length := _measure_overlap(parts[index - 1], value)) >= _MIN_FRAGMENT_LENGTH:
                    parts[index - 1] = parts[index - 1][:-length] + label
                if (length := _measure_overlap(value, parts[index])) >= _MIN_FRAGMENT_LENGTH:
                    parts[index] = label + parts[index][length:]
        return _ELLIPSIS.encode().join(parts).decode(errors="surrogatepass")

    def redact_bytes(self, data: bytes) -> bytes:
        """Redact every complete secret in `data`."""
        return self._redact_range(data, 0, len(data))

    def redact_head_and_tail(self, head: bytes, tail: bytes) -> tuple[bytes, bytes]:
        """Redact both ends of truncated output, and drop what may be part of a split secret."""
        head_end = self._find_partial_secret(head)
        tail_start = max(
            (_measure_overlap(value[1:], tail) for value in self._label_by_value), default=0
        )
        redacted_head = self._redact_range(head, 0, head_end)
        return redacted_head, self._redact_range(tail, tail_start, len(tail))

    def create_stream(self) -> RedactedStream:
        return RedactedStream(self)

    def find_redacted_secrets(self, data: bytes) -> list[bytes]:
        """Return the secret values whose label occurs in `data` while the value does not."""
        labels = self._label_by_value.items()
        return [value for value, label in labels if label in data and value not in data]

    def find_safe_boundary(self, data: bytes) -> int:
        """Return the last offset in `data` that splits no secret, whatever data follows."""
        boundary = self._find_partial_secret(data)
        for span in self._find_spans(data):
            if span.start < boundary < span.end:
                boundary = span.start
        return boundary

    def _rebuild_variants(self) -> None:
        name_by_variant = {
            variant: name
            for name, value in self._secrets
            for variant in (value, value.strip(), *_escape_value(value), *_split_long_lines(value))
            if variant
        }
        self._variants = tuple(name_by_variant)
        self._label_by_value = {
            encoded_variant: f"[redacted {name}]".encode()
            for variant, name in name_by_variant.items()
            for encoded_variant in (os.fsencode(variant), variant.encode(errors="surrogatepass"))
        }

    def _find_spans(self, data: bytes) -> list[_SecretSpan]:
        """Return the secrets in `data`. Overlapping ones are merged, so that no part remains."""
        occurrences = sorted(
            (start, start + len(value), label)
            for value, label in self._label_by_value.items()
            for start in _find_occurrences(value, data)
        )
        spans: list[_SecretSpan] = []
        for start, end, label in occurrences:
            if not spans or start >= spans[-1].end:
                spans.append(_SecretSpan(start, end, label))
            elif end > spans[-1].end:
                spans[-1] = _SecretSpan(spans[-1].start, end, label)
        return spans

    def _redact_range(self, data: bytes, start: int, stop: int) -> bytes:
        parts = []
        for span in self._find_spans(data):
            parts += [data[start : min(span.start, stop)], span.label]
            start = max(start, span.end)
        return b"".join([*parts, data[start:stop]])

    def _find_partial_secret(self, data: bytes) -> int:
        """Return the offset of the longest suffix of `data` that is a secret's proper prefix."""
        lengths = (_measure_overlap(data, value[:-1]) for value in self._label_by_value)
        return len(data) - max(lengths, default=0)


class RedactedStream:
    """Redacts a sequence of chunks as if they were one byte string."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._buffer = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._buffer + chunk
        boundary = self._redactor.find_safe_boundary(data)
        self._buffer = data[boundary:]
        return self._redactor.redact_bytes(data[:boundary])

    def flush(self) -> bytes:
        data, self._buffer = self._buffer, b""
        return self._redactor.redact_bytes(data)


def _escape_value(value: str) -> list[str]:
    """Return the forms in which common programs print a value that contains punctuation."""
    return [
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        repr(value)[1:-1],
        re.sub(r'[$`"\\]', r"\\\g<0>", value),  # export
        value.replace("'", r"'\''"),  # set, and set -x
        value.replace("'", "'\"'\"'"),  # shlex, which formats an argv in the audit log
        *(quote(os.fsencode(value), safe) for safe in ("", "/")),
    ]


def _split_long_lines(value: str) -> list[str]:
    """Return the lines to redact separately, since line numbers or \\r break up a whole value."""
    lines = (line.strip() for line in value.splitlines())
    return [
        line for line in lines if len(line) >= _MIN_LINE_LENGTH and not line.startswith("-----")
    ]


def _measure_overlap(left: bytes, right: bytes) -> int:
    """Return the length of the longest suffix of `left` that is a prefix of `right`."""
    suffix = left[-len(right) :] if right else b""
    for offset in _find_occurrences(right[:1], suffix):
        if right.startswith(suffix[offset:]):
            return len(suffix) - offset
    return 0


def _find_occurrences(value: bytes, data: bytes) -> Iterator[int]:
    offset = -1
    while (offset := data.find(value, offset + 1)) >= 0:
        yield offset

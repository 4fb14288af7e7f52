"""Requests, the callback types that decide on them, and the `Enforcer` protocol."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol


@dataclass(frozen=True, slots=True)
class ToolRequest:
    plugin: str
    """The requesting plugin. Empty for a direct call on the sandbox."""
    tool: str
    arguments: Mapping[str, Any]
    """Validated, and deeply immutable."""


@dataclass(frozen=True, slots=True)
class FileRequest:
    plugin: str
    operation: str
    """The seam's method, such as "edit". A move makes one request for each of its two paths."""
    access: Literal["read", "write"]
    path: str
    """Absolute, in the target. The call proceeds only if this is the real path."""
    directory: bool = False
    """The call treats `path` as a directory."""


@dataclass(frozen=True, slots=True)
class CommandRequest:
    plugin: str
    command: str | tuple[str, ...]
    """A command line for the shell, or the argv of a subprocess."""
    cwd: str


@dataclass(frozen=True, slots=True)
class HostRequest:
    plugin: str
    host: str
    port: int
    address: str = ""
    """An address of `host`. A name is authorized first without one, then with each address."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    plugin: str
    route: str
    model: str


Request = ToolRequest | FileRequest | CommandRequest | HostRequest | ModelRequest


@dataclass(frozen=True, slots=True)
class Denial:
    reason: str
    rule: str = ""
    """Defaults to the guard's name."""


GuardResult = Denial | str | None
"""There is no "allow": None means only that this guard does not deny the request."""

Guard = Callable[[Request], GuardResult | Awaitable[GuardResult]]


@dataclass(frozen=True, slots=True)
class Question:
    """What an approver receives."""

    request: Request
    rule: str
    text: str
    """The complete call, with secrets redacted and control characters escaped."""


Answer = bool | Literal["always"]
"""True allows the call once; "always" allows the same call until the sandbox closes."""

Approver = Callable[[Question], Answer | Awaitable[Answer]]


@dataclass(slots=True)
class Outcome:
    """The result that an authorized call reports to the audit log, unless it raises."""

    summary: str = "ok"
    approved: bool = False
    """An `ask` rule matched and the approver approved."""


class StreamRedaction(Protocol):
    def feed(self, chunk: bytes) -> bytes:
        """Return the redacted output so far. A suffix that may start a secret is buffered."""

    def flush(self) -> bytes:
        """Return the buffered suffix, redacted."""


class Redaction(Protocol):
    """Removes secret values from a command's output."""

    def __bool__(self) -> bool:
        """Return whether there is any secret to redact."""

    def redact_bytes(self, data: bytes) -> bytes: ...

    def redact_head_and_tail(self, head: bytes, tail: bytes) -> tuple[bytes, bytes]:
        """Redact both ends of truncated output, and drop any part of a secret that was split."""

    def create_stream(self) -> StreamRedaction: ...

    def find_redacted_secrets(self, data: bytes) -> list[bytes]:
        """Return the secret values whose label occurs in `data` while the value does not."""


class Enforcer(Protocol):
    """One plugin's rules, guards, approval and audit, applied to every tool call and seam call."""

    @property
    def plugin(self) -> str: ...

    @property
    def redactor(self) -> Redaction: ...

    def authorize_request(self, request: Request) -> AbstractAsyncContextManager[Outcome]:
        """Authorize `request` on entry, and record its outcome on exit.

        Raises:
            Denied: a rule or a guard denied it, or a required approval was not given.
        """

    async def is_allowed(self, request: Request, *, approved: bool = False) -> bool:
        """Return whether `request` is allowed without approval. Nothing is logged.

        This is for the members of a tree. `approved` means that the approver has approved the
        whole tree, so `ask` rules are skipped.
        """

    def diagnose_failure(self, output: str, cwd: str) -> str | None:
        """Return a message on the rule that probably caused a command's failure, if any did."""

    def redact(self, text: str) -> str: ...

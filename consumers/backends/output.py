"""Decoding and redaction of the text that a backend returns to a model."""

from dataclasses import replace
from typing import NamedTuple

from seamkit.capabilities.subprocess import Completed
from seamkit.consumers.backends.protocols import AsyncSandbox

TIMEOUT_MESSAGE = "the command timed out, and was killed"


class CommandOutput(NamedTuple):
    stdout: str
    stderr: str


def sanitize_text(sandbox: AsyncSandbox, text: str) -> str:
    """Redact `text` and escape its surrogates: model APIs reject a file name that is not UTF-8."""
    return sandbox.redact(text).encode(errors="backslashreplace").decode()


def format_output(sandbox: AsyncSandbox, result: Completed) -> CommandOutput:
    """Return the redacted output of `result`, with its `notes` appended to stderr."""
    notes = "".join(f"[note: {note}]\n" for note in result.notes)
    stdout = decode_output(result.stdout, result.stdout_omitted)
    stderr = decode_output(result.stderr, result.stderr_omitted)
    return CommandOutput(sandbox.redact(stdout), sandbox.redact(join_output(stderr, notes)))


def format_combined_output(sandbox: AsyncSandbox, result: Completed) -> str:
    """Return stdout followed by stderr, with a note if the command timed out."""
    if result.timed_out:
        result = replace(result, notes=(TIMEOUT_MESSAGE, *result.notes))
    return join_output(*format_output(sandbox, result))


def decode_output(data: bytes, omitted_size: int) -> str:
    """Decode `data`, with a marker between its head and its tail if bytes were omitted."""
    if omitted_size:
        middle = len(data) // 2
        data = data[:middle] + f"\n[{omitted_size:,} bytes omitted]\n".encode() + data[middle:]
    return data.decode(errors="replace")


def join_output(first: str, second: str) -> str:
    """Concatenate two texts so that `second` starts on a new line."""
    needs_newline = first and second and not first.endswith("\n")
    return f"{first}\n{second}" if needs_newline else first + second

"""Prints an agent's events: the model's text to stdout, and everything else to stderr."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import anyio.to_thread
import click

from seamkit.capabilities.llm import Delta, Retry
from seamkit.cli.output import style_text, to_single_line
from seamkit.consumers.agent.describe import classify_result, summarize_arguments
from seamkit.consumers.agent.log import Entry

_COLORS = {"ok": None, "failed": "red", "denied": "yellow", "unknown": "yellow"}


class Transcript:
    """Prints from a thread, so that a paused pager cannot block the sandbox's heartbeat."""

    def __init__(self, *, text_to_stdout: bool = True) -> None:
        self._text_to_stdout = text_to_stdout
        self._open_line_kind: str | None = None
        """The kind of delta whose last line has no newline yet."""
        self._current_tool = ""
        self._executor = ThreadPoolExecutor(1)
        self._failure: BaseException | None = None

    def __call__(self, event: Entry | Delta | Retry) -> None:
        if self._failure:  # Such as a closed pipe.
            raise self._failure
        self._executor.submit(self._print_event, event).add_done_callback(self._record_failure)

    async def flush(self) -> None:
        future = self._executor.submit(self._end_line)
        await anyio.to_thread.run_sync(future.result, abandon_on_cancel=True)

    def close(self) -> None:
        self._executor.submit(self._end_line)
        self._executor.shutdown()

    def _record_failure(self, future: Future[None]) -> None:
        self._failure = self._failure or future.exception()

    def _print_event(self, event: Entry | Delta | Retry) -> None:
        if isinstance(event, Delta):
            return self._print_delta(event)
        self._end_line()
        if isinstance(event, Retry):
            return _print_line(f"{event.reason} Retrying in {event.wait:.1f} s.", 400, fg="yellow")
        return self._print_entry(event)

    def _end_line(self) -> None:
        if self._open_line_kind:
            click.echo(err=self._is_stderr(self._open_line_kind))
            self._open_line_kind = None

    def _print_delta(self, delta: Delta) -> None:
        if delta.kind != self._open_line_kind:
            self._end_line()
        text = "".join(
            char if char.isprintable() or char in "\n\t" else repr(char)[1:-1]
            for char in delta.text
        )
        styled = style_text(text, dim=True) if delta.kind == "reasoning" else text
        click.echo(styled, nl=False, err=self._is_stderr(delta.kind))
        self._open_line_kind = None if text.endswith("\n") else delta.kind

    def _is_stderr(self, kind: str) -> bool:
        return kind == "reasoning" or not self._text_to_stdout

    def _print_entry(self, entry: Entry) -> None:
        match entry["type"]:
            case "call":
                self._current_tool = entry["name"]
                _print_line(
                    f"> {entry['name']} {summarize_arguments(entry['arguments'])}", fg="cyan"
                )
            case "result" if self._current_tool != "plan" or classify_result(entry) != "ok":
                _print_excerpt(entry["message"]["content"], _COLORS[classify_result(entry)])
            case "plan":
                for step in entry["steps"]:
                    _print_line(f"  [{'x' if step['done'] else ' '}] {step['text']}")
            case "delegated":
                for call in entry["reply"]["message"].get("tool_calls", ()):
                    _print_line(
                        f"  >> {call['name']} {summarize_arguments(call['arguments'])}",
                        fg="cyan",
                        dim=True,
                    )
            case "delegated_call" if classify_result(result := entry["result"]) != "ok":
                _print_excerpt(result["message"]["content"], _COLORS[classify_result(result)])
            case "verdict" if entry["passed"]:
                _print_line(f"verify passed: {entry['command']}", fg="green", bold=True)
            case "verdict":
                _print_line(
                    f"verify failed ({entry['ending']}): {entry['command']}", fg="red", bold=True
                )
                _print_excerpt(entry["output"], None)
            case "trim":
                _print_line(f"context: tool results trimmed: {len(entry['texts'])}", dim=True)
            case "summary":
                _print_line(f"context: messages summarised: {entry['replaces']}", dim=True)


def _print_excerpt(text: str, color: str | None) -> None:
    lines = text.strip("\n").splitlines()
    if len(lines) > 6:
        lines[2:-3] = [f"... {len(lines) - 5:,} more lines"]
    for line in lines:
        _print_line(f"  {line.expandtabs(4)}", 400 if color else 160, fg=color, dim=not color)


def _print_line(text: str, width: int = 160, **style: Any) -> None:
    line = to_single_line(text[:width]) + "..." * (len(text) > width)
    click.echo(style_text(line, **style), err=True)

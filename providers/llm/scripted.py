"""Models that need no server: one returns scripted replies, the other replays a session log."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import anyio.lowlevel

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.llm import (
    ContextOverflow,
    Delta,
    Message,
    ModelError,
    Prompt,
    Reply,
    ToolCall,
)
from seamkit.providers.portable.json_lines import LogReader

ScriptItem = str | Mapping[str, Any] | Reply | Exception
"""Text; a call, as {"tool": NAME, "arguments": {...}, "text": ...}; a reply; an error to raise."""


class Scripted:
    """Returns the script's items in order. A callable script or item receives the prompt."""

    name = "scripted"

    def __init__(
        self,
        script: Iterable[ScriptItem | Callable[[Prompt], ScriptItem]]
        | Callable[[Prompt], ScriptItem],
    ) -> None:
        self.prompts: list[Prompt] = []
        """The prompts that were received, for a test to inspect."""
        self._script = script if callable(script) else list(script)

    async def generate(self, prompt: Prompt, emit: Callable[[Delta], None]) -> Reply:
        await anyio.lowlevel.checkpoint()
        self.prompts.append(prompt)
        reply = self._build_reply(self._get_next_item(prompt))
        if reply.message.reasoning:
            emit(Delta("reasoning", reply.message.reasoning))
        if reply.text:
            emit(Delta("text", reply.text))
        return reply

    def _get_next_item(self, prompt: Prompt) -> ScriptItem:
        if callable(self._script):
            return self._script(prompt)
        if len(self.prompts) > len(self._script):
            raise ModelError(f"the {self.name} model has only {len(self._script)} replies")
        item = self._script[len(self.prompts) - 1]
        return item(prompt) if callable(item) else item

    def _build_reply(self, item: ScriptItem) -> Reply:
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Reply):
            return item
        if isinstance(item, str):
            return Reply(Message("assistant", item), model=self.name)
        if "tool" not in item or item.keys() - {"tool", "arguments", "text"}:
            raise ConfigError(
                f"reply {len(self.prompts)} of the script must be text, or have the key tool "
                f"and no others but arguments and text: {item!r}"
            )
        arguments = json.dumps(item.get("arguments", {}))
        call = ToolCall(f"call_{len(self.prompts)}", item["tool"], arguments)
        message = Message("assistant", item.get("text", ""), tool_calls=(call,))
        return Reply(message, "tool_calls", model=self.name)


class Replay(Scripted):
    """Returns the replies of a logged session in order, regardless of the prompt."""

    name = "replay"

    def __init__(self, log: str | PathLike[str]) -> None:
        super().__init__(self._pop_logged_item)
        self._steps: deque[ScriptItem] = deque()
        self._summaries: deque[ScriptItem] = deque()
        try:
            for entry in _read_entries(Path(log)):
                if item := _parse_entry(entry):
                    is_summary = entry["type"] == "summary" or "summary" in entry
                    (self._summaries if is_summary else self._steps).append(item)
        except OSError as error:
            raise ConfigError(f"cannot replay this log: {error}", file=str(log)) from None
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"invalid session log: {error!r}", file=str(log)) from None

    def _pop_logged_item(self, prompt: Prompt) -> ScriptItem:
        # A step's request has tools, and a summary request has none. Different tool results can
        # change when summaries are requested, so summaries have a separate queue.
        if self.prompts[0].tools and not prompt.tools:
            return self._summaries.popleft() if self._summaries else ""
        return self._steps.popleft() if self._steps else ModelError("the log has no more replies")


def _read_entries(log: Path) -> Iterator[Any]:
    with log.open("rb") as file:
        yield from LogReader(file)


def _parse_entry(entry: Mapping[str, Any]) -> ScriptItem | None:
    if entry["type"] == "overflow":
        return ContextOverflow(entry["error"])
    return Reply.from_json(entry["reply"]) if "reply" in entry else None

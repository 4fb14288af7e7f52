"""The agent's state and the model's prompts, derived only from the session log."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import Message, Prompt, ToolCall, ToolSpec
from seamkit.consumers.agent.log import Entry
from seamkit.consumers.agent.types import PERSISTED_DEFAULTS


@dataclass
class State:
    setup: dict[str, Any] = field(default_factory=dict)
    """The most recently logged tool schemas and persisted settings."""
    tools: tuple[ToolSpec, ...] = ()
    workspace: str | None = None
    goal: str = ""
    """The first turn's text."""
    task: str = ""
    """The latest turn's text."""
    plan: list[dict[str, Any]] = field(default_factory=list)
    inbox: list[Entry] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    pending_calls: list[ToolCall] = field(default_factory=list)
    """Tool calls that the model requested and that have no result yet."""
    calls_redacted: bool = False
    """Whether redaction changed `pending_calls`. If so, they must not be run from the log."""
    is_call_in_flight: bool = False
    """Whether the first of `pending_calls` was started."""
    is_in_turn: bool = False
    answer: str | None = None
    """The model's final answer. None once another message follows it."""
    refused: bool = False
    verified: bool = False
    steps: int = 0
    delegated_steps: int = 0
    tokens: int = 0
    min_overflow_tokens: int | None = None
    """The estimated size of the smallest prompt that overflowed the model's context."""

    @classmethod
    def from_entries(cls, entries: Iterable[Entry]) -> State:
        state = cls()
        for entry in entries:
            state.apply(entry)
        return state

    def build_prompt(self, request: Entry | None = None) -> Prompt:
        """Return the prompt for a `request` entry. A summary request contains its own text."""
        if request and "text" in request:
            return Prompt((Message("user", request["text"]),))
        system = Message("system", self.setup["system"])
        return Prompt((system, *self.messages), self.tools)

    def has_pending(self, kind: str) -> bool:
        return any(item["kind"] == kind for item in self.inbox)

    def apply(self, entry: Entry) -> None:
        """Update the state from `entry`. Unknown types, such as a plugin's, are ignored."""
        try:
            if "reply" in entry and (usage := entry["reply"].get("usage")):
                self.tokens += usage["input_tokens"] + usage["output_tokens"]
            if handler := _HANDLERS.get(entry["type"]):
                handler(self, entry)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InvalidArgument(f"the log has a bad {entry['type']} entry: {error!r}") from None

    def _on_setup(self, entry: Entry) -> None:
        self.verified &= entry["verify"] == self.setup.get("verify")
        if any(entry[key] != self.setup.get(key) for key in ("route", "context_tokens")):
            self.min_overflow_tokens = None
        self.setup = {key: entry[key] for key in (*PERSISTED_DEFAULTS, "verify_redacted", "tools")}
        self.tools = tuple([ToolSpec(**tool) for tool in entry["tools"]])
        self._reopen_turn_if_unverified()

    def _on_workspace(self, entry: Entry) -> None:
        self.workspace = entry["path"]

    def _on_run(self, entry: Entry) -> None:
        self.verified = False  # The files may have changed, or be in another workspace.
        self._reopen_turn_if_unverified()

    def _on_inbox(self, entry: Entry) -> None:
        self.inbox.append(entry)

    def _on_turn(self, entry: Entry) -> None:
        first_message = self.inbox.pop(
            [item["kind"] != "inject" for item in self.inbox].index(True)
        )
        self.goal, self.task, self.is_in_turn = (
            self.goal or first_message["text"],
            first_message["text"],
            True,
        )
        self._append_user_message(first_message["text"])

    def _on_step(self, entry: Entry) -> None:
        self.steps = entry["step"]
        if self.inbox:
            for item in self.inbox:
                if item["kind"] != "followup":
                    self._append_user_message(item["text"])
            self.inbox = [item for item in self.inbox if item["kind"] == "followup"]

    def _on_reply(self, entry: Entry) -> None:
        message = Message.from_json(entry["reply"]["message"])
        self.messages.append(message)
        self.pending_calls = list(message.tool_calls)
        self.calls_redacted = "calls_redacted" in entry
        self.answer = None if self.pending_calls else message.content
        self.refused, self.verified = entry["reply"]["finish_reason"] == "refusal", False
        if "feedback" in entry:
            self._append_user_message(entry["feedback"])

    def _on_call(self, entry: Entry) -> None:
        self.is_call_in_flight = True

    def _on_result(self, entry: Entry) -> None:
        self.messages.append(Message.from_json(entry["message"]))
        del self.pending_calls[0]
        self.is_call_in_flight = False

    def _on_plan(self, entry: Entry) -> None:
        self.plan = entry["steps"]

    def _on_delegated(self, entry: Entry) -> None:
        self.delegated_steps += "summary" not in entry

    def _on_verdict(self, entry: Entry) -> None:
        self.verified = entry["passed"]
        if "feedback" in entry:
            self._append_user_message(entry["feedback"])

    def _on_overflow(self, entry: Entry) -> None:
        if "size" in entry:
            self.min_overflow_tokens = min(entry["size"], self.min_overflow_tokens or entry["size"])

    def _on_trim(self, entry: Entry) -> None:
        for index, text in entry["texts"]:
            self.messages[index] = replace(self.messages[index], content=text, images=())

    def _on_summary(self, entry: Entry) -> None:
        if entry["replaces"]:
            self.messages[: entry["replaces"]] = [Message("user", entry["text"])]

    def _on_end(self, entry: Entry) -> None:
        self.is_in_turn = entry["status"] in ("limit", "unfinished")

    def _reopen_turn_if_unverified(self) -> None:
        """Reopen the turn to verify its final answer, unless a follow-up turn is pending."""
        is_unverified = self.answer is not None and not (self.verified or self.refused)
        if is_unverified and self.setup["verify"] and not self.has_pending("followup"):
            self.is_in_turn = True

    def _append_user_message(self, text: str) -> None:
        self.messages.append(Message("user", text))
        self.answer, self.refused, self.verified = None, False, False


_HANDLERS = {
    name.removeprefix("_on_"): method
    for name, method in vars(State).items()
    if name.startswith("_on_")
}
"""The `State` method that applies each entry type."""


def requests(entries: Iterable[Entry]) -> Iterator[Prompt]:
    """Rebuild every request that a session made."""
    state = State()
    for entry in entries:
        state.apply(entry)
        if entry["type"] == "request":
            yield state.build_prompt(entry)

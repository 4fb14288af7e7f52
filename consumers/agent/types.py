"""The agent's settings, its result and its interface to a sandbox."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import Delta, Retry
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Shell
from seamkit.capabilities.tools import Tool, Tools
from seamkit.consumers.agent.log import Entry
from seamkit.consumers.agent.tools import plan

EventCallback = Callable[[Entry | Delta | Retry], None]
"""Receives each entry after it is logged, and the model's text as it is streamed."""

Status = Literal["verified", "unverified", "refused", "limit", "unfinished"]

DEFAULT_SYSTEM_PROMPT = """\
You are a coding agent. Your tools work in a sandbox, and paths are relative to its workspace.
Look before you change anything. For work of several steps, keep a plan with the plan tool.
Check your changes by running them. A denial is the operator's decision: do not work around it.
When you have finished, or cannot go on, reply without a tool call and say which, briefly."""

PERSISTED_DEFAULTS: Mapping[str, Any] = {
    "system": DEFAULT_SYSTEM_PROMPT,
    "verify": "",
    "verify_timeout": None,
    "route": "default",
    "summary_route": None,
    "context_tokens": 100_000,
}
"""The settings that persist in the log between runs, with their defaults."""


class AgentSandbox(Protocol):
    """The seams that the agent requires of a sandbox."""

    @property
    def tools(self) -> Tools: ...
    @property
    def llm(self) -> LLM: ...
    @property
    def shell(self) -> Shell: ...


@dataclass(frozen=True)
class Settings:
    system: str | None = None
    """If None, the logged value is used, as for every setting in `PERSISTED_DEFAULTS`."""
    verify: str | None = None
    """A command that must succeed before a turn is complete. "" disables verification."""
    verify_timeout: float | None = None
    route: str | None = None
    summary_route: str | None = None
    max_steps: int = 100
    """This limit and `max_tokens` apply to one call of `Agent.run`."""
    max_tokens: int | None = None
    context_tokens: int | None = None
    tools: Sequence[Tool] = (plan,)
    """Tools that act on the agent, offered in addition to the sandbox's tools."""

    def __post_init__(self) -> None:
        for name in ("max_steps", "max_tokens", "context_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InvalidArgument(f"{name} must be at least 1, not {value}")
        if self.verify and self.verify.isspace():
            raise InvalidArgument("the verify command is blank, so it would always succeed")

    def apply_defaults(self, setup: Mapping[str, Any]) -> Self:
        """Return a copy with unset fields taken from a logged `setup`, or from the defaults."""
        if self.verify is None and setup.get("verify_redacted"):
            raise InvalidArgument(
                "the verify command contains a secret, which is redacted in the log. "
                f"Give it again: {setup['verify']}"
            )
        unset_names = [name for name in PERSISTED_DEFAULTS if getattr(self, name) is None]
        return replace(
            self, **{name: setup.get(name, PERSISTED_DEFAULTS[name]) for name in unset_names}
        )


@dataclass(frozen=True)
class Result:
    status: Status
    text: str
    """The model's final answer, or an empty string if the run ended without one."""
    steps: int
    tokens: int
    log: Path

"""The agent, its hooks and its default loop. Each action is logged when it happens."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Self

from seamkit.capabilities.errors import InvalidArgument, SeamkitError
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.llm import ContextOverflow, Message, Prompt, Reply, ToolCall
from seamkit.capabilities.tools import Tool, ToolResult
from seamkit.consumers.agent.context import compact_context, truncate_middle
from seamkit.consumers.agent.log import Entry, SessionLog
from seamkit.consumers.agent.redaction import DeltaRedactor, Redact, redact_reply, redact_schema
from seamkit.consumers.agent.state import State
from seamkit.consumers.agent.tools import bind_to_agent
from seamkit.consumers.agent.types import (
    PERSISTED_DEFAULTS,
    AgentSandbox,
    EventCallback,
    Result,
    Settings,
    Status,
)

LOOP_SERVICE = "agent.loop"
"""The service that a plugin provides to replace `run_default_loop`."""
MAX_VERIFY_OUTPUT_LENGTH = 8000

OUTCOME_UNKNOWN_MESSAGE = (
    "Outcome unknown: the agent was interrupted during this call, which may have run in whole, "
    "in part or not at all. It was not run again. Check its effects before you repeat it."
)
REDACTED_CALL_MESSAGE = (
    "Not run: a call in this reply held a secret, and the agent was interrupted before it ran "
    "them all. Make the call again if you still need it."
)
TRUNCATED_REPLY_MESSAGE = (
    "Your reply reached the length limit, so no tool call in it was run. Go on in smaller steps."
)


class _SessionUsage(NamedTuple):
    steps: int
    tokens: int


class Hooks:
    """Override any method. Hooks are not logged, so they affect a prompt only through the inbox."""

    async def before_step(self, agent: Agent) -> None:
        """Run before the inbox is delivered to the model."""

    async def around_request(
        self, prompt: Prompt, route: str, send: Callable[[str], Awaitable[Reply]]
    ) -> Reply:
        """Return the reply. An override may change the route, retry, or not call `send`."""
        return await send(route)

    async def before_stop(self, agent: Agent) -> None:
        """Run after the model's final answer. Call `agent.steer` to continue the turn."""


class Agent:
    """Starts or resumes the session in `log`, and locks that file until `close`."""

    def __init__(
        self,
        box: AgentSandbox,
        log: StrPath,
        settings: Settings | None = None,
        *,
        hooks: Hooks | None = None,
        on_event: EventCallback = lambda event: None,
    ) -> None:
        self.box = box
        self.hooks = hooks or Hooks()
        self.on_event = on_event
        self.log = SessionLog(log)
        try:
            self.state = State.from_entries(self.log.recover())
            self.settings = (settings or Settings()).apply_defaults(self.state.setup)
        except BaseException:
            self.log.close()
            raise
        self._bound_tools = [bind_to_agent(tool, self) for tool in self.settings.tools]
        self.redact: Redact = getattr(box, "redact", str)
        self._unredacted_setup: dict[str, Any] = {}
        self._unredacted_calls: tuple[ToolCall, ...] = ()
        """The last reply's tool calls. Empty after a resume."""
        self._is_running = False
        self._usage_at_run_start = self._session_usage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self.log.close()

    def followup(self, text: str) -> None:
        """Queue `text` to start a new turn after the current one ends."""
        self._post_to_inbox("followup", text)

    def steer(self, text: str) -> None:
        """Send `text` at the next step. The turn does not end until the model receives it."""
        self._post_to_inbox("steer", text)

    def inject(self, text: str) -> None:
        """Add `text` to the context at the next step, without causing a step."""
        self._post_to_inbox("inject", text)

    async def run(self, task: str | None = None) -> Result:
        """Run until the inbox is empty or a limit is reached. `task` steers an unfinished turn.

        Raises:
            ModelError, Denied: a request failed after any retries. The session can be resumed.
        """
        if self._is_running:
            raise InvalidArgument("the agent is already running. Use followup, steer or inject.")
        if task is None and not (self.state.goal or self._has_work):
            raise InvalidArgument("a new session needs a task")
        if task is not None:
            self._post_to_inbox("steer" if self.state.is_in_turn else "followup", task)
        self.record("run")
        self._is_running, self._usage_at_run_start = True, self._session_usage
        try:
            await self._run_turns()
        except SeamkitError as error:
            self.record("error", error=self.redact(f"{type(error).__name__}: {error}"))
            raise
        finally:
            self._is_running = False
        state = self.state
        return Result(self._status, state.answer or "", state.steps, state.tokens, self.log.path)

    def record(self, type: str, **fields: Any) -> Entry:
        """Append an entry to the log and apply it. Nothing else may change the state."""
        entry = self.log.append(type, **fields)
        self.state.apply(entry)
        self.on_event(entry)
        return entry

    @property
    def has_stopped(self) -> bool:
        """Whether the model gave a final answer, and no steering message is pending."""
        return self.state.answer is not None and not self.state.has_pending("steer")

    @property
    def has_reached_limit(self) -> bool:
        tokens = self.remaining_tokens
        return self.remaining_steps <= 0 or (tokens is not None and tokens <= 0)

    @property
    def remaining_steps(self) -> int:
        """The steps that remain in this run."""
        return self.settings.max_steps - (
            self._session_usage.steps - self._usage_at_run_start.steps
        )

    @property
    def remaining_tokens(self) -> int | None:
        """The tokens that remain in this run, or None if there is no limit."""
        limit = self.settings.max_tokens
        return (
            None if limit is None else limit - (self.state.tokens - self._usage_at_run_start.tokens)
        )

    async def step(self) -> None:
        """Deliver the inbox messages and request one reply. `run_calls` runs its tool calls."""
        await self.run_calls()
        await self.hooks.before_step(self)
        self._log_setup()
        self.record("step", step=self.state.steps + 1)
        reply = await self._request_within_budget()
        redacted_reply, self._unredacted_calls = redact_reply(reply, self.redact), reply.tool_calls
        feedback_fields = (
            {"feedback": TRUNCATED_REPLY_MESSAGE} if reply.finish_reason == "length" else {}
        )
        redaction_fields = (
            {"calls_redacted": True} if redacted_reply.tool_calls != reply.tool_calls else {}
        )
        self.record("reply", reply=redacted_reply.to_json(), **feedback_fields, **redaction_fields)

    async def send_request(self, route: str, **fields: Any) -> Reply:
        """Log a request entry, and send the prompt that is derived from the log."""
        prompt = self.state.build_prompt(self.record("request", route=route, **fields))

        async def send(route: str) -> Reply:
            delta_redactor = DeltaRedactor(self.box, self.on_event)
            async with self.box.llm.stream(
                prompt.messages, tools=prompt.tools, route=route
            ) as events:
                async for event in events:
                    if not fields:
                        delta_redactor.feed(event)
                    if isinstance(event, Reply):
                        reply = event
            return reply

        try:
            return await self.hooks.around_request(prompt, route, send)
        except ContextOverflow as error:
            overflow_fields = {"summary": True} if fields else {"size": prompt.estimated_tokens}
            self.record("overflow", error=self.redact(str(error)), **overflow_fields)
            raise

    async def run_calls(self) -> None:
        """Record a result for each pending call. A call that was started is never run again."""
        while self.state.pending_calls:
            call = self.state.pending_calls[0]
            if is_unknown := self.state.is_call_in_flight:
                result = ToolResult(OUTCOME_UNKNOWN_MESSAGE, is_error=True)
            else:
                self.record("call", name=call.name, arguments=call.arguments)
                result = await self._run_next_call()
            message = Message("tool", result.text, result.images, (), call.id, result.is_error)
            rule = result.rule and self.redact(result.rule)
            self.record("result", message=message.to_json(), rule=rule, unknown=is_unknown)

    async def verify(self) -> None:
        """Run the verify command, if it is set. A failure is sent to the model as feedback."""
        await self.run_calls()
        self._log_setup()
        if not self.settings.verify:
            return
        start_time = time.monotonic()
        completed = await self.box.shell.run(
            self.settings.verify, timeout=self.settings.verify_timeout
        )
        text = "\n".join(
            ((completed.stdout + completed.stderr).decode(errors="replace"), *completed.notes)
        )
        output = truncate_middle(self.redact(text).strip(), MAX_VERIFY_OUTPUT_LENGTH)
        exit_description = "timed out" if completed.timed_out else f"exit status {completed.status}"
        passed = completed.status == 0 and not completed.timed_out
        command = self.state.setup["verify"]
        feedback = (
            f"The work is not done. The check `{command}` failed ({exit_description}):\n{output}"
        )
        self.record(
            "verdict",
            command=command,
            passed=passed,
            ending=exit_description,
            output=output,
            seconds=round(time.monotonic() - start_time, 3),
            **({} if passed else {"feedback": feedback}),
        )

    async def _run_turns(self) -> None:
        loop = getattr(self.box, "services", {}).get(LOOP_SERVICE, run_default_loop)
        self._log_setup()
        while self._has_work:
            if not self.state.is_in_turn:
                self.record("turn")
            await loop(self)
            self.record("end", status=self._status)
            if self.state.is_in_turn:
                return

    async def _run_next_call(self) -> ToolResult:
        pending_calls = self.state.pending_calls
        if self.state.calls_redacted and not self._unredacted_calls:
            return ToolResult(REDACTED_CALL_MESSAGE, is_error=True)
        call = (self._unredacted_calls or pending_calls)[-len(pending_calls)]
        return await self.box.tools.call(
            self._get_agent_tools().get(call.name, call.name), call.arguments
        )

    async def _request_within_budget(self) -> Reply:
        budget = self.state.setup["context_tokens"]
        if self.state.min_overflow_tokens:
            budget = min(budget, self.state.min_overflow_tokens * 4 // 5)
        # Compact to 60% of the budget, so that the server's prefix cache lasts for many steps.
        if self.state.build_prompt().estimated_tokens > budget:
            await compact_context(self, budget * 3 // 5)
        while True:
            try:
                return await self.send_request(self.state.setup["route"])
            except ContextOverflow:
                if not await compact_context(self, self.state.build_prompt().estimated_tokens // 2):
                    raise

    def _get_agent_tools(self) -> dict[str, Tool]:
        sandbox_tool_names = {tool.name for tool in self.box.tools.list()}
        return {
            tool.name: tool for tool in self._bound_tools if tool.name not in sandbox_tool_names
        }

    def _log_setup(self) -> None:
        setup = {name: getattr(self.settings, name) for name in PERSISTED_DEFAULTS}
        setup["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            for tool in (*self.box.tools.list(), *self._get_agent_tools().values())
        ]
        if setup == self._unredacted_setup:
            return
        redacted_setup = setup | {name: self.redact(setup[name]) for name in ("system", "verify")}
        redacted_setup["verify_redacted"] = redacted_setup["verify"] != setup["verify"]
        redacted_setup["tools"] = redact_schema(setup["tools"], self.redact)
        if redacted_setup != self.state.setup:
            self.record("setup", **redacted_setup)
        self._unredacted_setup = setup

    def _post_to_inbox(self, kind: str, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise InvalidArgument("a message to the agent must be a non-blank string")
        self.record("inbox", kind=kind, text=self.redact(text))

    @property
    def _session_usage(self) -> _SessionUsage:
        return _SessionUsage(self.state.steps + self.state.delegated_steps, self.state.tokens)

    @property
    def _has_work(self) -> bool:
        return (
            self.state.is_in_turn
            or self.state.has_pending("followup")
            or self.state.has_pending("steer")
        )

    @property
    def _status(self) -> Status:
        """The status, derived only from the log, so that a custom loop cannot override it."""
        if not self.has_stopped:
            return "limit" if self.has_reached_limit else "unfinished"
        if self.state.refused:
            return "refused"
        if self.state.verified:
            return "verified"
        return "unfinished" if self.state.setup["verify"] else "unverified"


async def run_default_loop(agent: Agent) -> None:
    """Run one turn, which may have started in an earlier process."""
    while True:
        await agent.run_calls()
        if await _confirm_stop(agent) or agent.has_reached_limit:
            return
        await agent.step()


async def _confirm_stop(agent: Agent) -> bool:
    """Return whether the turn can end. The hook, the verifier or the inbox can continue it."""
    if agent.has_stopped:
        await agent.hooks.before_stop(agent)
    if agent.has_stopped and not (agent.state.verified or agent.state.refused):
        await agent.verify()
    return agent.has_stopped

"""Replay of a logged session: the same messages and replies, with the tools executed again."""

from collections import deque
from dataclasses import replace

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.fs import StrPath
from seamkit.consumers.agent.agent import Agent, Hooks
from seamkit.consumers.agent.log import Entry, read_log
from seamkit.consumers.agent.state import State
from seamkit.consumers.agent.types import AgentSandbox, EventCallback, Result, Settings


class _InboxReplayHooks(Hooks):
    """Posts each logged inbox message after the same number of replies as in the original run."""

    def __init__(self, entries: list[Entry]) -> None:
        self._pending_messages: deque[tuple[int, Entry]] = deque()
        self.reply_count = 0
        is_awaiting_reply = False
        for entry in entries:
            self.reply_count += entry["type"] == "reply"
            if entry["type"] in ("step", "reply", "error"):
                is_awaiting_reply = entry["type"] == "step"
            elif entry["type"] == "inbox":
                self._pending_messages.append((self.reply_count + is_awaiting_reply, entry))

    async def before_step(self, agent: Agent) -> None:
        while self._pending_messages and self._pending_messages[0][0] <= agent.state.steps:
            _, entry = self._pending_messages.popleft()
            agent.record("inbox", kind=entry["kind"], text=entry["text"])

    before_stop = before_step


async def replay(
    box: AgentSandbox,
    source: StrPath,
    log: StrPath,
    settings: Settings | None = None,
    *,
    on_event: EventCallback = lambda event: None,
) -> Result:
    """Replay `source` into `log`. The route in `settings` must be a `replay` route for `source`."""
    entries = list(read_log(source))
    original_state, hooks = State.from_entries(entries), _InboxReplayHooks(entries)
    if not hooks.reply_count:
        raise InvalidArgument(f"{source} has no replies to replay")
    if any("calls_redacted" in entry for entry in entries):
        raise InvalidArgument(f"{source} cannot be replayed: a secret was redacted from a call")
    caller_settings = settings or Settings()
    settings = replace(
        caller_settings.apply_defaults(original_state.setup),
        route=caller_settings.route,
        summary_route=None,
        max_steps=hooks.reply_count + original_state.delegated_steps,
    )
    with Agent(box, log, settings, hooks=hooks, on_event=on_event) as agent:
        await hooks.before_step(agent)
        return await agent.run()

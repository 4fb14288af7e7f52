"""Context compaction: truncate old tool results, then summarize old messages."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from seamkit.capabilities.llm import ContextOverflow, Message, Reply
from seamkit.consumers.agent.log import Entry
from seamkit.consumers.agent.redaction import Redact, redact_reply
from seamkit.consumers.agent.state import State

TRIMMED_LENGTH = 300
MIN_TRANSCRIPT_LENGTH = 1000

SUMMARY_PROMPT = """\
Below is the earlier part of a coding session, which is about to be removed from the context.
Write brief notes for whoever carries on: the user's instructions, what was done and learned,
the files that changed, what failed, and what remains. Keep exact names, paths and commands.

"""

_PATH_PATTERN = re.compile(r"[\w-]+(?:[./][\w-]+)+")


class Session(Protocol):
    """The part of `Agent` that compaction uses."""

    state: State
    redact: Redact

    def record(self, type: str, **fields: Any) -> Entry: ...

    async def send_request(self, route: str, **fields: Any) -> Reply: ...


async def compact_context(session: Session, target_tokens: int) -> bool:
    """Reduce the next prompt towards `target_tokens`. Return whether it became smaller."""
    state = session.state
    initial_tokens = _estimate_tokens(state)
    recent_start_index = _find_recent_start(state.messages, target_tokens)
    _trim_results(
        session, _sort_by_relevance(state, recent_start_index), target_tokens, TRIMMED_LENGTH
    )
    if _estimate_tokens(state) > target_tokens and recent_start_index > 1:
        await _summarize_messages(session, recent_start_index, target_tokens)
    # Only recent results remain to be truncated, so use a larger limit.
    _trim_results(
        session, range(len(state.messages)), target_tokens, max(TRIMMED_LENGTH, target_tokens // 4)
    )
    return _estimate_tokens(state) < initial_tokens


def truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half_length = max(1, (max_length - 50) // 2)
    omitted_count = len(text) - 2 * half_length
    return f"{text[:half_length]}\n[{omitted_count:,} characters left out]\n{text[-half_length:]}"


def _estimate_tokens(state: State) -> int:
    return state.build_prompt().estimated_tokens


def _find_recent_start(messages: Sequence[Message], target_tokens: int) -> int:
    """Return the index of the last complete steps that fit in half of `target_tokens`.

    The final step is included whatever the size of its results, which can be truncated. Its reply
    cannot be truncated, so if the reply alone is too long, return the index after that step.
    """
    remaining_tokens, start_index = target_tokens // 2, None
    for index in reversed(range(len(messages))):
        remaining_tokens -= messages[index].estimated_tokens
        if remaining_tokens < 0 and start_index is not None:
            break
        if messages[index].role == "assistant":
            if messages[index].estimated_tokens > target_tokens:
                return index + 1 + len(messages[index].tool_calls)
            start_index = index
    return start_index or 0


def _sort_by_relevance(state: State, end_index: int) -> list[int]:
    """Return indexes, oldest first, but results for paths in the task or open plan steps last."""
    open_steps = (step["text"] for step in state.plan if not step["done"])
    task_paths = set(_PATH_PATTERN.findall(" ".join((state.goal, state.task, *open_steps))))
    relevant_call_ids = {
        call.id
        for message in state.messages[:end_index]
        for call in message.tool_calls
        if any(path in call.arguments for path in task_paths)
    }
    return sorted(
        range(end_index), key=lambda index: state.messages[index].tool_call_id in relevant_call_ids
    )


def _trim_results(
    session: Session, candidate_indexes: Iterable[int], target_tokens: int, max_length: int
) -> None:
    excess_tokens = _estimate_tokens(session.state) - target_tokens
    texts = []
    for index in candidate_indexes:
        message = session.state.messages[index]
        if excess_tokens > 0 and message.role == "tool":
            text = truncate_middle(
                message.content + "\n[image left out]" * len(message.images), max_length
            )
            saved_tokens = message.estimated_tokens - Message("tool", text).estimated_tokens
            if saved_tokens > 0:
                texts.append((index, text))
                excess_tokens -= saved_tokens
    if texts:
        session.record("trim", texts=texts)


async def _summarize_messages(session: Session, end_index: int, target_tokens: int) -> None:
    state = session.state
    old_messages = state.messages[:end_index]
    reply = await _request_summary(
        session, "\n\n".join(map(_format_message, old_messages)), 3 * target_tokens
    )
    plan = "\n".join(f"[{'x' if step['done'] else ' '}] {step['text']}" for step in state.plan)
    sections = {
        "Goal": state.goal,
        "Current request": state.task if state.task != state.goal else "",
        "Plan": plan,
        "Notes on the work so far": reply.text,
    }
    text = "\n\n".join(f"{title}:\n{body}" for title, body in sections.items() if body)
    is_shorter = Message("user", text).estimated_tokens < sum(
        message.estimated_tokens for message in old_messages
    )
    is_usable = is_shorter and reply.text.strip() and reply.finish_reason != "refusal"
    session.record(
        "summary", reply=reply.to_json(), text=text, replaces=end_index if is_usable else 0
    )


async def _request_summary(session: Session, transcript: str, max_length: int) -> Reply:
    """Request a summary. Halve the transcript on overflow: this route's context may be smaller."""
    route = session.state.setup["summary_route"] or session.state.setup["route"]
    while True:
        try:
            reply = await session.send_request(
                route, text=SUMMARY_PROMPT + truncate_middle(transcript, max_length)
            )
            return redact_reply(reply, session.redact)
        except ContextOverflow:
            max_length = min(max_length, len(transcript)) // 2
            if max_length < MIN_TRANSCRIPT_LENGTH:
                raise


def _format_message(message: Message) -> str:
    calls = (
        f"\n{call.name} {truncate_middle(call.arguments, TRIMMED_LENGTH)}"
        for call in message.tool_calls
    )
    return f"{message.role}: {message.content}{''.join(calls)}"

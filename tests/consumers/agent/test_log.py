import tempfile
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import ContextOverflow, Message, Reply, Route, ToolCall
from seamkit.capabilities.tools import Image
from seamkit.consumers.agent import Agent, Hooks, Settings, State, fork, read_log, replay, requests
from seamkit.providers.llm.routes import Routes
from tests.support.agent import FakeSandbox, assert_well_formed, build_emit_call
from tests.support.recording_enforcer import RecordingEnforcer


class Crash(BaseException):
    pass


TWO_CALLS = tuple(ToolCall(str(size), "emit", f'{{"size": {size}}}') for size in (1, 2))
texts = st.text(st.characters(), max_size=20).map("t{}".format)
script_items = st.one_of(
    texts,
    st.integers(0, 4000).map(build_emit_call),
    texts.map(lambda text: {"tool": "plan", "arguments": {"steps": [{"text": text}]}}),
    st.integers(0, 6000).map(lambda size: build_emit_call(path="p" * size)),
    texts.map(lambda text: Reply(Message("assistant", text), "length")),
    st.just(
        Reply(Message("assistant", "", (Image(b"\xff", "image/png"),), TWO_CALLS, reasoning="r"))
    ),
    st.just(ContextOverflow("long")),
)
inbox_messages = st.none() | st.tuples(st.sampled_from(["followup", "steer", "inject"]), texts)


class InboxHooks(Hooks):
    def __init__(self, inbox_messages):
        self.inbox_messages = list(inbox_messages)

    async def before_step(self, agent):
        if self.inbox_messages and (message := self.inbox_messages.pop()):
            getattr(agent, message[0])(message[1])

    before_stop = before_step


@settings(max_examples=120)
@given(
    st.lists(script_items, min_size=8, max_size=30),
    st.lists(inbox_messages, max_size=10),
    st.lists(st.integers(0, 1), max_size=8),
    st.sets(st.integers(3, 120), max_size=4),
    st.integers(400, 3000),
)
def test_every_request_equals_the_one_rebuilt_from_the_log(
    script, inbox_messages, exit_codes, crash_indexes, budget
):
    box = FakeSandbox(
        lambda prompt: script.pop() if script and prompt.tools else "Done.", exit_codes
    )
    hooks, event_indexes = InboxHooks(inbox_messages), iter(range(10**6))

    def crash(event):
        if (
            isinstance(event, dict)
            and event["type"] != "request"
            and next(event_indexes) in crash_indexes
        ):
            raise Crash

    async def run_agent(log):
        options = Settings(verify="check", context_tokens=budget)
        with Agent(box, log, options, hooks=hooks, on_event=crash) as agent:
            try:
                await agent.run("go" if script else None)
            except Crash, ContextOverflow:
                return False
            finally:
                assert agent.state == State.from_entries(read_log(log))
        return not script

    async def run_until_complete(log):
        while not await run_agent(log):
            pass

    with tempfile.TemporaryDirectory() as directory:
        anyio.run(run_until_complete, log := Path(directory, "log"))
        assert list(requests(read_log(log))) == box.model.prompts
    for prompt in box.model.prompts:
        assert_well_formed(prompt)


async def run_agent(box, log, task=None, **options):
    with Agent(box, log, **options) as agent:
        return await agent.run(task)


async def test_an_interrupted_call_is_reported_as_unknown_and_the_next_call_runs(log):
    def crash():
        raise Crash

    with pytest.raises(Crash):
        await run_agent(
            FakeSandbox([Reply(Message("assistant", tool_calls=TWO_CALLS))], (), crash), log, "go"
        )
    box = FakeSandbox(["Done."])
    await run_agent(box, log)
    assert box.calls == [{"size": 2}]
    assert box.get_prompt_texts()[-2].startswith("Outcome unknown")


async def test_a_log_truncated_at_any_byte_resumes(log):
    await run_agent(FakeSandbox([build_emit_call(), "Done."]), log, "go")
    complete_log = log.read_bytes()
    for size in range(0, len(complete_log), 37):
        log.write_bytes(complete_log[:size])
        assert (await run_agent(FakeSandbox(lambda prompt: "Done."), log, "again")).text == "Done."
        assert log.read_bytes().startswith(complete_log[: complete_log.rfind(b"\n", 0, size) + 1])
        assert list(read_log(log))[-1]["type"] == "end"


async def test_a_fork_continues_from_its_step_and_preserves_the_source(log, tmp_path):
    await run_agent(FakeSandbox([build_emit_call(1), build_emit_call(2), "Done."]), log, "go")
    original = log.read_bytes()
    fork(log, tmp_path / "fork", step=1)
    box = FakeSandbox(["Other."])
    assert (await run_agent(box, tmp_path / "fork", "try this")).steps == 2
    assert box.get_prompt_texts() == ["go", "", "x", "try this"]
    assert log.read_bytes() == original
    with pytest.raises(InvalidArgument, match="has 3 steps"):
        fork(log, tmp_path / "far", step=4)
    with pytest.raises(InvalidArgument, match="exists"):
        fork(log, tmp_path / "fork")


async def test_a_replay_makes_the_same_requests(log, tmp_path):
    script = [
        *[build_emit_call(250)] * 12,
        ContextOverflow("long"),
        "One.",
        "Two.",
        build_emit_call(),
        "Three.",
    ]
    box = FakeSandbox(lambda prompt: script.pop(0) if prompt.tools else "notes", [1])
    hooks = InboxHooks([("steer", "hurry"), None, ("followup", "more"), None])
    await run_agent(
        box, log, "go", settings=Settings(verify="check", context_tokens=1200), hooks=hooks
    )
    replay_box = FakeSandbox([], [1])
    replay_box.llm = Routes({"default": Route("replay", log=log)}).create_llm(RecordingEnforcer())
    assert (await replay(replay_box, log, tmp_path / "again")).status == "verified"
    assert list(requests(read_log(tmp_path / "again"))) == box.model.prompts
    assert replay_box.calls == box.calls


async def test_a_fork_excludes_the_turn_after_its_step(log, tmp_path):
    await run_agent(FakeSandbox(["One."]), log, "first")
    await run_agent(FakeSandbox(["Two."]), log, "regretted")
    for step, expected_texts in [(0, ["first", "better"]), (1, ["first", "One.", "better"])]:
        fork(log, tmp_path / str(step), step=step)
        await run_agent(box := FakeSandbox(["Other."]), tmp_path / str(step), "better")
        assert box.get_prompt_texts() == expected_texts


@pytest.mark.parametrize(("original_budget", "replay_budget"), [(1200, 100_000), (100_000, 1200)])
async def test_a_replay_with_another_context_budget_makes_the_same_calls(
    log, tmp_path, original_budget, replay_budget
):
    script = [*map(build_emit_call, range(250, 270)), "Done."]
    box = FakeSandbox(lambda prompt: script.pop(0) if prompt.tools else "notes")
    await run_agent(box, log, "go", settings=Settings(context_tokens=original_budget))
    replay_box = FakeSandbox([])
    replay_box.llm = Routes({"default": Route("replay", log=log)}).create_llm(RecordingEnforcer())
    result = await replay(
        replay_box, log, tmp_path / "again", Settings(context_tokens=replay_budget)
    )
    assert (result.text, replay_box.calls) == ("Done.", box.calls)


@pytest.mark.parametrize(
    "reformat",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data + b"\n",
        lambda data: data.replace(b'"type": ', b'"type":').rstrip(),
    ],
    ids=["crlf", "bom-and-blank-line", "compact-and-no-last-newline"],
)
async def test_a_reformatted_log_resumes_and_replays(log, reformat):
    await run_agent(FakeSandbox([build_emit_call(), "One."]), log, "go")
    entries = list(read_log(log))
    log.write_bytes(reformat(log.read_bytes()))
    llm = Routes({"default": Route("replay", log=log)}).create_llm(RecordingEnforcer())
    assert (await llm.complete("go")).tool_calls
    await run_agent(FakeSandbox(["Two."]), log, "more")
    assert list(read_log(log))[: len(entries)] == entries


def test_a_log_is_private_and_has_one_writer(log):
    with Agent(FakeSandbox([]), log), pytest.raises(InvalidArgument, match="in use"):
        Agent(FakeSandbox([]), log)
    assert (log.stat().st_mode & 0o777, log.parent.stat().st_mode & 0o777) == (0o600, 0o700)


HEADER = b'{"type": "session", "version": 1}\n'


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"my notes", "not a session log"),
        (b'{"type": "session", "version": 2}\n', "log version 2"),
        (HEADER + b"\0\0\n" + HEADER, ":2: the log is damaged"),
        (HEADER + b"\n[1]\n", ":3: the log is damaged"),
        (HEADER + b'{"type": "reply"}\n', "bad reply entry"),
        (HEADER + b'{"type": "turn"}\n', "bad turn entry"),
    ],
)
def test_an_invalid_log_is_rejected_and_not_modified(tmp_path, content, expected_message):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(InvalidArgument, match=expected_message):
        Agent(FakeSandbox([]), path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("tail", [b'{"type": "ru', b"12", b"{}"])
def test_an_unterminated_last_line_that_is_not_an_entry_is_removed(tmp_path, tail):
    (path := tmp_path / "log").write_bytes(HEADER + tail)
    Agent(FakeSandbox([]), path).close()
    assert path.read_bytes() == HEADER

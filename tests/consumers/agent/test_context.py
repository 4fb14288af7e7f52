import pytest

from seamkit.capabilities.llm import ContextOverflow, Message, Reply
from seamkit.consumers.agent import Agent, Settings
from seamkit.providers.llm.scripted import Scripted
from tests.support.agent import FakeSandbox, assert_well_formed, build_emit_call, read_entries


async def run_agent(box, log, task="go", **settings):
    with Agent(box, log, Settings(summary_route="fast", **settings)) as agent:
        return await agent.run(task)


async def test_old_results_are_trimmed_before_anything_is_summarised(log):
    box = FakeSandbox([*[build_emit_call(3000)] * 6, "Done."])
    await run_agent(box, log, context_tokens=5000)
    assert "characters left out" in box.get_prompt_texts()[2]
    assert box.get_prompt_texts()[-1] == "x" * 3000
    assert not read_entries(log, "summary")
    assert len(read_entries(log, "result")[0]["message"]["content"]) == 3000


async def test_a_result_for_a_path_in_the_task_is_trimmed_last(log):
    box = FakeSandbox(
        [build_emit_call(3000, path="src/a.py"), *[build_emit_call(3000, path="b.py")] * 9, "Done."]
    )
    await run_agent(box, log, "Fix src/a.py.", context_tokens=10_000)
    assert box.get_prompt_texts()[2] == "x" * 3000
    assert "characters left out" in box.get_prompt_texts()[4]


async def test_a_summary_keeps_the_goal_the_plan_and_the_last_steps(log):
    plan = {"tool": "plan", "arguments": {"steps": [{"text": "look", "done": True}]}}
    box = FakeSandbox(
        [plan, *[build_emit_call(250)] * 60, "Done."], fast=Scripted(lambda prompt: "notes")
    )
    await run_agent(box, log, "the goal", context_tokens=2000)
    assert (
        box.get_prompt_texts()[0]
        == "Goal:\nthe goal\n\nPlan:\n[x] look\n\nNotes on the work so far:\nnotes"
    )
    assert box.model.prompts[-1].messages[2].role == "assistant"
    assert max(prompt.estimated_tokens for prompt in box.model.prompts) <= 2000


async def test_a_result_larger_than_the_budget_is_truncated(log):
    box = FakeSandbox([build_emit_call(30_000), "Done."])
    await run_agent(box, log, context_tokens=2000)
    assert box.model.prompts[-1].estimated_tokens <= 2000


async def test_an_overflow_is_retried_after_compaction_and_lowers_the_budget(log):
    def generate_reply(prompt):
        return ContextOverflow("long") if prompt.estimated_tokens > 4000 else build_emit_call(3000)

    await run_agent(
        FakeSandbox(generate_reply, fast=Scripted(lambda prompt: "notes")), log, max_steps=20
    )
    assert (len(read_entries(log, "overflow")), len(read_entries(log, "reply"))) == (1, 20)


async def test_an_overflow_is_not_retried_if_compaction_saves_nothing(log):
    script = [build_emit_call(), build_emit_call(), *[ContextOverflow("long")] * 5]
    box = FakeSandbox(script, fast=Scripted(["far too long " * 100]))
    with pytest.raises(ContextOverflow):
        await run_agent(box, log)
    assert len(box.model.prompts) == 3


@pytest.mark.parametrize(
    "oversized_reply",
    [build_emit_call(path="p" * 15_000), Reply(Message("assistant", "t" * 15_000), "length")],
)
async def test_a_reply_that_fills_the_context_is_summarised(log, oversized_reply):
    script = [oversized_reply, "Done."]

    def generate_reply(prompt):
        return ContextOverflow("long") if prompt.estimated_tokens > 4000 else script.pop(0)

    box = FakeSandbox(generate_reply, fast=Scripted(lambda prompt: "notes"))
    assert (await run_agent(box, log)).text == "Done."
    assert_well_formed(box.model.prompts[-1])


async def test_the_transcript_is_truncated_if_the_summary_request_overflows(log):
    small_model = Scripted(
        lambda prompt: ContextOverflow("long") if prompt.estimated_tokens > 800 else "notes"
    )
    box = FakeSandbox([*[build_emit_call(250)] * 60, "Done."], fast=small_model)
    assert (await run_agent(box, log, context_tokens=4000)).text == "Done."
    assert read_entries(log, "overflow")
    assert box.get_prompt_texts()[0].endswith("notes")


async def test_changing_the_route_resets_the_overflow_limit(log):
    with pytest.raises(ContextOverflow):
        await run_agent(FakeSandbox([ContextOverflow("long")]), log)
    await run_agent(
        FakeSandbox([], large=Scripted([build_emit_call(9000), "Done."])), log, None, route="large"
    )
    assert not read_entries(log, "trim")

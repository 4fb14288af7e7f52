import pytest

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import Message, ModelError, Reply, ToolCall
from seamkit.consumers.agent import Agent, Hooks, Settings
from seamkit.providers.llm.scripted import Scripted
from tests.support.agent import FakeSandbox, build_emit_call


async def run_agent(box, log, task="go", hooks=None, **settings):
    with Agent(box, log, Settings(**settings), hooks=hooks) as agent:
        return await agent.run(task)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_answer_without_a_verify_command_is_unverified(log):
    result = await run_agent(FakeSandbox([build_emit_call(), "All done."]), log)
    assert (result.status, result.text, result.steps) == ("unverified", "All done.", 2)


async def test_a_failed_verification_continues_the_turn_up_to_the_step_limit(log):
    box = FakeSandbox(lambda prompt: "Done.", exit_codes=[1] * 9)
    result = await run_agent(box, log, verify="check", max_steps=3)
    assert (result.status, result.text, result.steps) == ("limit", "", 3)
    assert box.get_prompt_texts()[-1].endswith("`check` failed (exit status 1):\nchecked")


async def test_the_token_limit_ends_a_run(log):
    result = await run_agent(
        FakeSandbox(lambda prompt: build_emit_call(3000)), log, max_tokens=2000
    )
    assert (result.status, result.steps) == ("limit", 3)


async def test_a_resumed_session_keeps_its_verify_command_and_system_prompt(log):
    await run_agent(
        FakeSandbox([build_emit_call()]), log, verify="check", system="Be odd.", max_steps=1
    )
    box = FakeSandbox(["Done."])
    assert (await run_agent(box, log, None)).status == "verified"
    assert box.model.prompts[0].messages[0].content == "Be odd."


async def test_each_turn_is_verified_separately(log):
    await run_agent(FakeSandbox(["One."]), log, verify="check")
    assert (await run_agent(FakeSandbox(["Two."], [1]), log, "more", max_steps=1)).status == "limit"


async def test_steer_and_inject_are_delivered_at_the_next_step_and_followup_at_the_next_turn(log):
    def post_messages():
        agent.followup("later")
        agent.steer("now")
        agent.inject("fact")

    box = FakeSandbox([build_emit_call(), "One.", "Two."], on_tool_call=post_messages)
    with Agent(box, log) as agent:
        await agent.run("go")
    assert box.get_prompt_texts() == ["go", "", "x", "now", "fact", "One.", "later"]


@pytest.mark.parametrize(("kind", "steps"), [("steer", 2), ("inject", 1)])
async def test_steer_continues_a_turn_and_inject_does_not(log, kind, steps):
    class PostOnceHooks(Hooks):
        async def before_stop(self, agent):
            if agent.state.steps == 1:
                getattr(agent, kind)("wait")

    assert (
        await run_agent(FakeSandbox(["One.", "Two."]), log, hooks=PostOnceHooks())
    ).steps == steps


async def test_hooks_add_context_and_choose_the_route(log):
    class RoutingHooks(Hooks):
        async def before_step(self, agent):
            agent.inject("it is noon")

        async def around_request(self, prompt, route, send):
            return await send("fast")

    fast = Scripted(["Fast."])
    assert (await run_agent(FakeSandbox([], fast=fast), log, hooks=RoutingHooks())).text == "Fast."
    assert fast.prompts[0].messages[-1].content == "it is noon"


async def test_a_call_in_a_truncated_reply_never_runs(log):
    truncated_reply = Reply(Message("assistant", tool_calls=(ToolCall("1", "emit"),)), "length")
    box = FakeSandbox([truncated_reply, "Done."])
    assert (await run_agent(box, log)).text == "Done."
    assert box.calls == []
    assert "length limit" in box.get_prompt_texts()[-1]


async def test_a_refusal_ends_the_turn_without_verification(log):
    box = FakeSandbox([Reply(Message("assistant", "No."), "refusal")])
    assert (await run_agent(box, log, verify="check")).status == "refused"


async def test_invalid_plan_arguments_are_reported_to_the_model(log):
    box = FakeSandbox([{"tool": "plan", "arguments": {"steps": 3}}, "Done."])
    await run_agent(box, log)
    assert "bad arguments for plan" in box.get_prompt_texts()[-1]


async def test_a_session_resumes_after_the_model_fails(log):
    with pytest.raises(ModelError):
        await run_agent(FakeSandbox([build_emit_call()]), log)
    box = FakeSandbox(["Done."])
    await run_agent(box, log, None)
    assert (box.get_prompt_texts(), box.calls) == (["go", "", "x"], [])


async def test_a_custom_loop_cannot_set_the_verified_status(log):
    async def run_one_step(agent):
        await agent.step()

    box = FakeSandbox(["Trust me."], exit_codes=[1])
    box.services["agent.loop"] = run_one_step
    assert (await run_agent(box, log, verify="check")).status == "unfinished"
    assert box.exit_codes == [1]


@pytest.mark.parametrize("task", [None, " "])
async def test_a_new_session_needs_a_task(log, task):
    with pytest.raises(InvalidArgument):
        await run_agent(FakeSandbox([]), log, task)


async def test_a_verify_command_added_to_a_finished_session_is_run(log):
    await run_agent(FakeSandbox(["Done."]), log)
    box = FakeSandbox(["Fixed."], exit_codes=[1, 0])
    result = await run_agent(box, log, None, verify="check")
    assert (result.status, result.text, box.exit_codes) == ("verified", "Fixed.", [])


async def test_a_verdict_from_an_earlier_run_is_ignored(log):
    await run_agent(FakeSandbox(["Done."]), log, verify="check")
    result = await run_agent(FakeSandbox(["Fixed."], exit_codes=[1, 0]), log, None)
    assert (result.status, result.text) == ("verified", "Fixed.")


async def test_a_resumed_session_keeps_its_route_and_verify_timeout(log):
    await run_agent(
        FakeSandbox([], fast=Scripted([build_emit_call()])),
        log,
        route="fast",
        verify_timeout=900,
        max_steps=1,
    )
    with Agent(FakeSandbox([], fast=Scripted(["Fast."])), log) as agent:
        assert ((await agent.run()).text, agent.settings.verify_timeout) == ("Fast.", 900)


async def test_verification_never_runs_between_a_call_and_its_result(log):
    async def verify_between_steps(agent):
        await agent.step()
        await agent.verify()
        await agent.step()

    box = FakeSandbox([build_emit_call(), "Done."], exit_codes=[1])
    box.services["agent.loop"] = verify_between_steps
    await run_agent(box, log, verify="check")
    assert box.get_prompt_texts()[:3] == ["go", "", "x"]

import subprocess
import sys

import anyio
import pytest

from seamkit.capabilities.errors import ConfigError, Denied, InvalidArgument
from seamkit.capabilities.guards import ModelRequest
from seamkit.capabilities.llm import (
    ContextOverflow,
    Delta,
    Message,
    ModelError,
    Reply,
    Route,
    StreamCut,
    Usage,
)
from seamkit.providers.llm.routes import Routes
from seamkit.providers.llm.scripted import Scripted
from tests.support.recording_enforcer import RecordingEnforcer


def create_llm(model, budget=None):
    return Routes({"default": model}).create_llm(RecordingEnforcer(), budget)


def create_llm_with_fallback(fallback_model, enforcer):
    default = Route("scripted", "main", fallback="spare")
    return Routes({"default": default, "spare": fallback_model}).create_llm(enforcer)


def build_reply(tokens):
    return Reply(Message("assistant", "ok"), usage=Usage(0, tokens))


async def test_a_request_uses_the_named_route():
    enforcer = RecordingEnforcer()
    routes = Routes({"default": Scripted([]), "fast": Route("scripted", "tiny", replies=("hi",))})
    assert (await routes.create_llm(enforcer).complete("x", route="fast")).text == "hi"
    assert enforcer.requests == [ModelRequest("tester", "fast", "tiny")]


async def test_an_unknown_route_error_lists_the_configured_routes():
    with pytest.raises(ConfigError, match=r"llm.vision: no such route \(configured: default\)"):
        await create_llm(Scripted([])).complete("x", route="vision")
    with pytest.raises(ConfigError, match=r"llm\.spare"):
        Routes({"default": Route("scripted", fallback="spare")})


async def test_a_failed_route_uses_its_fallback_which_is_also_authorized():
    enforcer = RecordingEnforcer()
    assert (
        await create_llm_with_fallback(Scripted(["spare"]), enforcer).complete("x")
    ).text == "spare"
    assert [request.route for request in enforcer.requests] == ["default", "spare"]


async def test_a_denied_fallback_receives_no_request():
    fallback_model = Scripted(["spare"])
    with pytest.raises(ModelError, match="only 0 replies"):
        await create_llm_with_fallback(
            fallback_model, RecordingEnforcer(denied_models=["scripted"])
        ).complete("x")
    assert fallback_model.prompts == []


async def test_a_denied_model_does_not_fall_back():
    with pytest.raises(Denied):
        await create_llm_with_fallback(
            Scripted(["spare"]), RecordingEnforcer(denied_models=["main"])
        ).complete("x")


async def test_a_request_is_retried_twice_by_default():
    model = Scripted(lambda prompt: StreamCut("cut", retry_after=0))
    with pytest.raises(StreamCut):
        await create_llm(model).complete("x")
    assert len(model.prompts) == 3


async def test_an_overflow_is_not_retried():
    with pytest.raises(ContextOverflow):
        await create_llm(Scripted([ContextOverflow("long"), "ok"])).complete("x")


async def test_an_exception_in_a_stream_block_propagates_unwrapped():
    with pytest.raises(KeyError):
        async with create_llm(Scripted(["ok"])).stream("x"):
            raise KeyError


async def test_a_budget_limits_each_reply_and_then_denies():
    model = Scripted([build_reply(60), build_reply(40)])
    llm = create_llm(model, budget=100)
    await llm.complete("x")
    await llm.complete("x")
    with pytest.raises(Denied, match="100 of 100") as raised:
        await llm.complete("x")
    assert raised.value.rule == "limits.tokens"
    assert [prompt.max_tokens for prompt in model.prompts] == [96, 36]


async def test_concurrent_requests_cannot_exceed_the_budget():
    llm = create_llm(Scripted(lambda prompt: build_reply(prompt.max_tokens)), budget=100)
    token_counts = []

    async def send_request():
        try:
            token_counts.append((await llm.complete("x", max_tokens=30)).usage.total)
        except Denied:
            token_counts.append(0)

    async with anyio.create_task_group() as task_group:
        for _ in range(10):
            task_group.start_soon(send_request)
    assert 90 <= sum(token_counts) <= 100


async def test_a_cancelled_stream_is_charged_to_the_budget():
    class BlockingModel:
        name = "endless"

        async def generate(self, prompt, emit):
            emit(Delta("text", "word " * 100))
            await anyio.sleep_forever()

    llm = create_llm(BlockingModel(), budget=100)
    async with llm.stream("x") as events:
        await anext(events)
    with pytest.raises(Denied):
        await llm.complete("x")


async def test_messages_may_be_mappings():
    model = Scripted(["ok"])
    await create_llm(model).complete([{"role": "user", "content": "hi"}])
    assert model.prompts[0].messages == (Message("user", "hi"),)


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([], {}),
        (["hi"], {}),
        ([{"role": "robot", "content": "hi"}], {}),
        ([{"role": "user", "content": [{"type": "text"}]}], {}),
        ("hi", {"max_tokens": -5}),
        ("hi", {"model": "other"}),
    ],
)
async def test_an_invalid_request_is_rejected_before_the_model_is_called(messages, options):
    with pytest.raises(InvalidArgument):
        await create_llm(Scripted([])).complete(messages, **options)


def test_the_routes_import_no_sdk():
    argv = [sys.executable, "-X", "importtime", "-c", "import seamkit.providers.llm.routes"]
    imported = {
        line.split()[-1] for line in subprocess.run(argv, capture_output=True).stderr.splitlines()
    }
    assert b"seamkit.providers.llm.routes" in imported
    assert not imported & {b"openai", b"anthropic", b"pydantic"}

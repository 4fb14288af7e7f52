"""Both official SDKs, against a server on loopback."""

import socket
import time
from contextlib import AsyncExitStack, aclosing
from email.utils import formatdate

import anyio
import pytest

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import (
    AuthFailed,
    ContextOverflow,
    Delta,
    Message,
    ModelError,
    ModelUnavailable,
    QuotaExceeded,
    RateLimited,
    Retry,
    Route,
    StreamCut,
    ToolCall,
    ToolSpec,
    Usage,
)
from seamkit.capabilities.tools import Image
from seamkit.providers.llm.routes import Routes
from tests.support.model_server import ModelServer, StreamResponse, build_chunk
from tests.support.recording_enforcer import RecordingEnforcer

TOOLS = [ToolSpec("run", "Run it.", {"type": "object", "properties": {}})]
IMAGE = Image(b"png", "image/png")

on_both_event_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
openai_only = pytest.mark.parametrize("api", ["openai"])
anthropic_only = pytest.mark.parametrize("api", ["anthropic"])


@pytest.fixture(params=["openai", "anthropic"])
def api(request):
    return request.param


@pytest.fixture
def server(api, monkeypatch):
    with ModelServer(api) as server:
        # So that even a route with no base_url stays on this machine.
        monkeypatch.setenv(f"{api.upper()}_BASE_URL", server.url)
        yield server


@pytest.fixture
async def create_llm(server):
    async with AsyncExitStack() as stack:

        def create_llm(**fields):
            defaults = {"model": "m", "base_url": server.url, "retries": 0}
            routes = Routes({"default": Route(server.api, **defaults | fields)})
            stack.push_async_callback(routes.aclose)
            return routes.create_llm(RecordingEnforcer())

        yield create_llm


async def collect_events(llm):
    async with llm.stream("hi") as events:
        return [event async for event in events]


@on_both_event_loops
async def test_text_and_reasoning_stream_and_end_in_a_reply(server, create_llm):
    server.queue_reply("Hel", "lo", reasoning=["hm"])
    *deltas, reply = await collect_events(create_llm())
    assert deltas == [Delta("reasoning", "hm"), Delta("text", "Hel"), Delta("text", "lo")]
    assert (reply.text, reply.message.reasoning, reply.finish_reason) == ("Hello", "hm", "stop")
    assert reply.usage == Usage(input_tokens=30, output_tokens=5, cached_tokens=20)


async def test_tool_calls_are_joined_from_fragments_and_never_repaired(server, create_llm):
    server.queue_reply(
        calls=[("a", ['{"x"', ": 1}"]), ("b", []), ("c", ['{"x": 1, "y'])], finish="calls"
    )
    reply = await create_llm().complete("hi", tools=TOOLS)
    assert reply.tool_calls == (
        ToolCall("id0", "a", '{"x": 1}'),
        ToolCall("id1", "b", "{}"),
        ToolCall("id2", "c", '{"x": 1, "y'),
    )


@pytest.mark.parametrize("finish", ["length", "refusal"])
async def test_a_truncated_reply_has_no_tool_calls(server, create_llm, finish):
    server.queue_reply("so", calls=[("run", ["{}"])], finish=finish)
    reply = await create_llm().complete("hi")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("so", (), finish)


@on_both_event_loops
@pytest.mark.parametrize(
    "reply_options",
    [
        {"finish": None},
        {"finish": None, "ending": "cut"},
        {"finish": "insufficient_system_resource"},
    ],
    ids=["clean-end", "dropped", "aborted"],
)
async def test_an_incomplete_reply_raises_stream_cut(server, create_llm, reply_options):
    server.queue_reply("so", calls=[("run", ["{}"])], **reply_options)
    with pytest.raises(StreamCut):
        await create_llm().complete("hi")


# Not under trio, where the SDKs' HTTP library leaks an async generator, which causes a warning.
@pytest.mark.parametrize(
    "event",
    [{"type": "error", "error": {"message": "busy"}}, "event: message_delta\ndata: {oops\n\n"],
    ids=["error", "malformed"],
)
async def test_an_error_or_malformed_event_raises_stream_cut(server, create_llm, event):
    server.queue_reply("so", finish=None, extra_events=[event])
    with pytest.raises(StreamCut):
        await create_llm().complete("hi")


async def test_a_stalled_stream_times_out(server, create_llm):
    server.queue_reply("so", finish=None, ending="stall")
    with pytest.raises(ModelUnavailable):
        await create_llm(timeout=0.2).complete("hi")


@on_both_event_loops
async def test_exiting_a_stream_early_closes_the_connection(server, create_llm):
    server.queue_reply("a", "b", finish=None, ending="stall")
    async with create_llm().stream("hi") as events:
        assert await anext(events) == Delta("text", "a")
    assert await anyio.to_thread.run_sync(server.client_disconnected.wait, 10)


async def test_http_errors_map_to_the_same_classes_for_both_apis(server, create_llm):
    llm = create_llm()
    for status, error_type, message, expected in [
        (401, "authentication_error", "bad key", AuthFailed),
        (402, "unknown_error", "Insufficient Balance", QuotaExceeded),
        (429, "insufficient_quota", "check your plan", QuotaExceeded),
        (400, "invalid_request_error", "Your credit balance is too low", QuotaExceeded),
        (429, "rate_limit_error", "slow down", RateLimited),
        (400, "invalid_request_error", "This model's maximum context length is 8", ContextOverflow),
        (400, "invalid_request_error", "prompt is too long: 9 tokens", ContextOverflow),
        (400, "exceed_context_size_error", "too much", ContextOverflow),
        (400, "BadRequestError", "longer than the maximum model length", ContextOverflow),
        (529, "overloaded_error", "busy", ModelUnavailable),
        (404, "not_found_error", "no such model", ModelError),
    ]:
        server.queue_error(status, message, error_type)
        with pytest.raises(ModelError, match=f"llm.default .* HTTP {status}: {message}") as raised:
            await llm.complete("hi")
        assert type(raised.value) is expected


async def test_a_server_that_is_down_is_unavailable(create_llm):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(ModelUnavailable):
            await create_llm(
                base_url=f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
            ).complete("hi")


async def test_a_retry_honors_retry_after(server, create_llm):
    llm = create_llm(retries=1)
    server.queue_reply("warm")
    await llm.complete("hi")
    server.queue_error(429, headers={"retry-after": "0.15"})
    server.queue_reply("ok")
    start_time = time.monotonic()
    retry, _, reply = await collect_events(llm)
    assert time.monotonic() - start_time >= 0.15
    assert (type(retry), retry.wait, reply.text) == (Retry, 0.15, "ok")


async def test_a_very_long_retry_after_is_reported_and_not_waited_for(server, create_llm):
    server.queue_error(429, headers={"retry-after": formatdate(time.time() + 3600, usegmt=True)})
    with pytest.raises(RateLimited) as raised:
        await create_llm(retries=2).complete("hi")
    assert raised.value.retry_after == pytest.approx(3600, abs=60)


async def test_the_default_key_is_not_sent_to_a_custom_base_url(server, create_llm, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "sk-canary")
    server.queue_reply("ok")
    await create_llm().complete("hi")
    assert "sk-canary" not in str(server.headers[0])


async def test_the_named_key_is_sent_and_never_quoted(server, create_llm, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-canary-0123\n")
    server.queue_error(401, "sk-canary-0123 is wrong")
    with pytest.raises(AuthFailed, match=r"\[key\] is wrong. Check MY_KEY"):
        await create_llm(api_key_env="MY_KEY").complete("hi")
    assert server.headers[0]["authorization"] == "Bearer sk-canary-0123"


async def test_a_placeholder_key_is_not_redacted_from_errors(server, create_llm, monkeypatch):
    monkeypatch.setenv("MY_KEY", "ollama")
    server.queue_error(404, "run ollama pull")
    with pytest.raises(ModelError, match="run ollama pull"):
        await create_llm(api_key_env="MY_KEY").complete("hi")


async def test_custom_headers_are_sent_only_without_base_url(server, create_llm, monkeypatch):
    extra = "authorization: Bearer canary\nx-api-key: canary\nX-Gateway: canary"
    monkeypatch.setenv(f"{server.api.upper()}_CUSTOM_HEADERS", extra)
    monkeypatch.setenv("MY_KEY", "mine")
    for url in (server.url, None):
        server.queue_reply("ok")
        await create_llm(base_url=url, api_key_env="MY_KEY").complete("hi")
    other, default_headers = server.headers
    assert "canary" not in str(other)
    assert (other["authorization"], default_headers["x-gateway"]) == ("Bearer mine", "canary")


async def test_a_redirect_is_reported_and_not_followed(server, create_llm):
    with ModelServer(server.api) as other:
        server.queue_error(307, headers={"location": other.url})
        with pytest.raises(ModelError, match=f"moved to {other.url}"):
            await create_llm().complete("hi")
    assert other.headers == []


async def test_a_non_stream_response_reports_base_url_and_is_not_retried(server, create_llm):
    server.queue_error(200)
    with pytest.raises(ModelError, match=r"application/json, not a stream. Check base_url"):
        await create_llm(retries=2).complete("hi")
    assert len(server.bodies) == 1


async def test_a_missing_key_names_its_variable(create_llm, monkeypatch):
    monkeypatch.delenv("MY_KEY", raising=False)
    with pytest.raises(AuthFailed, match="set the variable MY_KEY"):
        await create_llm(api_key_env="MY_KEY").complete("hi")


async def test_options_and_the_extra_body_reach_the_server(server, create_llm):
    server.queue_reply("ok")
    llm = create_llm(extra_body={"thinking": {"type": "disabled"}}, max_tokens=7)
    await llm.complete("caf\udce9", temperature=0)
    body = server.bodies[0]
    assert (body["max_tokens"], body["temperature"]) == (7, 0)
    assert body["thinking"] == {"type": "disabled"}
    assert "caf?" in str(body["messages"])


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (Message("user", "hi"), {}),
        ("hi", {"tools": [{"name": "run"}]}),
        ("hi", {"temperature": float("nan")}),
    ],
)
async def test_a_request_that_cannot_be_sent_is_an_invalid_argument(create_llm, messages, options):
    with pytest.raises(InvalidArgument):
        await create_llm().complete(messages, **options)


@pytest.mark.parametrize("url", ["localhost:80", "http://", "http://127.0.0.1:PORT/v1"])
def test_an_invalid_base_url_is_rejected_on_construction(url):
    with pytest.raises(ValueError, match="base_url"):
        Route("openai", model="m", base_url=url)


@on_both_event_loops
async def test_a_generator_that_relays_a_stream_can_be_closed(server, create_llm):
    async def relay_events():
        async with create_llm().stream("hi") as events:
            async for event in events:
                yield event

    server.queue_reply("a", finish=None, ending="stall")
    async with aclosing(relay_events()) as events:
        assert await anext(events) == Delta("text", "a")
    assert await anyio.to_thread.run_sync(server.client_disconnected.wait, 10)


async def test_a_text_only_model_receives_a_notice_instead_of_an_image(server, create_llm):
    server.queue_reply("ok")
    await create_llm(images=False).complete([Message("user", "See.", (IMAGE,))])
    assert "image was left out" in str(server.bodies[0])
    assert "cG5n" not in str(server.bodies[0])


HISTORY = [
    Message("system", "Be brief."),
    Message("user", "Look."),
    Message("assistant", tool_calls=(ToolCall("1", "run", '{"a": 1}'), ToolCall("2", "run", "{"))),
    Message("tool", "seen", (IMAGE,), tool_call_id="1"),
    Message("tool", "bad", tool_call_id="2", is_error=True),
    Message("user", "Go on."),
]


@openai_only
async def test_openai_gets_a_tools_images_after_the_last_result(server, create_llm):
    server.queue_reply("ok")
    await create_llm().complete(HISTORY, tools=TOOLS)
    _, _, assistant, first, second, images, _ = server.bodies[0]["messages"]
    assert assistant["content"] == ""
    assert "reasoning_content" not in assistant
    assert [c["function"]["arguments"] for c in assistant["tool_calls"]] == ['{"a": 1}', "{}"]
    assert (first["tool_call_id"], second["tool_call_id"]) == ("1", "2")
    assert images["content"][1]["image_url"]["url"] == "data:image/png;base64,cG5n"


@openai_only
async def test_deepseek_gets_its_reasoning_back_on_every_turn(server, create_llm):
    server.queue_reply("ok")
    await create_llm(model="deepseek-flash").complete(HISTORY, tools=TOOLS)
    assert server.bodies[0]["messages"][2]["reasoning_content"] == ""


@openai_only
async def test_calls_that_share_an_index_are_distinguished_by_id(server, create_llm):
    calls = [{"index": 0, "id": n, "function": {"name": n, "arguments": "{}"}} for n in "ab"]
    server.responses.append(StreamResponse([build_chunk(tool_calls=calls), build_chunk("stop")]))
    reply = await create_llm().complete("hi")
    assert reply.tool_calls == (ToolCall("a", "a"), ToolCall("b", "b"))
    assert (reply.finish_reason, reply.usage.estimated) == ("tool_calls", True)


@openai_only
@pytest.mark.parametrize("ids", [(None, "a"), ("a", "b")], ids=["late", "changing"])
async def test_a_fragment_without_a_name_continues_its_call(server, create_llm, ids):
    parts = zip(ids, [{"name": "run"}, {"arguments": '{"x": 1}'}], strict=True)
    chunks = [build_chunk(tool_calls=[{"index": 0, "id": id, "function": f}]) for id, f in parts]
    server.responses.append(StreamResponse([*chunks, build_chunk("tool_calls")]))
    assert (await create_llm().complete("hi")).tool_calls == (ToolCall("a", "run", '{"x": 1}'),)


@openai_only
@pytest.mark.parametrize("call", [("run", [{"x": 1}]), (3, ["{}"])])
async def test_a_call_that_is_not_text_is_a_malformed_event(server, create_llm, call):
    server.queue_reply(calls=[call], finish="calls")
    with pytest.raises(StreamCut, match="malformed"):
        await create_llm().complete("hi")


@openai_only
async def test_a_refusal_that_ends_with_stop_is_a_refusal(server, create_llm):
    server.responses.append(StreamResponse([build_chunk(refusal="No."), build_chunk("stop")]))
    assert (await create_llm().complete("hi")).finish_reason == "refusal"


@anthropic_only
async def test_thinking_truncated_before_its_signature_is_dropped(server, create_llm):
    server.queue_reply(reasoning=["hm"], finish="length")
    server.responses[0].events = [e for e in server.responses[0].events if "'sig'" not in str(e)]
    message = (await create_llm().complete("hi")).message
    assert (message.reasoning, message.signed_reasoning) == ("hm", ())


@anthropic_only
async def test_anthropic_receives_results_and_the_next_user_message_as_one_turn(server, create_llm):
    server.queue_reply("ok")
    await create_llm().complete(HISTORY, tools=TOOLS)
    body = server.bodies[0]
    _, assistant, user = body["messages"]
    assert body["system"] == "Be brief."
    assert [block["input"] for block in assistant["content"]] == [{"a": 1}, {}]
    assert [block["type"] for block in user["content"]] == ["tool_result", "tool_result", "text"]
    assert user["content"][0]["content"][1]["source"]["data"] == "cG5n"
    assert user["content"][1]["is_error"]


@anthropic_only
async def test_anthropic_gets_its_signed_thinking_back(server, create_llm):
    server.queue_reply("a", reasoning=["h", "m"])
    server.queue_reply("b")
    llm = create_llm()
    stored_message = (await llm.complete("hi")).message.to_json()
    await llm.complete([Message("user", "hi"), stored_message, Message("user", "more")])
    thinking = {"type": "thinking", "thinking": "hm", "signature": "sig"}
    assert server.bodies[1]["messages"][1]["content"][0] == thinking


async def test_an_anthropic_compatible_server_receives_the_key_as_x_api_key(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-canary")
    with ModelServer("anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        for url in (server.url, None):
            server.queue_reply("ok")
            route = Route("anthropic", model="m", base_url=url, api_key_env="MY_KEY")
            async with aclosing(Routes({"default": route})) as routes:
                await routes.create_llm(RecordingEnforcer()).complete("hi")
    assert [headers["x-api-key"] for headers in server.headers] == ["sk-canary"] * 2

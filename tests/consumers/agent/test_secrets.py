from itertools import zip_longest

import pytest

import seamkit
from seamkit.capabilities.llm import (
    ContextOverflow,
    Delta,
    Message,
    ModelUnavailable,
    Reply,
    ToolCall,
)
from seamkit.consumers.agent import Agent, Settings, read_log, replay, requests
from seamkit.providers.llm.scripted import Scripted
from tests.support.agent import build_tool_call, read_entries
from tests.targets import create_provider_fixture

SECRET = "canary-value-0123"
VERIFY_COMMAND = f"test $(cat token) = {SECRET}"

provider = create_provider_fixture("local")


@pytest.fixture
def run_agent(config, log, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    config = config | {"plugins": ["files", {"use": "shell", "secrets": ["TOKEN"]}]}

    async def run_agent(model, task=None, on_event=lambda event: None, plugins=(), **settings):
        async with seamkit.open(config | {"llm": {"default": model}}, plugins=plugins) as box:
            with Agent(box, log, Settings(**settings), on_event=on_event) as agent:
                return await agent.run(task)

    return run_agent


async def test_a_secret_in_user_input_is_redacted_from_log_and_prompts(run_agent, log, workspace):
    @seamkit.tool
    async def query(ctx, database: str = f"postgres://me:{SECRET}@db") -> str:
        """Ask canary-value-0123."""

    (workspace / "token").write_text("wrong")
    model = Scripted(["Done.", build_tool_call("bash", command="echo $TOKEN > token"), "Done now."])
    result = await run_agent(
        model, f"Use {SECRET}.", plugins=[query], verify=VERIFY_COMMAND, system=SECRET
    )
    assert result.status == "verified"
    assert "canary" not in log.read_text() + str(model.prompts)
    assert list(requests(read_log(log))) == model.prompts


async def test_a_redacted_verify_command_must_be_passed_again(run_agent, log, workspace):
    (workspace / "token").write_text(SECRET)
    await run_agent(
        Scripted([build_tool_call("list", path=".")]), "Go.", verify=VERIFY_COMMAND, max_steps=1
    )
    with pytest.raises(seamkit.InvalidArgument, match=r"Give it again: .*redacted TOKEN"):
        await run_agent(Scripted(["Done."]))
    with pytest.raises(seamkit.InvalidArgument, match="Give it again"):
        await replay(None, log, log.with_name("again"))
    assert (await run_agent(Scripted(["Done."]), verify=VERIFY_COMMAND)).status == "verified"


async def test_a_secret_in_a_reply_is_passed_to_tools_but_not_logged(run_agent, log, workspace):
    message = Message("assistant", SECRET, reasoning=SECRET, signed_reasoning=({"t": SECRET},))
    script = [
        build_tool_call("list", path=".") | {"text": "long " * 1000},
        build_tool_call("plan", steps=[{"text": SECRET}]),
        build_tool_call("write", path="token", content=SECRET),
        Reply(message, "length"),
        build_tool_call("bash", command="seq 300"),
        ContextOverflow(SECRET),
        SECRET,
    ]
    model = Scripted(lambda prompt: script.pop(0) if prompt.tools else SECRET)
    result = await run_agent(model, "Go.")
    assert (workspace / "token").read_text() == SECRET
    assert read_entries(log, "summary")
    assert "canary" not in log.read_text() + result.text + str(model.prompts)


class CharacterStreamModel(Scripted):
    """Streams one character per delta. The first reply is interrupted inside the secret."""

    async def generate(self, prompt, emit):
        reply = await super().generate(prompt, lambda delta: None)
        for reasoning, text in zip_longest(reply.message.reasoning, reply.text, fillvalue=""):
            emit(Delta("reasoning", reasoning))
            emit(Delta("text", text))
        if len(self.prompts) == 1:
            raise ModelUnavailable("cut", retry_after=0)
        return reply


async def test_a_secret_in_a_reply_is_redacted_from_the_stream(run_agent):
    message = Message("assistant", f"é {SECRET}, {SECRET[:9]}… can", reasoning=f"{SECRET} or can")
    events = []
    await run_agent(
        CharacterStreamModel([f"cut {SECRET[:-1]}", Reply(message)]), "Go.", events.append
    )
    deltas = [event for event in events if isinstance(event, Delta)]
    streamed_text = {
        kind: "".join(delta.text for delta in deltas if delta.kind == kind)
        for kind in ("reasoning", "text")
    }
    assert streamed_text == {
        "reasoning": "[redacted TOKEN] or can",
        "text": "cut é [redacted TOKEN], [redacted TOKEN]… can",
    }


async def test_a_redacted_call_is_never_run_from_the_log(run_agent, log, workspace):
    def crash(event):
        if isinstance(event, dict) and event["type"] == "reply":
            raise ZeroDivisionError

    write = ToolCall("1", "write", f'{{"path": "token", "content": "{SECRET}"}}')
    with pytest.raises(ZeroDivisionError):
        await run_agent(Scripted([Reply(Message("assistant", tool_calls=(write,)))]), "Go.", crash)
    await run_agent(model := Scripted(["Done."]))
    assert model.prompts[0].messages[-1].content.startswith("Not run")
    assert not (workspace / "token").exists()
    with pytest.raises(seamkit.InvalidArgument, match="cannot be replayed"):
        await replay(None, log, log.with_name("again"))


@pytest.mark.parametrize(("key", "is_redacted"), [(SECRET, True), ("ollama", False)])
async def test_a_route_key_is_redacted_unless_it_is_a_placeholder(
    run_agent, log, workspace, monkeypatch, key, is_redacted
):
    monkeypatch.setenv("MODEL_KEY", key := key.upper())
    (workspace / "settings.py").write_text(f"KEY = {key!r}")
    replies = [build_tool_call("read", path="settings.py"), "Done."]
    await run_agent({"type": "scripted", "api_key_env": "MODEL_KEY", "replies": replies}, "Go.")
    assert (key not in log.read_text()) == is_redacted

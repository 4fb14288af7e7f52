from pathlib import Path

import seamkit
from seamkit.consumers.agent import Agent, Settings, delegate, plan, read_log, replay
from seamkit.consumers.agent.report import render_report
from seamkit.providers.llm.scripted import Scripted
from tests.support.agent import build_tool_call, read_entries
from tests.support.model_server import ModelServer
from tests.targets import create_provider_fixture

REVIEWER = Path(__file__).parents[3] / "examples/plugins/reviewer"
DELEGATION_SETTINGS = Settings(tools=[delegate])


provider = create_provider_fixture("local")


async def run_agent(config, log, script, settings=DELEGATION_SETTINGS, **options):
    async with seamkit.open(config | {"llm": {"default": Scripted(script)}}, **options) as box:
        with Agent(box, log, settings) as agent:
            return await agent.run("Go.")


def read_sub_agent_results(log):
    child_log = log.with_name(read_entries(log, "delegated")[0]["log"])
    return [entry["message"] for entry in read_entries(child_log, "result")]


async def test_a_sub_agent_writes_only_to_the_delegated_paths(config, workspace, log):
    (workspace / "out").mkdir()
    script = [
        build_tool_call("delegate", task="Write.", write=["out"], shell=True),
        build_tool_call("write", path="out/a", content="a"),
        build_tool_call("write", path="b", content="b"),
        build_tool_call("bash", command="touch out/c d"),
        "Written.",
        "Done.",
    ]
    await run_agent(config, log, script)
    assert sorted(path.name for path in workspace.rglob("*")) == ["a", "c", "out"]
    assert read_entries(log, "result")[0]["message"]["content"] == "Written."


async def test_a_sub_agent_grant_is_limited_to_the_parent_grant(config, workspace, tmp_path, log):
    (workspace / "private").mkdir()
    (workspace / "private/key").write_text("canary")
    (outside := tmp_path / "outside").write_text("canary")
    all_paths = ["*", "/", "private", str(outside)]
    script = [
        build_tool_call("delegate", task="Read.", read=all_paths, write=all_paths, shell=True),
        build_tool_call("read", path="private/key"),
        build_tool_call("read", path=str(outside)),
        build_tool_call("bash", command=f"cat private/key {outside}"),
        build_tool_call("delegate", task="Again."),
        "Nothing.",
        "Done.",
    ]
    await run_agent(config | {"policy": {"deny": {"read": ["private/"]}}}, log, script)
    results = read_sub_agent_results(log)
    assert [result["is_error"] for result in results] == [True] * 4
    assert "canary" not in str(results)


async def test_a_sub_agents_steps_count_against_its_parent(config, log):
    script = [build_tool_call("delegate", task="Loop."), *[build_tool_call("list", path=".")] * 9]
    result = await run_agent(config, log, script, Settings(tools=[delegate], max_steps=4))
    assert (result.status, len(read_entries(log, "delegated"))) == ("limit", 3)


async def test_the_report_shows_a_sub_agents_diffs_and_denials(config, workspace, log):
    (workspace / "out").mkdir()
    writes = [build_tool_call("write", path=path, content="new") for path in ("out/a", "b")]
    await run_agent(
        config,
        log,
        [build_tool_call("delegate", task="Write.", write=["out"]), *writes, "No.", "Done."],
    )
    page = render_report(read_log(log))
    assert ("+new" in page, "0 failed, 1 denied" in page) == (True, True)


async def test_a_session_with_a_sub_agent_replays(config, workspace, log, tmp_path):
    write = build_tool_call("write", path="a", content="a")
    await run_agent(
        config,
        log,
        [build_tool_call("delegate", task="Write.", write=["."]), write, "Wrote.", "Done."],
    )
    (workspace / "a").unlink()
    route = {"type": "replay", "log": str(log)}
    async with seamkit.open(config | {"llm": {"default": route}}) as box:
        assert (await replay(box, log, tmp_path / "again", DELEGATION_SETTINGS)).text == "Done."
    assert (workspace / "a").exists()


async def test_a_plugin_replaces_the_loop(config, log):
    async def run_two_steps(agent):
        await agent.step()
        agent.steer("Are you sure?")
        await agent.step()

    class LoopPlugin:
        MANIFEST = seamkit.Manifest("custom-loop", provides=("agent.loop",))

        def setup(self, host):
            host.provide("agent.loop", run_two_steps)

    result = await run_agent(config, log, ["Yes.", "Quite sure."], plugins=[LoopPlugin()])
    assert (result.text, list(read_log(log))[-1]["status"]) == ("Quite sure.", "unverified")


async def test_the_reviewer_plugin_sends_only_assets_to_the_model(config, workspace, monkeypatch):
    (workspace / "assets").mkdir()
    for name in ("assets/logo.png", "private.png"):
        (workspace / name).write_bytes(b"png")
    monkeypatch.setenv("MODEL_KEY", "sk-canary")
    monkeypatch.setenv("VISION_PROVIDER_KEY", "its-own-secret")
    with ModelServer("openai") as server:
        server.queue_reply("Too small.")
        route = {"type": "openai", "model": "m", "base_url": server.url, "api_key_env": "MODEL_KEY"}
        plugins = [{"use": str(REVIEWER), "secrets": ["VISION_PROVIDER_KEY"]}]
        async with seamkit.open(config | {"plugins": plugins, "llm": {"default": route}}) as box:
            assert (
                await box.tools.call("review", {"path": "assets/logo.png"})
            ).text == "Too small."
            assert (await box.tools.call("review", {"path": "private.png"})).rule
    (body,) = server.bodies
    assert body["messages"][0]["content"][1]["image_url"]["url"] == "data:image/png;base64,cG5n"
    assert server.headers[0]["authorization"] == "Bearer sk-canary"


async def test_the_policy_applies_to_agent_tools(config, log):
    def deny_plan(request):
        return "No." if getattr(request, "tool", "") == "plan" else None

    script = [
        build_tool_call("delegate", task="Read."),
        build_tool_call("plan", steps=[{"text": "a"}]),
        "Done.",
    ]
    config = config | {"policy": {"deny": {"tools": ["delegate"]}}}
    await run_agent(config, log, script, Settings(tools=[plan, delegate]), guards=[deny_plan])
    rules = [entry["rule"] for entry in read_entries(log, "result")]
    assert rules == ["deny.tools delegate", "deny_plan"]
    assert not read_entries(log, "plan") + read_entries(log, "delegated")

import anyio
import pytest

import seamkit
from benchmarks.plugins import count_resources, create_stateful_plugin
from seamkit import ConfigError, Filesystem
from seamkit.consumers.agent import Agent
from seamkit.providers.llm.scripted import Scripted
from tests.support.plugins import (
    assert_tool_error,
    call_tool,
    create_service_plugin,
    create_trusted_plugin,
)


@seamkit.tool
async def write_new(ctx, path: str) -> str:
    return (await ctx.shell.run(f"echo new > {path} && cat {path}")).stdout.decode()


async def test_plugins_start_after_their_dependencies_and_stop_before_them(local_config):
    events = []
    async with seamkit.open(
        local_config,
        plugins=[create_service_plugin("b", events, ("a",)), create_service_plugin("a", events)],
    ) as box:
        assert dict(box.services) == {"a": "A", "b": "B"}
        with pytest.raises(seamkit.InvalidArgument, match="b needs a from a"):
            await box.unload("a")
    assert events == ["start a {}", "start b {'a': 'A'}", "stop b", "stop a"]


async def test_a_dependency_cycle_is_reported_before_any_code_runs(local_config):
    events = []
    plugins = [
        create_service_plugin("a", events, ("b",)),
        create_service_plugin("b", events, ("c",)),
        create_service_plugin("c", events, ("b",)),
    ]
    with pytest.raises(ConfigError, match=r"circular: b needs c from c; c needs b from b$"):
        await seamkit.start(local_config, plugins=plugins)
    assert events == []


async def test_a_failed_setup_is_rolled_back_in_reverse_order(local_config):
    stop_order = []

    def setup(host):
        host.add_guard(lambda request: "No.")
        host.on_stop(lambda: stop_order.append(1))
        host.on_stop(lambda: stop_order.append(2))
        raise RuntimeError("setup failed")

    async with seamkit.open(local_config) as box:
        with pytest.raises(ConfigError, match="RuntimeError: setup failed"):
            await box.load(create_trusted_plugin("p", setup, [write_new]))
        await assert_tool_error(box, "write_new", "no tool called")
        assert await box.fs.exists(".")
        assert list(box.enforcers) == ["", "files", "shell"]
    assert stop_order == [2, 1]


@pytest.mark.parametrize(
    ("specifier", "pattern"),
    [
        (create_trusted_plugin("p", provides=("a",)), "did not provide a"),
        (create_trusted_plugin("p", lambda host: host.provide("a", 1)), "list it under provides"),
        (create_trusted_plugin("p", provides=("fs",)), "the sandbox and p both provide fs"),
        (
            create_trusted_plugin("p", tools=[write_new, write_new]),
            "p has two tools called write_new",
        ),
        (
            create_trusted_plugin("p", tools=[seamkit.tool(name="read")(write_new.function)]),
            "files and p both have",
        ),
        (create_trusted_plugin(""), "is not a name"),
        ("files", "two plugins are called files"),
    ],
)
async def test_a_conflicting_plugin_is_rejected(local_config, specifier, pattern):
    with pytest.raises(ConfigError, match=pattern):
        await seamkit.start(local_config, plugins=[specifier])


async def test_each_plugins_commands_run_with_that_plugins_grant(config):
    manifest_keys = {"permissions": ("shell.run",), "filesystem": Filesystem(read=("*",))}
    async with seamkit.open(
        config, plugins=[create_trusted_plugin("reader", tools=[write_new], **manifest_keys)]
    ) as box:
        await call_tool(box, "bash", command="echo old > a; echo old > /tmp/a")
        assert await call_tool(box, "write_new", path="a") == ""
        await call_tool(box, "write_new", path="/tmp/a")
        assert await call_tool(box, "bash", command="cat a /tmp/a") == "old\nold"


async def test_a_plugin_cannot_read_the_secret_or_the_home_of_another(config, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary-token")
    contexts, manifest_keys = [], {"permissions": ("shell.run",), "secrets": ("TOKEN",)}
    holder, other = (
        create_trusted_plugin(name, lambda host: contexts.append(host.ctx), **manifest_keys)
        for name in "ab"
    )
    async with seamkit.open(config, plugins=[{"use": holder, "secrets": ["TOKEN"]}, other]):
        job = await contexts[0].shell.start("echo $TOKEN > ~/token; echo $$ $HOME; exec cat")
        pid, home = (await job.read(wait=10)).data.decode().split()
        search = f"(env; cat /proc/{pid}/environ {home}/token) | grep -ac 'canary[-]token'"
        counts = [(await ctx.shell.run(search)).stdout.strip() for ctx in contexts]
    assert (counts[0] != b"0", counts[1]) == (True, b"0")


async def test_a_single_tool_has_the_grant_of_direct_calls(local_config):
    async with seamkit.open(local_config, plugins=[write_new]) as box:
        assert await call_tool(box, "write_new", path="a") == "new\n"


async def test_a_plugin_provides_a_model_and_the_agents_loop(local_config, tmp_path):
    async def run_one_step(agent):
        steps.append(await agent.step())

    def setup(host):
        host.provide("llm.default", Scripted(["Hello."]))
        host.provide("agent.loop", run_one_step)

    steps, model_plugin = (
        [],
        create_trusted_plugin("model_plugin", setup, provides=("llm.default", "agent.loop")),
    )
    async with seamkit.open(local_config, plugins=[model_plugin]) as box:
        with Agent(box, tmp_path / "log.jsonl") as agent:
            assert (await agent.run("Hi.")).text == "Hello."
        await box.unload("model_plugin")
        with pytest.raises(ConfigError, match="no such route"):
            await box.llm.complete("Hi.")
    assert len(steps) == 1


async def test_unloading_fails_active_calls(local_config, make_plugin):
    async with seamkit.open(local_config, plugins=[make_plugin("probe")]) as box:
        async with anyio.create_task_group() as calls:
            for _ in range(2):
                calls.start_soon(
                    lambda: assert_tool_error(box, "sleep", "was stopped|was unloaded", seconds=100)
                )
            await anyio.wait_all_tasks_blocked()
            await box.unload("probe")
        assert list(box.plugins) == ["files", "shell"]


async def test_no_call_bypasses_a_plugins_guard_while_the_sandbox_closes(local_config, workspace):
    async def write_during_close():
        with pytest.raises(seamkit.Denied, match="closing"):
            await box.fs.write_text("late", "")
        denied_writes.append("late")

    def setup(host):
        host.on_stop(write_during_close)
        host.add_guard(lambda request: "No.")

    denied_writes = []
    async with seamkit.open(local_config, plugins=[create_trusted_plugin("p", setup)]) as box:
        pass
    assert denied_writes


async def test_loads_and_swaps_leak_no_resource(local_config, make_plugin):
    async def load_and_swap(box, confined):
        for specifier in (create_stateful_plugin(), confined):
            await box.unload(await box.load(specifier))
        await box.swap("local")
        await box.fs.exists(".")

    async with seamkit.open(
        local_config | {"policy": {"allow": {"hosts": ["example.test"]}}}
    ) as box:
        confined = make_plugin("probe")
        await load_and_swap(box, confined)
        before = await count_resources(box)
        await load_and_swap(box, confined)
        for _ in range(20):
            await box.unload(await box.load(create_stateful_plugin()))
        assert await count_resources(box) == before

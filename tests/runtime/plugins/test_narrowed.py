import pytest

import seamkit
from seamkit import Filesystem, Manifest
from seamkit.consumers.agent import Agent, Settings, delegate
from seamkit.providers.llm.scripted import Scripted

PERMISSIONS = ("fs.read", "fs.write", "shell.run", "model.invoke")


def create_manifest(read=(), write=(), permissions=PERMISSIONS):
    return Manifest("helper", permissions=permissions, filesystem=Filesystem(read, write))


async def test_a_view_is_limited_to_its_manifest(box):
    await box.fs.write_text("src/a", "text")
    await box.fs.write_text("private/a", "canary")
    async with box.narrowed(create_manifest(["src"], ["out"])) as view:
        assert "text" in (await view.tools.call("read", {"path": "src/a"})).text
        assert (await view.tools.call("read", {"path": "private/a"})).rule == "allow.read"
        command = "cat private/a; echo x > src/a; echo y > out/b"
        assert "canary" not in (await view.tools.call("bash", {"command": command})).text
    assert [await box.fs.read_text(path) for path in ("src/a", "out/b")] == ["text", "y\n"]


async def test_a_nested_view_is_limited_to_its_parent(local_config):
    async with seamkit.open(local_config) as box:
        await box.fs.write_text("src/a", "text")
        await box.fs.write_text("private/a", "canary")
        async with (
            box.narrowed(create_manifest(["src"], permissions=("fs.read", "shell.run"))) as parent,
            parent.narrowed(create_manifest(["*"], ["*"])) as child,
        ):
            assert (await child.shell.run("cat */a; touch src/b")).stdout == b"text"
            assert not await box.fs.exists("src/b")
            with pytest.raises(seamkit.Denied, match=r"lacks model\.invoke|lacks fs\.write"):
                await child.fs.write_text("src/b", "")


async def test_a_view_has_only_the_tools_of_the_sandbox(local_config):
    async with (
        seamkit.open(local_config | {"plugins": ["files"]}) as box,
        box.narrowed(create_manifest(["*"])) as view,
    ):
        assert view.tools.list() == box.tools.list()


async def test_a_view_uses_the_token_budget_of_its_parent(local_config):
    config = {"llm": {"default": Scripted(["hi"] * 9)}, "policy": {"limits": {"tokens": 100}}}
    async with seamkit.open(local_config | config) as box:
        await box.llm.complete("word " * 40)
        async with box.narrowed(create_manifest()) as view:
            with pytest.raises(seamkit.Denied, match=r"limits\.tokens"):
                await view.llm.complete("word " * 40)


async def test_a_sub_agent_cannot_write_by_default(local_config, workspace, tmp_path):
    write = {"tool": "write", "arguments": {"path": "a", "content": "x"}}
    task = {"tool": "delegate", "arguments": {"task": "Write a."}}
    model = Scripted([task, write, "I could not.", "Done."])
    async with seamkit.open(local_config | {"llm": {"default": model}}) as box:
        with Agent(box, tmp_path / "log.jsonl", Settings(tools=[delegate])) as agent:
            await agent.run("Go.")
    assert model.prompts[2].messages[-1].content.startswith("Denied")
    assert model.prompts[3].messages[-1].content == "I could not."
    assert not (workspace / "a").exists()


def test_the_blocking_api_narrows_loads_and_swaps(local_config):
    @seamkit.tool
    def hello(ctx):
        return "hi"

    with seamkit.open_sync(local_config) as box:
        fs = box.fs
        with box.narrowed(create_manifest(write=["out"])) as view:
            view.fs.write_text("out/a", "text")
        assert box.load(hello) == "hello"
        box.swap("local")
        assert fs.read_text("out/a") == "text"
        assert box.tools.call("hello").text.startswith("hi\n[note: the sandbox moved to local")
        box.unload("hello")
        assert list(box.plugins) == ["files", "shell"]

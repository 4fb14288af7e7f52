import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

import seamkit
from tests.support.plugins import (
    FULL_ACCESS,
    assert_tool_error,
    call_tool,
)


@pytest.fixture(params=["confined", "trusted"])
def entry(request, make_plugin):
    return {"use": make_plugin("styles", **FULL_ACCESS), "trusted": request.param == "trusted"}


async def test_the_signature_defines_the_schema_and_the_defaults(local_config, entry):
    async with seamkit.open(local_config | {"plugins": [entry]}) as box:
        assert box.tools.list()[0].input_schema["properties"] == {
            "query": {"type": "string", "description": "What to find"},
            "limit": {"type": "integer", "default": 3, "minimum": 1, "description": "How many"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "budget": {"type": "number"},
        }
        assert await call_tool(box, "search", query="a") == '["a",3,[],true]'
        await assert_tool_error(box, "search", "limit", query="a", limit=0)
        assert await call_tool(box, "check_decorated") == "true"
        assert await call_tool(box, "has_package_data") == "true"


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_non_async_tool_receives_a_blocking_context(local_config, workspace, entry):
    config = local_config | {"plugins": [entry], "policy": {"ask": {"commands": ["echo"]}}}
    async with seamkit.open(config) as box:
        assert await call_tool(box, "save_text", text="content") == "content"
        await call_tool(box, "start_job")
        assert await call_tool(box, "finish_job") == r"a\xff"
        call_echo = partial(box.tools.call, "run_command", {"command": "echo hi"})
        assert (await call_echo()).rule == "ask.commands echo"
        assert (
            json.loads((await call_echo(approver=lambda question: True)).text)["stdout"] == "hi\n"
        )
        assert (
            await assert_tool_error(box, "call_sys_exit", "SystemExit")
            == "SystemExit: no such option"
        )
    assert (workspace / "saved").read_text() == "content"


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_cancelling_a_non_async_tool_kills_its_command(local_config, entry):
    async with seamkit.open(local_config | {"plugins": [entry]}) as box:
        await box.shell.run("mkfifo fifo")
        async with anyio.create_task_group() as calls:
            calls.start_soon(
                box.tools.call, "run_command", {"command": "(echo up; sleep 100) > fifo"}
            )
            reader = await box.subprocess.spawn(["cat", "fifo"], timeout=60)
            await anext(reader.output())
            calls.cancel_scope.cancel()
        assert (await reader.wait()).exit_code == 0


async def test_return_values_are_converted_to_text_and_images(local_config, entry):
    async with seamkit.open(local_config | {"plugins": [entry]}) as box:
        image = seamkit.Image(b"pixels", "image/png")
        assert await box.tools.call("get_chart") == seamkit.ToolResult("a chart", images=(image,))
        assert json.loads(await call_tool(box, "list_names")) == {"names": [r"\udcff.txt"]}
        invalid = seamkit.Tool("invalid", "", lambda ctx: seamkit.ToolResult(b"bytes"))
        await assert_tool_error(box, invalid, "must be a str")


async def test_a_plugin_directory_is_imported_as_one_package(local_config, entry):
    files = {
        "__init__.py": "FIRST = 1",
        "helper.py": "def add():\n from .styles import VALUES\n VALUES.append(2)",
        "styles.py": "import seamkit\nfrom . import FIRST, helper\nVALUES = [FIRST]\n"
        "@seamkit.tool\ndef list_values(ctx): return helper.add() or VALUES",
    }
    for name, text in files.items():
        Path(entry["use"], name).write_text(text)
    async with seamkit.open(local_config | {"plugins": [entry]}) as box:
        assert await call_tool(box, "list_values") == "[1,2]"


INVALID_SOURCES = {
    "@tool\ndef f(path: str): ...": "'f' .* first parameter must be ctx",
    "@tool\ndef f(ctx, **rest): ...": "rest is variadic keyword",
    "@tool\ndef f(ctx, a: 'Absent'): ...": "'f' .* 'Absent' is not defined",
    "@tool\nasync def f(ctx): yield": "not yield",
    "@tool(name='a b')\ndef f(ctx): ...": "'a b' .* letters",
    "@tool('g')\ndef f(ctx): ...": r"tool\(name='g'\) .*styles.py, line 2",
    "a, b = (tool(name='f')(lambda ctx: 1) for _ in 'ab')": "has two tools called f",
    "raise SystemExit('set KEY')": r"SystemExit: set KEY .*styles.py, line 2",
}


async def test_an_error_in_plugin_code_is_reported_at_load(local_config, entry):
    async with seamkit.open(local_config | {"plugins": []}) as box:
        for code, pattern in INVALID_SOURCES.items():
            Path(entry["use"], "styles.py").write_text(f"from seamkit import tool\n{code}")
            with pytest.raises(seamkit.ConfigError, match=pattern):
                await box.load(entry)
        assert not box.tools.list()


async def test_a_confined_plugin_without_tools_is_rejected(local_config, make_plugin):
    Path(directory := make_plugin("styles"), "styles.py").write_text("def f(ctx): ...")
    with pytest.raises(seamkit.ConfigError, match="has no tools"):
        await seamkit.start(local_config, plugins=[directory])


class PluginWithMethodTool:
    MANIFEST = seamkit.Manifest("a")

    @seamkit.tool
    def method(self, ctx): ...


def create_writer_plugin(path):
    manifest = seamkit.Manifest("a", filesystem=seamkit.Filesystem(write=(path,)))
    return SimpleNamespace(MANIFEST=manifest)


@pytest.mark.parametrize(
    ("plugins", "pattern"),
    [
        ("./plugin", "expected a list"),
        ([{"use": create_writer_plugin("out"), "secrets": "KEY"}], "secrets takes a list"),
        ([create_writer_plugin("")], "is empty"),
        ([create_writer_plugin("out/*")], "is a pattern"),
        ([PluginWithMethodTool()], "first parameter must be ctx"),
    ],
)
async def test_an_invalid_plugins_option_is_rejected(local_config, plugins, pattern):
    with pytest.raises(seamkit.ConfigError, match=pattern):
        await seamkit.start(local_config, plugins=plugins)


@pytest.mark.parametrize(
    ("construct", "pattern"),
    [
        (partial(seamkit.Filesystem, write="./out"), "write: expected a tuple"),
        (partial(seamkit.Network, "*.example.com"), "allow: expected a tuple"),
        (partial(seamkit.Manifest, "a", secrets="KEY"), "secrets: expected a tuple"),
        (partial(seamkit.Manifest, "a", permissions=("fs.raed",)), "'fs.raed' is not known"),
        (partial(seamkit.Manifest, "a", filesystem={"read": ["."]}), "seamkit.Filesystem"),
    ],
)
def test_a_manifest_constructed_in_python_is_validated(construct, pattern):
    with pytest.raises(seamkit.ConfigError, match=pattern):
        construct()

import anyio
import pytest
from mcp import Client, types

import seamkit
from seamkit.adapters import mcp_server
from seamkit.consumers.mcp import calls
from tests.support.sample_project import PNG_BASE64, TOOL_CALLS, assert_expected_results
from tests.support.sandbox_processes import SleepCommand
from tests.support.waiting import wait_until


@seamkit.tool
async def greet(ctx):
    return "hello"


@pytest.mark.parametrize("provider", ["local", "docker"], indirect=True)
async def test_a_client_reads_edits_runs_and_is_denied(box, mode, workspace):
    async with Client(mcp_server(box.tools), mode=mode) as client:
        results = [await client.call_tool(*call) for call in TOOL_CALLS]
    assert_expected_results([result.content[0].text for result in results], workspace)
    assert [result.is_error for result in results] == [False, False, False, True, True, False]
    image = results[-1].content[-1]
    assert (image.data, image.mime_type) == (PNG_BASE64, "image/png")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_tools_have_schemas_and_annotations(box, mode):
    async with Client(mcp_server(box.tools), mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert list(tools) == [tool.name for tool in box.tools.list()]
    assert tools["read"].input_schema["required"] == ["path"]
    read, bash = tools["read"].annotations, tools["bash"].annotations
    assert (read.read_only_hint, read.destructive_hint, read.idempotent_hint) == (True, False, True)
    assert (bash.read_only_hint, bash.destructive_hint) == (False, True)


async def test_an_unknown_tool_returns_an_error_with_a_suggestion(box, mode):
    async with Client(mcp_server(box.tools), mode=mode) as client:
        result = await client.call_tool("reed")
    assert result.is_error
    assert "Did you mean read?" in result.content[0].text


async def test_a_long_call_reports_progress_and_can_be_cancelled(box, mode, monkeypatch):
    monkeypatch.setattr(calls, "PROGRESS_INTERVAL", 0.05)
    sleep_command, progress_values = SleepCommand(), []

    async def record_progress(progress, total, message):
        progress_values.append(progress)

    async with Client(mcp_server(box.tools), mode=mode) as client:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(
                client.call_tool, "bash", {"command": sleep_command.command}, None, record_progress
            )
            await wait_until(lambda: len(progress_values) > 1 and sleep_command.is_running())
            task_group.cancel_scope.cancel()
        await wait_until(sleep_command.has_exited)
        assert (await client.call_tool("bash", {"command": "echo on"})).content[0].text == "on"
    assert progress_values == sorted(set(progress_values))


async def test_a_subscribed_client_is_notified_of_added_and_removed_tools(box):
    async with Client(mcp_server(box.tools)) as client:
        async with client.listen(tools_list_changed=True) as changes:
            await box.load(greet)
            await anext(changes)
            assert (await client.list_tools()).tools[-1].name == "greet"
            assert (await client.call_tool("greet")).content[0].text == "hello"
            await box.unload("greet")
            await anext(changes)
        assert "greet" not in [tool.name for tool in (await client.list_tools()).tools]


async def test_a_legacy_client_is_notified_of_new_tools_without_subscribing(box):
    notified = anyio.Event()

    async def handle_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            notified.set()

    async with Client(
        mcp_server(box.tools), mode="legacy", message_handler=handle_message
    ) as client:
        assert client.server_capabilities.tools.list_changed
        await client.list_tools()
        await box.load(greet)
        await notified.wait()
        assert (await client.list_tools()).tools[-1].name == "greet"

import asyncio

import anyio
import pytest

import seamkit
from seamkit.consumers.adapters.bridge import ToolBridge
from tests.support.sandbox_processes import SleepCommand
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("provider", ["local"], indirect=True)

ECHO_CALL = ("bash", {"command": "echo hi"})


async def test_call_sync_from_a_thread_works_on_an_async_sandbox(box):
    assert (await anyio.to_thread.run_sync(ToolBridge(box).call_sync, *ECHO_CALL)).text == "hi"


async def test_call_sync_on_the_sandbox_event_loop_raises(box):
    with pytest.raises(seamkit.InvalidArgument, match="open_sync"):
        ToolBridge(box).call_sync(*ECHO_CALL)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_sandbox_on_trio_is_called_directly(box):
    assert (await ToolBridge(box).call(*ECHO_CALL)).text == "hi"


async def test_cancellation_propagates_to_a_sync_sandbox(config):
    sleep_command = SleepCommand()
    with seamkit.open_sync(config) as box:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(ToolBridge(box).call, "bash", {"command": sleep_command.command})
            await wait_until(sleep_command.is_running)
            task_group.cancel_scope.cancel()
        await wait_until(sleep_command.has_exited)


def test_an_unopened_or_closed_sandbox_raises_a_specific_error(config):
    with pytest.raises(seamkit.InvalidArgument, match="expected an open sandbox"):
        ToolBridge(seamkit.open_sync(config))
    with seamkit.open_sync(config) as box:
        bridge = ToolBridge(box)
    with pytest.raises(seamkit.ProviderError, match="is closed"):
        bridge.call_sync(*ECHO_CALL)


def test_a_stopped_event_loop_raises_a_specific_error(config):
    with asyncio.Runner() as runner:
        box = runner.run(seamkit.start(config))
        with pytest.raises(seamkit.InvalidArgument, match="has stopped"):
            ToolBridge(box).call_sync(*ECHO_CALL)
        runner.run(box.aclose())

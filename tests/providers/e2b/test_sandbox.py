"""End-to-end tests against the fake E2B service."""

import asyncio
import contextlib
import json

import pytest

import seamkit
from seamkit.capabilities.errors import ConnectionLost, ProviderError, SandboxLost
from seamkit.providers.client import bootstrap, connection
from seamkit.providers.worker import bootstrap as first_stage
from tests.support.e2b import get_only_sandbox
from tests.support.link_faults import break_link
from tests.support.waiting import wait_until
from tests.targets.e2b_service import API_KEY, USER


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_commands_run_as_the_templates_user_without_the_key(e2b_provider, anyio_backend):
    async with seamkit.open({"provider": e2b_provider}) as box:
        result = await box.shell.run(r"id -un; printf 'a\377\000b'; env >&2")
    assert result.stdout == USER.encode() + b"\na\xff\x00b"
    assert API_KEY.encode() not in result.stderr


async def test_the_second_sandbox_uses_cached_bytecode(e2b_provider, old_python, monkeypatch):
    sent_formats, send_bundle = [], bootstrap._send_bundle

    async def record_format(link, bundle_format, bundle):
        sent_formats.append(bundle_format)
        await send_bundle(link, bundle_format, bundle)

    monkeypatch.setattr(bootstrap, "_send_bundle", record_format)
    for _ in range(2):
        async with seamkit.open({"provider": {**e2b_provider, "python": old_python}}) as box:
            assert (await box.shell.run("echo out")).stdout == b"out\n"
    assert sent_formats == [first_stage.SOURCE_TO_CACHE, first_stage.BYTECODE]


async def test_a_command_may_outlast_the_lifetime(e2b_provider, e2b_service):
    async with seamkit.open({"provider": {**e2b_provider, "lifetime": 2}}) as box:
        assert (await box.shell.run("sleep 2.2; echo alive")).stdout == b"alive\n"
    assert not e2b_service.sandboxes


async def test_a_dropped_stream_fails_the_call_and_keeps_the_files(e2b_provider, e2b_service):
    async with seamkit.open({"provider": e2b_provider}) as box:
        process = await box.subprocess.spawn(["sh", "-c", "echo x >> n; echo up; sleep 30"])
        await anext(aiter(process.output()))
        get_only_sandbox(e2b_service).disconnect_streams()
        with pytest.raises(ConnectionLost, match="outcome is unknown"):
            await process.wait()
        assert await box.fs.read_text("n") == "x\n"


async def test_a_timed_out_sandbox_is_resumed(e2b_provider, e2b_service, monkeypatch):
    monkeypatch.setattr(connection, "WORKER_IDLE_TIMEOUT", 12)  # The old worker exits sooner.
    async with seamkit.open({"provider": e2b_provider}) as box:
        await box.fs.write_text("file", "kept")
        await break_link(box, lambda: setattr(get_only_sandbox(e2b_service), "end_time", 0))
        await wait_until(lambda: get_only_sandbox(e2b_service).paused_at)
        assert await box.fs.read_text("file") == "kept"


async def test_a_deleted_sandbox_is_lost_and_not_replaced(e2b_provider, e2b_service):
    async with seamkit.open({"provider": e2b_provider}) as box:
        await break_link(box, lambda: e2b_service.delete(get_only_sandbox(e2b_service)))
        for _ in range(2):
            with pytest.raises(SandboxLost, match="expired or was deleted"):
                await box.shell.run("true")
    assert e2b_service.requests.count("sandboxes") == 1


async def test_detaching_pauses_the_sandbox_with_no_worker_in_it(e2b_provider, e2b_service):
    box = await seamkit.start({"provider": e2b_provider})
    await box.fs.write_text("file", "kept")
    ref = await box.detach()
    sandbox = get_only_sandbox(e2b_service)
    assert sandbox.paused_at
    assert all(process.popen.wait(5) == 0 for process in sandbox.processes.values())
    assert API_KEY not in json.dumps(ref) and sandbox.token not in json.dumps(ref)
    box = await seamkit.start({"provider": e2b_provider}, attach=ref)
    assert await box.fs.read_text("file") == "kept"
    await box.destroy()
    assert not e2b_service.sandboxes


async def test_a_template_without_python_leaves_no_sandbox(e2b_provider, e2b_service):
    with pytest.raises(ProviderError, match=r"python9.*not found.*set provider\.python"):
        await seamkit.start({"provider": {**e2b_provider, "python": "python9"}})
    assert not e2b_service.sandboxes


async def test_an_attach_that_fails_pauses_the_sandbox_again(e2b_provider, e2b_service):
    ref = await (await seamkit.start({"provider": e2b_provider})).detach()
    with pytest.raises(ProviderError, match="python9"):
        await seamkit.start({"provider": {**e2b_provider, "python": "python9"}}, attach=ref)
    assert get_only_sandbox(e2b_service).paused_at
    await (await seamkit.start({"provider": e2b_provider}, attach=ref)).destroy()


async def test_a_worker_exit_is_detected_if_the_sdk_loses_a_cancellation(e2b_provider, monkeypatch):
    async def send_stdin(self, data):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(30)

    monkeypatch.setattr("e2b.AsyncCommandHandle.send_stdin", send_stdin)
    with pytest.raises(ProviderError, match=r"python9.*not found"):
        await seamkit.start({"provider": {**e2b_provider, "python": "python9"}})

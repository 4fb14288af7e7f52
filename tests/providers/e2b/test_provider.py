"""The provider without the worker, with the real SDK against the fake service."""

import base64
import random
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from seamkit.capabilities.errors import ProviderError, SandboxLost
from seamkit.providers.e2b import E2B
from seamkit.providers.e2b.link import RateLimiter
from tests.support.e2b import get_only_sandbox
from tests.support.links import build_launch, send_and_receive
from tests.support.waiting import wait_until
from tests.targets.e2b_http import run_fake_service
from tests.targets.e2b_service import API_KEY, USER
from tests.targets.sshd import find_free_port


@pytest.fixture
def e2b(e2b_provider):
    return E2B(**{key: value for key, value in e2b_provider.items() if key != "type"})


@asynccontextmanager
async def open_link(e2b, launch=None):
    launch = launch or build_launch()
    link = await e2b.connect(launch)
    try:
        async with aclosing(link):
            await link.send(b"\n")  # In place of the first stage.
            yield link
    finally:
        await e2b.release(replace(launch, state=link.place.state))


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_binary_data_is_preserved_over_the_text_stream(e2b, e2b_service, anyio_backend):
    data = random.Random(0).randbytes(3 << 20)
    async with open_link(e2b) as link:
        assert await send_and_receive(link, data) == data
    assert not e2b_service.sandboxes


async def test_the_worker_starts_as_root_with_the_network_disabled(e2b, e2b_service):
    async with open_link(e2b) as link:
        sandbox = get_only_sandbox(e2b_service)
        assert not sandbox.has_internet_access
        assert sandbox.request["network"]["allowPublicTraffic"] is False
        assert list(sandbox.processes.values())[-1].user == "root"
        assert link.place.user == USER
        assert sandbox.token not in str(link.place)


async def test_small_writes_are_ordered_and_batched(e2b, e2b_service):
    chunks = [b"%05d" % number for number in range(2000)]
    async with open_link(e2b) as link:
        for chunk in chunks:
            await link.send(chunk)
        data = b""
        while len(data) < 10_000:
            data += await link.receive()
    assert data == b"".join(chunks)
    assert e2b_service.requests.count("SendInput") < len(chunks) / 2


async def test_requests_are_rate_limited_after_the_burst(monkeypatch):
    monkeypatch.setattr(RateLimiter, "BURST_SECONDS", 0.1)
    rate_limiter, start_time = RateLimiter(), time.monotonic()
    for _ in range(RateLimiter.REQUESTS_PER_SECOND // 5):
        await rate_limiter.wait()
    assert time.monotonic() - start_time >= 0.09


async def test_unread_output_blocks_the_producer(e2b, tmp_path):
    line = base64.b64encode(b"x" * 750)
    producer = f"import os\nfor _ in range(200_000): os.write(1, {line!r} + b'\\n')"
    async with open_link(e2b, build_launch(f"{producer}\nopen('{tmp_path}/done', 'w')")) as link:
        await link.receive()
        await anyio.sleep(1)
        assert not (tmp_path / "done").exists()


async def test_a_retried_create_request_creates_one_sandbox(e2b, e2b_service):
    e2b_service.errors_before_effect["sandboxes"] = [429]
    e2b_service.errors_after_effect["sandboxes"] = [504]
    async with open_link(e2b):
        assert e2b_service.requests.count("sandboxes") == 3
        assert len(e2b_service.sandboxes) == 1


async def test_rate_limited_input_is_retried(e2b, e2b_service):
    e2b_service.errors_before_effect["SendInput"] = [429, 429]
    async with open_link(e2b) as link:
        assert await send_and_receive(link, b"once") == b"once"


async def test_input_that_may_have_arrived_is_not_retried(e2b, e2b_service):
    e2b_service.errors_after_effect["SendInput"] = [500]
    async with open_link(e2b) as link:
        assert await link.receive() == b""
        assert "injected fault" in await link.diagnose()
    assert e2b_service.requests.count("SendInput") == 1


async def test_a_dropped_stream_ends_the_link_and_the_worker(e2b, e2b_service):
    async with open_link(e2b) as link:
        worker = list(get_only_sandbox(e2b_service).processes.values())[-1]
        get_only_sandbox(e2b_service).disconnect_streams()
        assert await link.receive() == b""
        await link.aclose()
        assert worker.popen.wait(5) == 0


async def test_the_lifetime_is_renewed_without_a_link_and_never_shortened(e2b, e2b_service):
    async with open_link(replace(e2b, lifetime=2)) as link:
        await link.aclose()
        e2b_service.errors_before_effect["connect"] = [500]
        await anyio.sleep(2.2)
        get_only_sandbox(e2b_service).end_time = extended_end_time = time.time() + 1000
        await anyio.sleep(0.6)
        assert get_only_sandbox(e2b_service).end_time == extended_end_time


async def test_a_ttl_pauses_the_sandbox_and_its_state_resumes_it(e2b, e2b_service):
    async with open_link(e2b, build_launch(ttl=7200)) as link:
        assert [remains.attached for remains in await e2b.sandboxes()] == [True]
    sandbox = get_only_sandbox(e2b_service)
    assert sandbox.paused_at and sandbox.request["autoPause"]
    (remains,) = await e2b.sandboxes()
    assert (remains.id, remains.attached) == (build_launch().id, False)
    assert remains.expires == pytest.approx(time.time() + 7200, abs=60)
    async with open_link(e2b, build_launch(state=link.place.state)) as link:
        assert await send_and_receive(link, b"again") == b"again"
        assert get_only_sandbox(e2b_service) is sandbox


async def test_an_expired_sandbox_is_lost_and_not_replaced(e2b, e2b_service):
    async with open_link(e2b) as link:
        sandbox = get_only_sandbox(e2b_service)
        sandbox.retention, sandbox.end_time = 0.01, 0
        assert await link.receive() == b""
        await wait_until(lambda: not e2b_service.sandboxes)
        with pytest.raises(SandboxLost, match="expired or was deleted"):
            await e2b.connect(build_launch(state=link.place.state))
    assert not e2b_service.sandboxes


async def test_a_foreign_sandbox_is_not_modified(e2b, e2b_service):
    foreign = e2b_service.create({"templateID": "base", "timeout": 99}, None)
    forged = build_launch(state={"sandbox": foreign.id})
    with pytest.raises(SandboxLost, match="does not name"):
        await e2b.connect(forged)
    await e2b.release(forged)
    assert await e2b.sandboxes() == []
    assert get_only_sandbox(e2b_service) is foreign


async def test_setup_runs_once_and_internet_access_is_then_disabled(e2b, e2b_service, tmp_path):
    e2b = replace(e2b, setup=(f"echo $USER >> {tmp_path}/ran",))
    async with open_link(e2b, build_launch(ttl=1)) as link:
        assert get_only_sandbox(e2b_service).request["allow_internet_access"]
        assert not get_only_sandbox(e2b_service).has_internet_access
        assert e2b_service.requests[:4] == ["sandboxes", "Start", "network", "Start"]
    async with open_link(e2b, build_launch(state=link.place.state)):
        assert (tmp_path / "ran").read_text() == "root\n"


async def test_a_failed_setup_reports_its_output_and_deletes_the_sandbox(e2b, e2b_service):
    with pytest.raises(ProviderError, match=r"exit code 4\.\nno such package"):
        await replace(e2b, setup=("echo no such package >&2; exit 4",)).connect(build_launch())
    assert not e2b_service.sandboxes


async def test_a_cancelled_start_leaves_no_sandbox(e2b, e2b_service):
    async with anyio.create_task_group() as group:
        group.start_soon(replace(e2b, setup=("sleep 60",)).connect, build_launch())
        await wait_until(
            lambda: any(sandbox.processes for sandbox in e2b_service.sandboxes.values())
        )
        group.cancel_scope.cancel()
    assert not e2b_service.sandboxes


async def test_each_bad_setting_has_its_own_error(e2b, monkeypatch):
    monkeypatch.setenv("WRONG_KEY", "wrong")
    errors = {
        "ABSENT_KEY is not set": {"api_key_env": "ABSENT_KEY"},
        "refused the key in WRONG_KEY": {"api_key_env": "WRONG_KEY"},
        "template 'absent' not found": {"template": "absent"},
        "Cannot reach E2B": {"api_url": f"http://127.0.0.1:{find_free_port()}"},
    }
    for message, overrides in errors.items():
        with pytest.raises(ProviderError, match=message) as caught:
            await replace(e2b, **overrides).connect(build_launch())
        assert not isinstance(caught.value, SandboxLost)


async def test_a_failed_attach_stops_the_renewal(e2b, e2b_service):
    e2b = replace(e2b, lifetime=1)
    async with open_link(e2b, build_launch(ttl=7200)) as link:
        pass
    async with open_link(e2b, build_launch(state=link.place.state, attaching=True)):
        pass
    assert not get_only_sandbox(e2b_service).paused_at
    await wait_until(lambda: get_only_sandbox(e2b_service).paused_at, timeout=3)


async def get_identity(e2b):
    async with open_link(e2b) as link:
        return link.place.identity


async def test_the_identity_depends_on_the_api_key_template_and_interpreter(e2b, monkeypatch):
    monkeypatch.setattr("tests.targets.e2b_service.TEMPLATES", {"base", "other"})
    identity = await get_identity(e2b)
    assert identity and API_KEY not in identity
    assert await get_identity(e2b) == identity
    assert await get_identity(replace(e2b, template="other")) != identity
    assert await get_identity(replace(e2b, python="/usr/bin/python3")) != identity
    with run_fake_service() as other_service:
        urls = {"api_url": other_service.url, "sandbox_url": other_service.url}
        assert await get_identity(replace(e2b, **urls)) != identity
    monkeypatch.setattr("tests.targets.e2b_http.API_KEY", "other-key")
    monkeypatch.setenv(e2b.api_key_env, "other-key")
    assert await get_identity(e2b) != identity


async def test_a_sandbox_with_setup_commands_has_no_identity(e2b):
    assert await get_identity(replace(e2b, setup=("true",))) is None


async def test_a_resumed_sandbox_has_no_identity(e2b):
    async with open_link(e2b, build_launch(ttl=1)) as link:
        pass
    async with open_link(e2b, build_launch(state=link.place.state)) as link:
        assert link.place.identity is None

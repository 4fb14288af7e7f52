import anyio
import pytest

from seamkit import ConnectionLost, ProviderError
from tests.support.intercepting_provider import InterceptingProvider


@pytest.fixture
async def disconnected(workspace):
    """Yield a provider and its sandbox, whose link has just been lost."""
    provider = InterceptingProvider()
    async with provider.open(workspace) as box:
        job = await box.shell.start("sleep 600")
        await provider.links[0].aclose()
        with pytest.raises(ConnectionLost):
            await job.wait()
        yield provider, box


async def test_calls_that_wait_for_a_reconnection_share_one_failure(disconnected, monkeypatch):
    (provider, box), attempts = disconnected, []

    async def fail_to_connect(launch):
        attempts.append(launch)
        await anyio.wait_all_tasks_blocked()
        raise ProviderError("unreachable")

    async def expect_call_to_fail():
        with pytest.raises(ProviderError, match="unreachable"):
            await box.fs.list()

    with monkeypatch.context() as patch:
        patch.setattr(provider, "connect", fail_to_connect)
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(expect_call_to_fail)
    assert len(attempts) == 1
    assert await box.fs.list() == []


async def test_closing_during_a_reconnection_ends_the_call_and_the_new_link(disconnected):
    provider, box = disconnected

    async def expect_call_to_fail():
        with pytest.raises(ProviderError):
            await box.shell.run("sleep 600")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(expect_call_to_fail)
        while len(provider.links) < 2:
            await anyio.lowlevel.checkpoint()
        await box.aclose()
    assert [await link.receive() for link in provider.links] == [b"", b""]

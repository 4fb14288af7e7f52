"""Each operation is cancelled at its first suspension point, then its second, until it completes.

Long operations are sampled, on the local provider. SEAMKIT_TEST_EVERY_WAIT=1 tests every
suspension point, and also Docker and SSH.
"""

import asyncio
import gc
import itertools
import os
import types
from contextlib import suppress

import anyio
import pytest

import seamkit
from seamkit import ProviderError
from tests.support.sandbox_processes import (
    create_sleep_command,
    find_pids,
    get_worker_state_directory,
)
from tests.support.waiting import wait_until
from tests.targets import TARGETS

IS_EXHAUSTIVE = bool(os.environ.get("SEAMKIT_TEST_EVERY_WAIT"))
OLD, NEW = (
    (word.ljust(999) + b"\n") * 1100 for word in (b"old", b"new")
)  # Too large for one frame.


@pytest.fixture(params=["asyncio", "native", "trio"])
def cancellation_style(request):
    """`native` uses asyncio's Task.cancel, which ignores anyio's shielded scopes."""
    return request.param


@pytest.fixture
def anyio_backend(cancellation_style):
    return "trio" if cancellation_style == "trio" else "asyncio"


@pytest.fixture(params=["local", "docker", "ssh"] if IS_EXHAUSTIVE else ["local"])
def provider(request):
    return request.getfixturevalue(TARGETS[request.param])


@pytest.fixture
def copy_config(workspace):
    """A config whose target has a copy of the workspace."""
    return {"workspace": str(workspace), "provider": {"type": "command", "argv": ["env"]}}


@types.coroutine
def run_with_cancellation(coroutine, index, cancel):
    """Run `coroutine`, and call `cancel` at the suspension point `index`."""
    resume, value = coroutine.send, None
    for count in itertools.count():
        try:
            request = resume(value)
        except StopIteration:
            return count > index
        if count == index:
            cancel()
        try:
            resume, value = coroutine.send, (yield request)
        except BaseException as error:
            resume, value = coroutine.throw, error


async def cancel_at(index, coroutine, cancellation_style):
    """Cancel `coroutine` at the suspension point `index`. Return whether it reached that point."""
    if cancellation_style != "native":
        with anyio.CancelScope() as scope:
            return await run_with_cancellation(coroutine, index, scope.cancel)
        return True

    async def run_coroutine():
        return await run_with_cancellation(coroutine, index, task.cancel)

    task = asyncio.create_task(run_coroutine())
    await asyncio.wait([task])
    return task.cancelled() or task.result()


async def cancel_at_each_suspension(operation, cancellation_style, *, check=None):
    for index in itertools.count() if IS_EXHAUSTIVE else (n**3 // 2 + n for n in itertools.count()):
        with anyio.fail_after(30):
            reached = await cancel_at(index, operation(), cancellation_style)
            if check:
                await check()
        if not reached:
            assert index, "the operation never suspended"
            return


async def read_stream(box):
    async with box.fs.read_stream("large") as chunks:
        async for _ in chunks:
            pass


async def move_and_remove(box):
    await box.fs.mkdir("tree/a")
    await box.fs.move("tree", moved := os.urandom(4).hex())
    await box.fs.remove(moved, recursive=True)


async def edit_file(box):
    with suppress(seamkit.EditMismatch):
        await box.fs.edit("large", OLD, NEW)


async def spawn_process(box, sleep):
    async with await box.subprocess.spawn(["sh", "-c", f"setsid {sleep} & cat"]) as process:
        await process.write(b"x")
        await anext(process.output())


async def run_in_session(box, sleep):
    async with box.shell.session() as shell:
        await shell.run(sleep, timeout=0.02)


async def test_a_cancelled_file_call_leaves_no_partial_file(box, tmp_path, cancellation_style):
    (source := tmp_path / "source").mkdir()
    (source / "large").write_bytes(NEW)
    operations = [
        lambda: box.fs.write_bytes("large", NEW),
        lambda: box.fs.write_stream("large", [NEW[:4], NEW[4:]]),
        lambda: edit_file(box),
        lambda: box.fs.read_bytes("large"),
        lambda: box.fs.read_lines("large"),
        lambda: read_stream(box),
        lambda: box.fs.stat("large"),
        lambda: box.fs.list(),
        lambda: box.fs.glob("*"),
        lambda: box.fs.grep("old", limit=10),
        lambda: box.fs.upload(source, "."),
        lambda: box.fs.download("large", source / "back"),
        lambda: move_and_remove(box),
        lambda: box.tools.call("read", {"path": "large"}),
    ]

    async def check_invariants():
        await wait_until(lambda: not get_active_calls(box))
        assert await box.fs.read_bytes("large") in (OLD, NEW)
        assert not await box.fs.glob("**/.seamkit*", ignored=True)
        assert not [*source.glob(".seamkit*")]
        assert not (source / "back").exists() or (source / "back").read_bytes() in (OLD, NEW)
        await box.fs.write_bytes("large", OLD)

    await box.fs.write_bytes("large", OLD)
    for operation in operations:
        await cancel_at_each_suspension(operation, cancellation_style, check=check_invariants)


def get_active_calls(box):
    return box._deployment.worker_client.session.multiplexer.receivers


async def test_a_cancelled_command_leaves_no_process(box, cancellation_style):
    sleep = create_sleep_command()
    operations = [
        lambda: box.subprocess.run(sleep.split(), input=NEW, timeout=0.02),
        lambda: box.shell.run(f"setsid {sleep} & wait", timeout=0.02),
        lambda: spawn_process(box, sleep),
        lambda: run_in_session(box, sleep),
        lambda: box.tools.call("bash", {"command": "true"}),
    ]

    async def check_invariants():
        await wait_until(lambda: not get_active_calls(box))
        assert not find_pids(sleep)
        assert (await box.shell.run("echo on")).stdout == b"on\n"

    for operation in operations:
        await cancel_at_each_suspension(operation, cancellation_style, check=check_invariants)


async def test_a_job_whose_start_is_cancelled_does_not_run(box, cancellation_style):
    sleep, jobs = create_sleep_command(), []

    async def start_job():
        jobs.append(await box.shell.start(sleep))

    async def check_invariants():
        while jobs:
            await jobs.pop().kill()
        await wait_until(lambda: not get_active_calls(box))
        assert not find_pids(sleep)

    await cancel_at_each_suspension(start_job, cancellation_style, check=check_invariants)


async def test_a_cancelled_task_starts_no_call(box, workspace):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await box.fs.write_text("late", "")
    assert not await box.fs.exists("late")


def count_descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


async def test_a_cancelled_open_leaks_no_resource(
    config, workspace, cancellation_style, monkeypatch
):
    (workspace / "a").write_text("a")
    ids, original_open = [], seamkit.Sandbox._open
    monkeypatch.setattr(
        seamkit.Sandbox, "_open", lambda box: ids.append(box.id) or original_open(box)
    )

    async def open_and_close():
        async with seamkit.open(config):
            pass

    async def check_invariants():
        await wait_until(
            lambda: (
                not get_worker_state_directory(ids[-1]).exists() and count_descriptors() <= before
            )
        )

    await open_and_close()
    before = count_descriptors()
    await cancel_at_each_suspension(open_and_close, cancellation_style, check=check_invariants)


async def test_a_cancelled_close_still_copies_changes_back(
    copy_config, workspace, cancellation_style
):
    for index in range(2):
        box = await seamkit.start(copy_config)
        await box.fs.write_text("work", str(index))
        await cancel_at(index, box.aclose(), cancellation_style)
        assert (workspace / "work").read_text() == str(index)
        assert not get_worker_state_directory(box.id).exists()


async def test_a_cancelled_detach_still_keeps_the_files(copy_config, cancellation_style):
    box = await seamkit.start(copy_config)
    await box.fs.write_text("/tmp/file", "content")
    assert await cancel_at(0, box.detach(), cancellation_style)
    box = await seamkit.start(copy_config, attach=await box.detach())
    assert await box.fs.read_text("/tmp/file") == "content"
    await box.destroy()


async def test_a_cancelled_sync_or_checkpoint_loses_no_change(
    copy_config, workspace, cancellation_style
):
    versions = itertools.count()
    async with seamkit.open(copy_config) as box:

        async def change_both_replicas():
            text = str(next(versions))
            (workspace / "host").write_text(text)
            await box.fs.write_text("sandbox", text)
            return text

        async def check_invariants():
            nonlocal text
            assert not (await box.sync()).conflicts
            assert await box.fs.read_text("host") == (workspace / "sandbox").read_text() == text
            assert sorted(os.listdir(workspace)) == ["host", "sandbox"]
            assert [info.name for info in await box.fs.list()] == ["host", "sandbox"]
            text = await change_both_replicas()

        async def checkpoint_and_restore():
            await box.restore(await box.checkpoint())

        text = await change_both_replicas()
        await cancel_at_each_suspension(box.sync, cancellation_style, check=check_invariants)
        await cancel_at_each_suspension(
            checkpoint_and_restore, cancellation_style, check=check_invariants
        )


async def test_cancelling_one_caller_does_not_abort_a_reconnection(box, cancellation_style):
    box._deployment.worker_client.session.multiplexer.drop(
        seamkit.ConnectionLost("dropped by the test")
    )
    await cancel_at_each_suspension(lambda: box.fs.exists("x"), cancellation_style)
    assert (await box.shell.run("echo on")).stdout == b"on\n"


async def test_one_task_may_open_and_another_close(config):
    boxes = []

    async def start_sandbox():
        boxes.append(await seamkit.start(config))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(start_sandbox)
    (box,) = boxes
    job = await box.shell.start(sleep := create_sleep_command())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(box.aclose)
        tasks.start_soon(box.aclose)
    assert not find_pids(sleep)
    with pytest.raises(ProviderError):
        await job.wait()


async def test_every_call_after_closing_raises_provider_error(copy_config, workspace, tmp_path):
    (workspace / "a").touch()
    async with seamkit.open(copy_config) as box:
        checkpoint = await box.checkpoint()
    for call in (
        lambda: box.fs.read_text("a"),
        lambda: box.fs.upload(workspace, "b"),
        lambda: box.fs.download("a", tmp_path / "b"),
        lambda: box.subprocess.run(["true"]),
        lambda: box.shell.start("true"),
        lambda: box.ports.forward(8000),
        lambda: box.locate("a"),
        lambda: box.restore(checkpoint),
        box.sync,
        box.checkpoint,
    ):
        with pytest.raises(ProviderError, match="closed"):
            await call()
    assert "closed" in (await box.tools.call("read", {"path": "a"})).text


async def test_a_write_that_succeeds_during_closing_is_copied_back(copy_config, workspace):
    box, written = await seamkit.start(copy_config), []

    async def write_files():
        for file_index in itertools.count():
            try:
                await box.fs.write_text(str(file_index), "")
                written.append(str(file_index))
            except seamkit.ConnectionLost:
                pass
            except ProviderError:
                return

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write_files)
        await wait_until(lambda: written)
        await box.aclose()
    assert set(written) <= set(os.listdir(workspace))

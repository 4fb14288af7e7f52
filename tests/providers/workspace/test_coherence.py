import errno
import os
import sys

import anyio
import pytest

import seamkit
from seamkit.capabilities.errors import ProviderError, create_file_error
from seamkit.providers.client.call import Call
from seamkit.providers.portable.watch import inotify
from seamkit.providers.workspace.replica import HostReplica, SandboxReplica
from seamkit.providers.workspace.sync.coherence import scheduler
from seamkit.testing.samples import run_shell
from tests.support.waiting import wait_until
from tests.support.workspaces import create_repository, get_copy_directory, read_files, write_files

requires_inotify = pytest.mark.skipif(sys.platform != "linux", reason="inotify requires Linux")


@pytest.fixture
def without_background_flow(monkeypatch):
    """Leave every transfer to the call boundaries."""
    monkeypatch.setattr(scheduler, "MIN_FLOW_DELAY", 3600)


@pytest.fixture
def started_operations(monkeypatch):
    """The name of each operation that the client has started."""
    names, start = [], Call.start

    def record_start(call, route):
        names.append(call._operation.name)
        return start(call, route)

    monkeypatch.setattr(Call, "start", record_start)
    return names


async def read_job_until(job, text):
    output = b""
    while text not in output:
        chunk = await job.read(wait=20)
        assert chunk.data, output
        output += chunk.data


async def raise_disk_full(*_, **__):
    raise create_file_error(errno.ENOSPC, "No space left on device", "a")


@pytest.mark.usefixtures("without_background_flow")
class TestCallBoundaries:
    async def test_every_interface_sees_the_latest_host_edit(self, box, workspace):
        async def read_with_tool():
            return (await box.tools.call("read", {"path": "d/a"})).text

        async def read_with_job():
            return (await (await box.shell.start("cat d/a")).wait()).stdout.decode()

        async def read_with_subprocess():
            return (await box.subprocess.run(["cat", "d/a"])).stdout.decode()

        readers = [
            lambda: box.fs.read_text("d/a"),
            lambda: run_shell(box, "cat d/a"),
            read_with_tool,
            read_with_job,
            read_with_subprocess,
        ]
        for index, read in enumerate(readers):
            write_files(workspace, {"d/a": f"version-{index}"})
            assert f"version-{index}" in await read()

    async def test_an_edit_after_a_host_edit_is_not_a_conflict(self, box, workspace):
        await box.fs.write_text("a", "one\n")
        write_files(workspace, {"a": "one\ntwo\n"})
        await run_shell(box, "echo three >> a")
        assert read_files(workspace) == {"a": "one\ntwo\nthree\n"}

    async def test_the_changes_of_each_call_are_on_the_host_when_it_returns(self, box, workspace):
        await box.fs.write_text("d/a", "1")
        assert read_files(workspace) == {"d/a": "1"}
        await box.fs.move("d", "e")
        assert read_files(workspace) == {"e/a": "1"}
        await box.subprocess.run(["cp", "e/a", "e/b"])
        assert read_files(workspace) == {"e/a": "1", "e/b": "1"}
        await box.tools.call("bash", {"command": "rm -r e; printf 2 > f; exit 1"})
        assert read_files(workspace) == {"f": "2"}
        await box.fs.remove("f")
        assert read_files(workspace) == {}

    async def test_a_checkpoint_has_the_host_edit_and_a_restore_reaches_the_host(
        self, box, workspace
    ):
        write_files(workspace, {"a": "1"})
        checkpoint_id = await box.checkpoint()
        await box.fs.write_text("a", "2")
        await box.restore(checkpoint_id)
        assert read_files(workspace) == {"a": "1"}

    async def test_a_command_that_times_out_returns_its_changes(self, box, workspace):
        assert (await box.shell.run("printf 1 > a; sleep 60", timeout=2)).timed_out
        assert read_files(workspace) == {"a": "1"}

    async def test_a_cancelled_command_returns_its_changes(self, box, workspace):
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(
                box.subprocess.run, ["sh", "-c", "printf 1 > a; touch b; sleep 60"]
            )
            await wait_until(lambda: box.fs.exists("b"))
            task_group.cancel_scope.cancel()
        assert read_files(workspace) == {"a": "1", "b": ""}

    async def test_the_methods_of_a_job_are_call_boundaries(self, box, workspace):
        job = await box.shell.start("read x; cp a b; echo copied; read x; cp a c; echo done; cat")
        write_files(workspace, {"a": "1"})
        await job.write(b"\n")
        await read_job_until(job, b"copied")
        assert read_files(workspace) == {"a": "1", "b": "1"}
        await job.write(b"\n")
        await wait_until(lambda: box.fs.exists("c"))
        await job.kill()
        assert (workspace / "c").exists()

    async def test_concurrent_calls_are_each_coherent(self, box, workspace):
        async def copy_file(index):
            for text in ("1", "2", "3"):
                write_files(workspace, {f"in/{index}": text})
                await box.subprocess.run(["cp", f"in/{index}", f"out-{index}"])
                assert (workspace / f"out-{index}").read_text() == text

        async with anyio.create_task_group() as task_group:
            for index in range(8):
                task_group.start_soon(copy_file, index)

    async def test_ignored_output_is_returned(self, config, workspace):
        create_repository(workspace, {".gitignore": "data/\n", "results.csv": "1"})
        async with seamkit.open(config) as box:
            await run_shell(box, "mkdir data; mv results.csv data/; gzip data/results.csv")
            assert os.listdir(workspace / "data") == ["results.csv.gz"]
            assert not (workspace / "results.csv").exists()

    async def test_more_changes_than_one_notice_holds_are_returned(self, box, workspace):
        await run_shell(box, "mkdir d; seq 2500 | (cd d; xargs touch); seq 2500 | xargs touch")
        assert (len(os.listdir(workspace)), len(os.listdir(workspace / "d"))) == (2501, 2500)

    @requires_inotify
    async def test_a_call_that_changes_nothing_needs_no_other_round_trip(
        self, box, workspace, started_operations
    ):
        write_files(workspace, {"a": "1"})
        for _ in range(3):  # The events of sync's own writes cause one more comparison.
            await box.subprocess.run(["true"])
        started_operations.clear()
        await box.fs.read_text("a")
        await box.subprocess.run(["cat", "a"])
        assert started_operations == ["read", "run"]

    @requires_inotify
    async def test_a_read_does_not_wait_for_an_unrelated_pull(self, open_copy, monkeypatch):
        has_started, may_finish = anyio.Event(), anyio.Event()
        apply_changes = HostReplica.apply_changes

        async def apply_changes_late(*args, **kwargs):
            has_started.set()
            await may_finish.wait()
            return await apply_changes(*args, **kwargs)

        async with open_copy() as box, anyio.create_task_group() as task_group:
            monkeypatch.setattr(HostReplica, "apply_changes", apply_changes_late)
            task_group.start_soon(box.fs.write_text, "a", "1")
            await has_started.wait()
            try:
                with anyio.fail_after(10):
                    assert await box.fs.read_text("a") == "1"
            finally:
                may_finish.set()

    async def test_a_failed_pull_is_reported_and_stays_pending(self, open_copy, workspace):
        async with open_copy() as box:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(HostReplica, "apply_changes", raise_disk_full)
                with pytest.raises(ProviderError, match=r"No space left.*stay pending.*sync\(\)"):
                    await box.fs.write_text("a", "1")
                write_files(workspace, {"b": "2"})
                assert await box.fs.read_text("b") == "2"
            await run_shell(box, "true")
            assert read_files(workspace) == {"a": "1", "b": "2"}

    async def test_a_call_does_not_start_after_a_failed_push(self, open_copy, workspace):
        async with open_copy() as box:
            write_files(workspace, {"a": "1"})
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(SandboxReplica, "apply_changes", raise_disk_full)
                with pytest.raises(ProviderError, match=r"not started.*No space left"):
                    await box.fs.write_text("b", "2")
            assert await box.fs.read_text("a") == "1"
        assert read_files(workspace) == {"a": "1"}

    async def test_both_replicas_are_rescanned_and_watched_after_a_reconnect(
        self, open_copy, workspace
    ):
        async with open_copy() as box:
            worker_client = box._deployment.worker_client
            worker_client.session.multiplexer.drop(seamkit.ConnectionLost("dropped by the test"))
            write_files(get_copy_directory(box), {"from-sandbox": "1"})
            write_files(workspace, {"from-host": "2"})
            assert await box.fs.read_text("from-host") == "2"
            assert (workspace / "from-sandbox").exists()
            await box.fs.write_text("later", "3")
            assert (workspace / "later").exists()


@requires_inotify
class TestOpenFiles:
    async def test_a_half_written_file_is_withheld_from_a_call(self, box, workspace):
        write_files(workspace, {"a": "old"})
        await box.fs.stat("a")
        with (workspace / "a").open("wb", buffering=0) as file:
            file.write(b"ne")
            result = await box.subprocess.run(["cat", "a"])
            assert result.stdout == b"old"
            assert any("open for writing" in note for note in result.notes)
            file.write(b"w")
        assert await box.fs.read_text("a") == "new"

    async def test_the_background_flow_withholds_an_open_file(self, open_copy, workspace):
        async with open_copy() as box:
            with (workspace / "a").open("wb", buffering=0) as file:
                file.write(b"1")
                write_files(workspace, {"closed": ""})
                await wait_until((get_copy_directory(box) / "closed").exists)
                assert not (get_copy_directory(box) / "a").exists()
            await wait_until((get_copy_directory(box) / "a").exists)

    async def test_an_open_file_in_a_new_directory_is_withheld(self, open_copy, workspace):
        async with open_copy() as box:
            write_files(workspace, {"d/closed": ""})
            with (workspace / "d/open").open("wb"):
                assert (await box.subprocess.run(["ls", "d"])).stdout == b"closed\n"
            assert await box.fs.exists("d/open")

    async def test_a_log_that_stays_open_is_current_from_the_second_call(self, box, workspace):
        with (workspace / "log").open("wb", buffering=0) as file:
            file.write(b"1")
            assert not await box.fs.exists("log")
            assert await box.fs.read_text("log") == "1"
            file.write(b"2")
            assert await box.fs.read_text("log") == "12"

    async def test_a_change_without_a_close_event_is_not_withheld(self, open_copy, workspace):
        write_files(workspace, {"a": "123"})
        async with open_copy() as box:
            os.truncate(workspace / "a", 1)
            (workspace / "link").symlink_to("a")
            assert await box.fs.read_text("link") == "1"


class TestBackgroundFlow:
    COPY_LOOP = "while :; do if [ -e d/in ]; then mv d/in out; fi; sleep 0.05; done"

    async def test_changes_flow_both_ways_while_a_job_runs(self, box, workspace):
        await box.shell.start(self.COPY_LOOP)
        for text in ("1", "2"):
            write_files(workspace, {"d/in": text})
            await wait_until(lambda text=text: read_files(workspace) == {"out": text})

    async def test_without_inotify_calls_and_jobs_are_coherent(
        self, open_copy, workspace, monkeypatch
    ):
        def fail(_):
            raise OSError(errno.EMFILE, "Too many open files")

        monkeypatch.setattr(inotify.Inotify, "__init__", fail)
        async with open_copy() as box:
            write_files(workspace, {"out": "0"})
            assert await box.fs.read_text("out") == "0"
            await box.shell.start(self.COPY_LOOP)
            for text in ("1", "2"):
                write_files(workspace, {"d/in": text})
                await wait_until(lambda text=text: read_files(workspace) == {"out": text})

    async def test_an_idle_sandbox_stops_calling_the_worker(
        self, config, workspace, started_operations
    ):
        async def is_idle():
            started_operations.clear()
            await anyio.sleep(2 * scheduler.MAX_FLOW_DELAY)
            return not started_operations

        create_repository(workspace, {"a": "1"})
        async with seamkit.open(config) as box:
            await run_shell(box, "echo 2 > a; mkdir d; git status; git branch new; true")
            await wait_until(is_idle)

    async def test_sync_waits_for_a_large_volume_of_ignored_output(self, config, workspace):
        create_repository(workspace, {".gitignore": "build/\n"})
        async with seamkit.open(config) as box:
            await run_shell(box, "mkdir build; seq 3000 | (cd build; xargs touch); touch source")
            assert (workspace / "source").exists()
            await box.sync()
            assert len(os.listdir(workspace / "build")) == 3000

    async def test_ignored_output_arrives_without_another_call(self, open_copy, workspace):
        create_repository(workspace, {".gitignore": "build/\n"})
        async with open_copy() as box:
            await run_shell(box, "mkdir build; seq 3000 | (cd build; xargs touch)")
            await wait_until(lambda: len(list(workspace.glob("build/[0-9]*"))) == 3000)


@pytest.mark.usefixtures("without_background_flow")
async def test_conflicts_and_skipped_paths_reach_the_user_and_the_audit_log(
    workspace, tmp_path, caplog
):
    audit_path = tmp_path / "audit.jsonl"
    config = {"workspace": str(workspace), "audit": str(audit_path)}
    async with seamkit.open(config) as box:
        await box.shell.start("printf sandbox > a; touch .env ready")
        await wait_until(lambda: box.fs.exists("ready"))
        write_files(workspace, {"a": "host"})
        await box.sync()
    records = [record for record in seamkit.read_audit(audit_path) if record["kind"] == "sync"]
    assert sorted((record["call"], record["target"]) for record in records) == [
        ("conflict", f"{workspace}/a"),
        ("skipped", f"{workspace}/.env"),
    ]
    assert sum("'a' changed on both sides" in message for message in caplog.messages) == 1
    assert sum("'.env' was not copied" in message for message in caplog.messages) == 1

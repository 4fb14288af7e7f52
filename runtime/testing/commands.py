"""The contract of the subprocess seam, the shell seam and the shell tools, for every provider."""

import re
import signal

import anyio
import pytest

from seamkit.capabilities.errors import InvalidArgument, NoPermission, NotFound
from seamkit.capabilities.shell import Job
from seamkit.capabilities.subprocess import Process
from seamkit.core.sandbox import Sandbox

SESSION_STATE_CASES = [
    ("set -o pipefail", "false | true"),
    ("set -a", "v=1; env | grep -e ^v= -e ^__seamkit"),
    ("set -Cf", "echo *; echo >a/b/c"),
    ("shopt -s globstar extglob", "eval 'echo **/@(c|d)' | cat"),
    ("command -v shopt && shopt -s expand_aliases && alias set='echo no'", "set -- && echo ok"),
    ("ulimit -Sn 300", "ulimit -Sn"),
    ("pushd a; pushd b", "popd; popd"),
    ("(exit 3)", "echo $?"),
    ("export HOSTNAME=0.0.0.0 BASHFUL=1", "env | grep -c -e ^HOSTNAME=0 -e ^BASHFUL="),
    (r"x=$(printf 'a\nPWD=1\ndeclare -x PWD=\"\n_=\047')", 'echo "$x"'),
    ("cd a; PWD=/", "ls"),
]
"""A command that changes shell state, and one that prints it. Some do nothing in a POSIX sh."""


async def _is_process_alive(box: Sandbox, pid_file: str) -> bool:
    pid = (await box.fs.read_text(pid_file)).strip()
    return (await box.shell.run(f"kill -0 {int(pid)}")).exit_code == 0


async def _wait_for_content(box: Sandbox, path: str) -> None:
    with anyio.fail_after(20):
        while not (await box.fs.exists(path) and await box.fs.read_bytes(path)):
            await anyio.sleep(0.02)


async def _read_until(process: Process, expected: bytes) -> None:
    received = b""
    with anyio.fail_after(20):
        async for output in process.output():
            if expected in (received := received + output.data):
                return
    pytest.fail(f"{expected!r} is not in {received!r}")


async def _read_job_until(job: Job, expected: bytes) -> None:
    received = b""
    with anyio.fail_after(20):
        while expected not in received:
            received += (await job.read(wait=1)).data


class SubprocessContract:
    async def test_a_nonzero_exit_is_a_result_with_both_streams(self, box: Sandbox) -> None:
        completed = await box.subprocess.run(["sh", "-c", "echo out; echo err >&2; exit 3"])
        assert (completed.exit_code, completed.signal, completed.timed_out) == (3, None, False)
        assert (completed.stdout, completed.stderr, completed.truncated) == (
            b"out\n",
            b"err\n",
            False,
        )

    async def test_a_signal_is_not_an_exit_code(self, box: Sandbox) -> None:
        completed = await box.subprocess.run(["sh", "-c", "kill -TERM $$"])
        assert (completed.exit_code, completed.signal, completed.status) == (None, 15, 143)

    async def test_argv_cwd_and_env_are_passed_unchanged(self, box: Sandbox) -> None:
        await box.fs.mkdir("a dir")
        script = 'printf "%s|" "$1" "$V" "${PWD##*/}"'
        completed = await box.subprocess.run(
            ["sh", "-c", script, "sh", "$(x) 'é\"\n"], cwd="a dir", env={"V": "a=b\nc"}
        )
        assert completed.stdout.decode() == "$(x) 'é\"\n|a=b\nc|a dir|"

    async def test_a_missing_interpreter_is_reported_as_such(self, box: Sandbox) -> None:
        await box.shell.run(r"printf '#!/bin/sh\r\n' >script; chmod +x script")
        with pytest.raises(NotFound, match="interpreter"):
            await box.subprocess.run(["./script"])

    async def test_large_binary_input_round_trips(self, box: Sandbox) -> None:
        data = bytes(range(256)) * 12_000
        assert (await box.subprocess.run(["cat"], input=data)).stdout == data

    async def test_input_that_is_not_read_does_not_block(self, box: Sandbox) -> None:
        argv = ["head", "-c", "3000000", "/dev/zero"]
        assert len((await box.subprocess.run(argv, input=bytes(4 << 20))).stdout) == 3_000_000

    async def test_a_program_that_cannot_start_raises(self, box: Sandbox) -> None:
        await box.fs.write_text("plain", "true")
        with pytest.raises(NotFound, match="no-such-program"):
            await box.subprocess.run(["no-such-program"])
        with pytest.raises(NotFound, match="nowhere"):
            await box.subprocess.spawn(["true"], cwd="nowhere")
        with pytest.raises(NoPermission):
            await box.subprocess.run(["./plain"])
        for argv in ([], "true", ["echo", "a\0b"], ["echo", "x" * (5 << 20)]):
            with pytest.raises(InvalidArgument):
                await box.subprocess.run(argv)

    async def test_long_output_keeps_its_head_and_tail(self, box: Sandbox) -> None:
        completed = await box.shell.run("echo first; head -c 20000000 /dev/zero; echo last")
        assert completed.stdout.startswith(b"first\n") and completed.stdout.endswith(b"last\n")
        assert len(completed.stdout) == 16 << 20
        assert (
            completed.truncated and len(completed.stdout) + completed.stdout_omitted == 20_000_011
        )

    async def test_a_spawned_program_streams_input_and_output(self, box: Sandbox) -> None:
        async with await box.subprocess.spawn(["cat"]) as process:
            await process.write(b"one\n")
            await _read_until(process, b"one\n")
            await process.write(b"two\n")
            await process.close_stdin()
            completed = await process.wait()
        assert (completed.exit_code, completed.stdout) == (0, b"two\n")

    async def test_unread_output_delays_neither_a_read_nor_a_kill(self, box: Sandbox) -> None:
        await box.fs.write_text("a", "a")
        async with await box.subprocess.spawn(["yes"]) as process:
            await _read_until(process, b"y\n")
            assert await box.fs.read_text("a") == "a"
            await process.kill()
            assert (await process.wait()).signal == signal.SIGKILL

    async def test_a_signal_can_be_handled(self, box: Sandbox) -> None:
        script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
        async with await box.subprocess.spawn(["sh", "-c", script]) as process:
            await _read_until(process, b"ready")
            await process.send_signal(signal.SIGTERM)
            assert (await process.wait()).exit_code == 9

    async def test_a_pty_can_be_resized_and_handles_ctrl_c(self, box: Sandbox) -> None:
        script = "stty size </dev/tty; read x; stty size; exec cat"
        async with await box.subprocess.spawn(["sh", "-c", script], pty=(30, 100)) as process:
            await _read_until(process, b"30 100")
            await process.resize(40, 120)
            await process.write(b"\n")
            await _read_until(process, b"40 120")
            await process.write(b"again\n")
            await _read_until(process, b"again\r\nagain")
            await process.write(b"\x03")
            assert (await process.wait()).signal == signal.SIGINT

    async def test_close_stdin_on_a_pty_sends_eof_after_a_partial_line(self, box: Sandbox) -> None:
        async with await box.subprocess.spawn(["cat"], pty=True, timeout=20) as process:
            await process.write(b"no newline")
            await process.close_stdin()
            assert (await process.wait()).exit_code == 0

    async def test_commands_run_concurrently(self, box: Sandbox) -> None:
        # Each command exits only after all have started.
        script = 'touch /tmp/$0.up; until [ "$(ls /tmp/*.up | wc -l)" = 12 ]; do sleep 0.1; done'
        results = []

        async def run_participant(index: int) -> None:
            completed = await box.subprocess.run(["sh", "-c", script, str(index)], timeout=30)
            results.append(completed.exit_code)

        async with anyio.create_task_group() as task_group:
            for index in range(12):
                task_group.start_soon(run_participant, index)
        assert results == [0] * 12


class ShellContract:
    async def test_a_command_line_is_parsed_as_by_a_plain_shell(self, box: Sandbox) -> None:
        command = "cat <<'END'\n$x != 'y' \\n\nEND\nprintf 'a\\377\\000b' # a comment"
        for shell in (box.shell, box.shell.session()):
            assert (await shell.run(command)).stdout == b"$x != 'y' \\n\na\xff\0b"

    async def test_a_command_may_be_longer_than_an_argument(self, box: Sandbox) -> None:
        completed = await box.shell.run(f"wc -c <<END\n{'x' * 300_000}\nEND")
        assert int(completed.stdout) == 300_001

    async def test_a_list_is_rejected_as_a_command_line(self, box: Sandbox) -> None:
        for shell in (box.shell, box.shell.session()):
            with pytest.raises(InvalidArgument, match=r"subprocess\.run"):
                await shell.run(["ls"])  # type: ignore[arg-type]

    async def test_a_descendant_that_inherits_stdout_keeps_running(self, box: Sandbox) -> None:
        for prefix in ("", "setsid"):
            completed = await box.shell.run(
                f"{prefix} tail -f /dev/null & echo $! >/tmp/pid; echo up"
            )
            assert (completed.stdout, completed.timed_out) == (b"up\n", False)
            await box.shell.run("sleep 9", timeout=0.1)
            assert await _is_process_alive(box, "/tmp/pid")

    async def test_a_timeout_keeps_the_output_and_kills_all_descendants(self, box: Sandbox) -> None:
        command = "seq 3; (trap '' TERM; setsid sleep 99 & echo $! >/tmp/pid) & sleep 99"
        completed = await box.shell.run(command, timeout=1)
        assert (completed.stdout, completed.timed_out, completed.exit_code) == (
            b"1\n2\n3\n",
            True,
            None,
        )
        assert not await _is_process_alive(box, "/tmp/pid")

    async def test_cancellation_kills_all_descendants(self, box: Sandbox) -> None:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(box.shell.run, "setsid sleep 99 & echo $! >/tmp/pid; sleep 99")
            await _wait_for_content(box, "/tmp/pid")
            task_group.cancel_scope.cancel()
        assert not await _is_process_alive(box, "/tmp/pid")

    async def test_a_prompt_does_not_hang(self, box: Sandbox) -> None:
        for command in ("read x", "cat /dev/tty"):
            completed = await box.shell.run(command, timeout=20)
            assert completed.exit_code and not completed.timed_out

    async def test_large_stderr_does_not_block_stdout(self, box: Sandbox) -> None:
        assert (await box.shell.run("seq 400000 >&2; echo end")).stdout == b"end\n"

    async def test_commands_and_file_calls_share_tmp_and_home(self, box: Sandbox) -> None:
        completed = await box.shell.run("f=$(mktemp); echo a >$f; echo b >~/b; echo $f; echo ~/b")
        assert [await box.fs.read_text(p) for p in completed.stdout.decode().split()] == [
            "a\n",
            "b\n",
        ]

    async def test_a_session_keeps_its_directory_and_variables(self, box: Sandbox) -> None:
        await box.fs.mkdir("sub dir")
        async with box.shell.session() as session:
            await session.run(
                "cd 'sub dir'; plain='a\n\"b$'; export EXPORTED=2; unset PAGER; umask 077"
            )
            completed = await session.run(
                'echo "${PWD##*/}|$plain|${PAGER-unset}"; sh -c \'echo "$plain|$EXPORTED"\'; umask'
            )
        assert (completed.stdout, completed.stderr) == (b'sub dir|a\n"b$|unset\n|2\n0077\n', b"")
        assert (await box.shell.run('echo "$EXPORTED"')).stdout == b"\n"

    async def test_a_bash_session_keeps_functions_and_arrays(self, box: Sandbox) -> None:
        session = box.shell.session()
        defined = await session.run('greet() { echo "hi ${names[1]}"; }; names=(a "b c")')
        if box.layout.shell.endswith("bash"):
            assert (await session.run("greet")).stdout == b"hi b c\n"
        else:
            assert defined.exit_code == 2

    async def test_a_session_behaves_like_a_single_shell(self, box: Sandbox) -> None:
        await box.fs.write_text("a/b/c", "")
        for setup, check in SESSION_STATE_CASES:
            session = box.shell.session()
            steps = [await session.run(command) for command in (setup, check)]
            single_shell = await box.shell.run(f"{setup}\n{check}")
            assert b"".join(step.stdout for step in steps) == single_shell.stdout, setup
            assert (steps[1].exit_code, steps[0].notes) == (single_shell.exit_code, ()), setup

    async def test_a_session_survives_exit_exec_and_errors(self, box: Sandbox) -> None:
        session = box.shell.session()
        steps = {"set -eu": 0, "false": 1, "kept=1; exit 7": 7, "echo 'open": 2, "exec true": 0}
        for command, exit_code in steps.items():
            assert (await session.run(command)).exit_code == exit_code
            assert (await session.run("echo ok")).stdout == b"ok\n"
        assert (await session.run("echo $kept")).stdout == b"1\n"

    async def test_a_session_reports_lost_state(self, box: Sandbox) -> None:
        session = box.shell.session()
        assert not (await session.run("x=1; trap 'echo bye' EXIT")).notes
        assert "state" in (await session.run("x=2; kill -9 $$")).notes[0]
        assert (await session.run("echo $x")).stdout == b"1\n"

    async def test_a_command_does_not_run_if_the_session_directory_was_removed(
        self, box: Sandbox
    ) -> None:
        session = box.shell.session()
        await session.run("mkdir gone; cd gone")
        await box.fs.remove("gone")
        with pytest.raises(NotFound, match="did not run"):
            await session.run("touch made")
        assert (await session.run("ls")).stdout == b""

    async def test_a_job_takes_input_and_can_be_killed(self, box: Sandbox) -> None:
        job = await box.shell.start("setsid sleep 99 & echo $! >/tmp/pid; cat >&2")
        await job.write(b"hello\n")
        await _read_job_until(job, b"hello\n")
        assert job.running
        await job.kill()
        assert (await job.wait()).signal == signal.SIGKILL
        assert not await _is_process_alive(box, "/tmp/pid")

    async def test_wait_for_exit_consumes_no_output(self, box: Sandbox) -> None:
        job = await box.shell.start("echo out")
        await job.wait_for_exit()
        assert not job.running
        assert (await job.read()).data == b"out\n"

    async def test_a_job_reports_live_descendants(self, box: Sandbox) -> None:
        assert not (await (await box.shell.start("true & wait")).wait()).notes
        assert "still running" in (await (await box.shell.start("sleep 99 &")).wait()).notes[0]

    async def test_an_unread_job_finishes_and_counts_omitted_bytes(self, box: Sandbox) -> None:
        completed = await (await box.shell.start("head -c 20000000 /dev/zero")).wait()
        assert (completed.exit_code, len(completed.stdout) + completed.stdout_omitted) == (
            0,
            20_000_000,
        )
        assert completed.truncated


class ShellToolsContract:
    async def test_bash_shows_both_streams_and_the_exit_code(self, box: Sandbox) -> None:
        await box.tools.call("bash", {"command": "word=out"})
        result = await box.tools.call("bash", {"command": "echo $word; echo err >&2; exit 2"})
        assert (result.text, result.is_error) == ("out\n[stderr]\nerr\n[exit code 2]", True)

    async def test_long_output_shows_head_tail_and_the_path_of_the_full_output(
        self, box: Sandbox
    ) -> None:
        command = "head -c 3000000 /dev/zero | tr '\\0' x; echo FAILED; exit 2"
        text = (await box.tools.call("bash", {"command": command})).text
        assert len(text) <= 30_000 and text.endswith("xFAILED\n[exit code 2]")
        match = re.search(r"of 3,000,007 bytes omitted; all of it is in (\S+)]", text)
        assert match and (await box.fs.stat(match[1])).size == 3_000_007

    async def test_a_timeout_suggests_background(self, box: Sandbox) -> None:
        result = await box.tools.call("bash", {"command": "sleep 99", "timeout": 0.2})
        assert result.is_error and "timed out" in result.text and "background" in result.text

    async def test_the_job_tools_work_together(self, box: Sandbox) -> None:
        async def call_tool(name: str, **arguments: object) -> str:
            return (await box.tools.call(name, arguments)).text

        assert "job 1" in await call_tool("bash", command="cat", background=True)
        await call_tool("job_input", job_id=1, text="hi\n")
        assert await call_tool("job_output", job_id=1, wait=20) == "hi\n[still running]"
        assert await call_tool("job_list") == "1\trunning\tcat"
        assert "SIGKILL" in await call_tool("job_kill", job_id=1)
        assert "job_list" in await call_tool("job_output", job_id=2)

    async def test_job_output_does_not_split_a_utf8_sequence(self, box: Sandbox) -> None:
        command = r"printf 'a\303'; read x; printf '\251'; read x"
        await box.tools.call("bash", {"command": command, "background": True})
        for expected in ("a", "é"):
            result = await box.tools.call("job_output", {"job_id": 1, "wait": 20})
            assert result.text == f"{expected}\n[still running]"
            await box.tools.call("job_input", {"job_id": 1, "text": "\n"})

    async def test_job_input_reports_undeliverable_input(
        self, box: Sandbox, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        async def send_input(**arguments: object) -> str:
            return (await box.tools.call("job_input", {"job_id": 1, **arguments})).text

        await box.tools.call("bash", {"command": "sleep 99", "background": True})
        with monkeypatch.context() as patch:
            patch.setattr("seamkit.consumers.tools.shell.INPUT_TIMEOUT", 0.1)
            assert "not reading" in await send_input(text="x" * (20 << 20))
        await send_input(close=True)
        assert "stdin was closed" in await send_input(text="x")

    async def test_saved_output_paths_are_not_reused(self, box: Sandbox) -> None:
        paths = []
        for _ in range(17):
            result = await box.tools.call("bash", {"command": "seq 9000"})
            paths += re.findall(r"is in (\S+)]", result.text)
        assert [await box.fs.exists(path) for path in paths] == [False] + [True] * 16

    async def test_invalid_arguments_run_no_command(self, box: Sandbox) -> None:
        for arguments in ({"command": "touch a", "timeout": "soon"}, {"cmd": "touch a"}, "{"):
            result = await box.tools.call("bash", arguments)
            assert result.is_error and "It takes command, timeout, background" in result.text
        assert "Did you mean bash?" in (await box.tools.call("bsh")).text
        assert not await box.fs.exists("a")

import json
import os
import select
import signal
import subprocess
import termios
from contextlib import contextmanager

import pytest

from tests.support.sandbox_processes import SleepCommand
from tests.support.waiting import wait_until_sync
from tests.targets import TARGETS


class TestOnEveryProvider:
    @pytest.fixture(params=["local", "docker", "ssh"])
    def provider(self, request):
        return request.getfixturevalue(TARGETS[request.param])

    def test_streams_status_and_files_pass_through(self, run_cli, workspace):
        data = bytes(range(256)) * 8000
        result = run_cli("exec", "--", "sh", "-c", "tee copy; echo err >&2; exit 7", input=data)
        assert (result.returncode, result.stderr) == (7, b"err\n")
        assert result.stdout == data == (workspace / "copy").read_bytes()

    def test_doctor_finds_the_defaults_enforced(self, run_cli, provider):
        findings = json.loads(run_cli("doctor", "--json").stdout)["providers"][provider["type"]]
        enforced = {row["check"] for row in findings if row["status"] == "enforced"}
        assert enforced == {"files", "masks", "network", "processes"}


def test_stdin_may_be_a_file(run_cli, tmp_path):
    (tmp_path / "in").write_text("text")
    with open(tmp_path / "in") as file:
        assert run_cli("exec", "cat", "-", stdin=file).stdout == b"text"


def test_stdin_may_be_closed(build_argv):
    result = subprocess.run(
        ["sh", "-c", '"$@" <&-', "sh", *build_argv("exec", "cat")], capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_stdout_may_be_closed(build_argv):
    result = subprocess.run(
        ["sh", "-c", '"$@" <&- >&-', "sh", *build_argv("mcp")], capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_call_treats_a_closed_stdin_as_empty(build_argv, run_cli):
    closed = ["sh", "-c", '"$@" <&-', "sh", *build_argv("call", "read", "-")]
    result, empty = subprocess.run(closed, capture_output=True), run_cli("call", "read", "-")
    assert (result.returncode, result.stdout, result.stderr) == (1, empty.stdout, b"")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["no-such-program"], 127, b"no-such-program"),
        (["--timeout", "0.1", "sleep", "30"], 124, b"timed out"),
        (["--set", "policy.deny.commands=[rm]", "rm", "x"], 126, b"deny.commands rm"),
        (["--set", "policy.ask.commands=[rm]", "rm", "x"], 126, b"approval"),
        (["--set", "provider={type: docker}", "touch", "x"], 125, b"ocker"),
        (["--set", "polcy.x=1", "true"], 2, b"Did you mean policy?"),
    ],
)
def test_a_failure_is_one_line_and_its_own_exit_code(run_cli, workspace, arguments, code, message):
    result = run_cli("exec", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (code, b"", 1)
    assert message in result.stderr
    assert not list(workspace.iterdir())


def test_the_policy_timeout_is_reported_if_it_is_shorter(run_cli):
    result = run_cli(
        "exec", "--timeout", "500", "--set", "policy.limits.timeout=0.1", "sleep", "30"
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        124,
        b"seamkit: timed out after 0.1 s",
    )


def test_text_that_the_locale_cannot_encode_is_escaped(run_cli, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    assert rb"\u20ac" in run_cli("config", "--set", r'env.set.A="\u20ac"').stdout


def test_a_failure_that_a_rule_caused_names_it(run_cli, workspace):
    (workspace / ".env").write_text("canary")
    result = run_cli("exec", "cat", ".env")
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"env-files" in result.stderr


@contextmanager
def start_process(arguments, **streams):
    with subprocess.Popen(arguments, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("to_group", [False, True])
def test_signals_reach_the_program(build_argv, to_group):
    script = "trap 'exit 9' INT; echo ready; while :; do sleep 0.05; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_process(build_argv("exec", "sh", "-c", script), process_group=0, **pipes) as process:
        assert process.stdout.readline() == b"ready\n"
        (os.killpg if to_group else os.kill)(process.pid, signal.SIGINT)
        assert process.wait(20) == 9


@pytest.mark.parametrize("provider", ["command"], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("name", ["exec", "call"])
def test_repeated_signals_do_not_interrupt_the_final_sync(build_argv, workspace, name, number):
    sleep_command = SleepCommand()
    line = f"touch $(seq 100); {sleep_command.command}"
    arguments = {"exec": ("bash", "-c", line), "call": ("bash", json.dumps({"command": line}))}[
        name
    ]
    with start_process(build_argv(name, *arguments), stdin=subprocess.DEVNULL) as process:
        wait_until_sync(sleep_command.is_running)
        wait_until_sync(lambda: process.send_signal(number) or process.poll() is not None, 60)
    assert len(list(workspace.iterdir())) == 100


def test_a_closed_stdout_pipe_exits_with_141_and_no_message(build_argv):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with start_process(build_argv("exec", "yes"), **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(20), process.stderr.read()) == (141, b"")


@pytest.fixture
def terminal():
    descriptors = os.openpty()
    termios.tcsetwinsize(descriptors[0], (30, 100))
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)


def start_on_terminal(arguments, terminal):
    return start_process(arguments, preexec_fn=lambda: os.login_tty(terminal[1]))


def wait_for_output(terminal, text):
    output = b""
    while text not in output:
        assert select.select([terminal[0]], [], [], 20)[0], output
        output += os.read(terminal[0], 4096)


def test_a_terminal_is_forwarded_resized_and_restored(build_argv, terminal):
    mode = termios.tcgetattr(terminal[0])
    script = "trap 'stty size' WINCH; trap 'exit 5' INT; stty size; while :; do sleep 0.05; done"
    with start_on_terminal(build_argv("exec", "sh", "-c", script), terminal) as process:
        wait_for_output(terminal, b"30 100")
        termios.tcsetwinsize(terminal[0], (40, 120))
        wait_for_output(terminal, b"40 120")
        os.write(terminal[0], b"\x03")
        assert process.wait(20) == 5
    assert termios.tcgetattr(terminal[0]) == mode


@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 126), (b"\x03", 130)])
def test_an_ask_rule_prompts_on_the_terminal(build_argv, terminal, workspace, answer, code):
    arguments = build_argv("exec", "--set", "policy.ask.commands=[touch]", "touch", "made")
    with start_on_terminal(arguments, terminal) as process:
        wait_for_output(terminal, b"[N]o: ")
        os.write(terminal[0], answer)
        assert process.wait(20) == code
    assert (workspace / "made").exists() == (code == 0)

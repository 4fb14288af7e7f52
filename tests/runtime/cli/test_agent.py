import json
import signal
import subprocess

import pytest

from tests.support.model_server import ModelServer
from tests.support.waiting import wait_until_sync

WRITE_CALL = {"tool": "write", "arguments": {"path": "made.txt", "content": "new\n"}}


def scripted_route(*replies):
    return "--set", f"llm.default={json.dumps({'type': 'scripted', 'replies': replies})}"


def test_a_session_prints_its_calls_and_can_be_replayed_forked_and_reported(run_cli, workspace):
    (workspace / ".env").write_text("KEY=1\n")
    read_call = {"tool": "read", "arguments": {"path": ".env"}}
    replies = scripted_route(read_call, "Done\x1b[2J.", WRITE_CALL, "Made.")
    result = run_cli("agent", *replies, "--verify", "test -e made.txt", "Make it.")
    assert (result.returncode, result.stdout) == (0, b"Done\\x1b[2J.\nMade.\n")
    for expected in (
        b"> read .env",
        b"env-files",
        b"verify failed",
        b"> write made.txt",
        b"verified",
    ):
        assert expected in result.stderr
    assert b"+new" in run_cli("log", "--html").stdout

    (workspace / "made.txt").unlink()
    replayed = json.loads(run_cli("agent", "--replay", "last", "--json").stdout)
    assert (replayed["status"], (workspace / "made.txt").exists()) == ("verified", True)

    forked = run_cli(
        "agent", *scripted_route("Other."), "--fork", replayed["log"], "--at", "1", "--json"
    )
    assert json.loads(forked.stdout)["steps"] == 2


def test_a_failing_verify_command_exits_with_1(run_cli):
    result = run_cli(
        "agent", *scripted_route("Done."), "--verify", "false", "--max-steps", "1", "Try."
    )
    assert (result.returncode, b"limit" in result.stderr) == (1, True)


def test_ctrl_c_leaves_a_log_that_resumes_in_the_same_workspace(
    build_argv, run_cli, workspace, tmp_path
):
    slow_call = {
        "tool": "bash",
        "arguments": {"command": "echo once >> calls; touch started; sleep 60"},
    }
    with subprocess.Popen(
        build_argv("agent", *scripted_route(slow_call), "Wait."), stderr=subprocess.PIPE
    ) as agent:
        wait_until_sync(lambda: (workspace / "started").exists() or agent.poll() is not None, 60)
        agent.send_signal(signal.SIGINT)
        session = agent.stderr.read().split(b"--resume ")[1].strip()
    assert agent.returncode == 130

    (other := tmp_path / "other").mkdir()
    mismatched = run_cli(
        "agent", *scripted_route(), "--set", f"workspace={other}", "--resume", session
    )
    assert (mismatched.returncode, b"--fork" in mismatched.stderr) == (2, True)
    resumed = run_cli("agent", *scripted_route("Done."), "--resume", session)
    assert (resumed.returncode, b"Outcome unknown" in resumed.stderr) == (0, True)
    assert (workspace / "calls").read_text() == "once\n"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ((), b"Pass a TASK"),
        (("task",), b"llm.default: no such route"),
        (("--verify", " ", "task"), b"verify command is blank"),
        (("--resume", "nothing"), b"no session log"),
    ],
)
def test_a_usage_error_is_reported_and_creates_no_session(
    run_cli, state_directory, arguments, expected_message
):
    result = run_cli("agent", *arguments)
    assert (result.returncode, expected_message in result.stderr) == (2, True)
    assert not (state_directory / "sessions").exists()


def test_ctrl_c_in_the_middle_of_a_streamed_reply_resumes_with_the_same_request(
    build_argv, run_cli
):
    with ModelServer("openai") as server:
        server.queue_reply("Thinking", finish=None, ending="stall")
        server.queue_reply("Done.")
        route = "--set", f"llm.default={{type: openai, model: m, base_url: '{server.url}'}}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(build_argv("agent", *route, "Think."), **pipes) as agent:
            assert agent.stdout.read(8) == b"Thinking"
            agent.send_signal(signal.SIGINT)
            assert b"Traceback" not in agent.stderr.read()
        assert run_cli("agent", *route, "--resume", "last").stdout == b"Done.\n"
    first, second = (body["messages"] for body in server.bodies)
    assert second[:-1] == first


def test_the_agent_continues_while_stdout_is_blocked(build_argv, workspace):
    replies = scripted_route(WRITE_CALL | {"text": "x" * 100_000}, "Done.")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(build_argv("agent", *replies, "Make it."), **pipes) as agent:
        wait_until_sync((workspace / "made.txt").exists, 30)
        assert agent.stdout.read() == b"x" * 100_000 + b"\nDone.\n"


def test_a_report_never_overwrites_its_log_and_an_invalid_entry_is_reported(run_cli, tmp_path):
    (log := tmp_path / "run.jsonl").write_text(
        text := '{"type": "session", "version": 1, "time": 0}\n'
    )
    assert run_cli("log", "--html", log, "-o", log).returncode == 2
    assert log.read_text() == text
    log.write_text(text + '{"type": "call"}\n')
    assert b"the log has a bad entry" in run_cli("log", "--html", log).stderr
    log.write_text(text + '{"type": "setup"}\n')
    assert b"bad setup entry" in run_cli("agent", *scripted_route(), "--resume", log).stderr

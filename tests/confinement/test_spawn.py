"""Both ways of starting a session leader: `posix_spawn`, and `fork` for glibc before 2.26."""

import errno
import os
import signal
import sys

import pytest

from seamkit.providers.worker.operations.commands import spawn
from seamkit.providers.worker.operations.commands.spawn import Redirections, spawn_session_leader

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture(params=["posix_spawn", "fork"], autouse=True)
def spawn_method(request, monkeypatch):
    if request.param == "fork":
        monkeypatch.setattr(spawn, "_get_spawn_attributes", lambda: None)
    else:
        monkeypatch.delattr(os, "fork")


def run_program(*argv, env=None, terminal_path=None):
    """Return the pid and the stdout of a program that must succeed."""
    reader, writer = os.pipe()
    redirections = Redirections()
    redirections.terminal_path = terminal_path
    redirections.duplicates.append((writer, 1))
    with open(reader, "rb") as stdout:
        with open(writer, "wb"):
            pid = spawn_session_leader(argv[0], list(argv), env or {}, redirections)
        output = stdout.read()
    assert os.waitpid(pid, 0)[1] == 0
    return pid, output


def test_the_child_leads_a_session_with_the_given_controlling_terminal():
    master_fd, terminal_fd = os.openpty()
    with open(master_fd, "rb"), open(terminal_fd, "rb"):
        program = "import os; print(os.getsid(0), os.tcgetpgrp(os.open('/dev/tty', 0)))"
        terminal_path = os.ttyname(terminal_fd)
        pid, output = run_program(sys.executable, "-Sc", program, terminal_path=terminal_path)
    assert output.split() == [b"%d" % pid] * 2


def test_the_child_inherits_no_ignored_or_blocked_signal():
    previous_handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    try:
        _, output = run_program("/bin/cat", "/proc/self/status")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        signal.signal(signal.SIGUSR1, previous_handler)
    fields = dict(line.split(b":\t", 1) for line in output.splitlines())
    standard_signals = (1 << 31) - 1
    assert int(fields[b"SigIgn"], 16) & standard_signals == int(fields[b"SigBlk"], 16) == 0


def test_empty_and_undecodable_strings_are_passed_unchanged():
    assert run_program("/usr/bin/printf", "%s|", "", "\udcff")[1] == b"|\xff|"
    assert run_program("/usr/bin/env", env={"A": "", "B": "\udcff"})[1] == b"A=\nB=\xff\n"
    assert run_program("/usr/bin/env")[1] == b""


def test_a_nul_character_does_not_truncate_a_string():
    with pytest.raises((ValueError, OSError), match=r"NUL|Invalid argument"):
        run_program("/usr/bin/env", env={"A": "a\0B=b"})


@pytest.mark.parametrize(
    ("mode", "expected_errno"),
    [(None, errno.ENOENT), (0o644, errno.EACCES), (0o755, errno.ENOEXEC)],
    ids=["missing", "not executable", "no shebang"],
)
def test_an_exec_failure_raises_its_errno(tmp_path, mode, expected_errno):
    path = tmp_path / "program"
    if mode:
        path.write_text("true\n")
        path.chmod(mode)
    with pytest.raises(OSError) as raised:
        run_program(str(path))
    assert (raised.value.errno, raised.value.filename) == (expected_errno, str(path))

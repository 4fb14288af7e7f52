import errno
import os
import resource
import signal
import subprocess
import sys

import pytest

from seamkit.providers.portable.fs.atomic import AtomicWriter, write_file

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(params=["unnamed", "named", "no /proc"])
def file(request, tmp_path, monkeypatch):
    def raise_not_found(*_, **__):
        raise FileNotFoundError

    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no /proc":
        monkeypatch.setattr(os, "link", raise_not_found)
    (tmp_path / "f").write_bytes(b"old")
    return tmp_path / "f"


def run_in_child(function):
    """Run `function` in a child process. Return its exit code, which is the errno of an OSError."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    exit_code = 255
    try:
        function()
        exit_code = 0
    except OSError as error:
        exit_code = error.errno
    finally:
        os._exit(exit_code)


def test_a_reader_keeps_the_old_content(file):
    file.chmod(0o640)
    with file.open("rb") as reader:
        write_file(str(file), [b"n", b"ew"])
        assert (reader.read(), file.read_bytes()) == (b"old", b"new")
    assert (os.listdir(file.parent), file.stat().st_mode & 0o777) == (["f"], 0o640)


def test_an_uncommitted_write_leaves_no_temporary_file(file):
    with AtomicWriter(str(file)) as writer:
        writer.write(b"new")
    assert (os.listdir(file.parent), file.read_bytes()) == (["f"], b"old")


@requires_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_write_leaves_no_temporary_file(tmp_path):
    def write_and_kill():
        with AtomicWriter(str(tmp_path / "f")) as writer:
            writer.write(b"new")
            os.kill(os.getpid(), signal.SIGKILL)

    assert run_in_child(write_and_kill) == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_in_place_write_that_runs_out_of_space_keeps_the_old_content(tmp_path):
    def write_past_size_limit():
        with AtomicWriter(str(tmp_path / "f")) as writer:
            writer.write(b"x" * 10_000)
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
            writer.commit()

    (tmp_path / "f").write_bytes(b"old")
    os.link(tmp_path / "f", tmp_path / "g")
    assert run_in_child(write_past_size_limit) == errno.EFBIG
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old", b"old"]


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to make another user's file")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("uid", [0, 4321])
def test_the_owner_is_kept(file, uid):
    def write_as_user():
        os.chdir(file.parent)
        os.setuid(uid)
        write_file("./f", [b"new"])

    os.chown(file, 1234, 1234)
    file.chmod(0o666)
    file.parent.chmod(0o777)
    assert run_in_child(write_as_user) == 0
    assert (file.read_bytes(), file.stat().st_uid, os.listdir(file.parent)) == (b"new", 1234, ["f"])


@requires_linux
def test_extended_attributes_are_kept(file):
    try:
        os.setxattr(file, "user.note", b"kept")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    write_file(str(file), [b"new"])
    assert os.getxattr(file, "user.note") == b"kept"


@requires_linux
def test_a_running_program_can_be_replaced(tmp_path):
    program = tmp_path / "cat"
    with open("/bin/cat", "rb") as original:
        write_file(str(program), [original.read()], 0o755)
    with subprocess.Popen([program], stdin=subprocess.PIPE):
        write_file(str(program), [b"new"])
    assert (program.read_bytes(), program.stat().st_mode & 0o777) == (b"new", 0o755)

"""The worker's standard library is outside every grant, and the library imports modules late."""

import marshal
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import pytest

import seamkit
from seamkit.providers.client import bootstrap
from seamkit.providers.client.compartment import get_workspace_compartment
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.protocol.base import Empty, Operation
from seamkit.providers.worker import standard_library
from seamkit.testing import ProviderContract

LATE_IMPORTS = """
import contextlib, sys
from seamkit.providers.portable.protocol.base import Empty, Operation
from seamkit.providers.worker.calls import handles

def import_modules(call, request):
    try:
        open(sys.modules["socket"].__file__)
    except OSError:
        pass
    else:
        raise RuntimeError("the standard library is readable")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.nullcontext())
    import email.mime.text, traceback, unicodedata
    call.reply_data = unicodedata.lookup("HIRAGANA LETTER A").encode("shift_jis")
    return Empty()

handles(Operation("import_inline", Empty, Empty))(import_modules)
handles(Operation("import_in_executor", Empty, Empty, in_executor=True))(import_modules)
"""


@pytest.fixture(scope="module")
def private_python(tmp_path_factory):
    """Return a copy of this interpreter, in a directory that is not on PATH."""
    prefix = tmp_path_factory.mktemp("private-python")
    library = Path(sysconfig.get_path("stdlib"))
    copied_library = prefix / library.relative_to(sys.base_prefix)
    ignored = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(library, copied_library, ignore=ignored)
    for shared_library in library.parent.glob("*.so*"):  # The binary may find them by $ORIGIN.
        (copied_library.parent / shared_library.name).symlink_to(shared_library)
    (prefix / "bin").mkdir()
    return shutil.copy(os.path.realpath(sys.executable), prefix / "bin/python3")


@pytest.fixture
def provider(private_python):
    return {"type": "command", "argv": ["env", "PATH=/usr/bin:/bin"], "python": str(private_python)}


async def test_commands_cannot_read_the_standard_library(box, private_python):
    program = "import socket; print(socket.__file__, end='')"
    module_path = subprocess.check_output([private_python, "-I", "-S", "-c", program], text=True)
    assert Path(module_path).is_relative_to(private_python.parents[1])
    result = await box.subprocess.run(["cat", module_path])
    assert (result.exit_code, result.stdout) == (1, b"")


@pytest.mark.parametrize("operation_name", ["import_inline", "import_in_executor"])
@pytest.mark.parametrize("is_in_workspace", [False, True])
async def test_a_confined_worker_imports_modules_codecs_and_extensions(
    provider, private_python, tmp_path, monkeypatch, operation_name, is_in_workspace
):
    modules = marshal.loads(bootstrap.build_bytecode_bundle())
    modules["seamkit.providers.worker.late_imports"] = False, LATE_IMPORTS.encode()
    monkeypatch.setattr(bootstrap, "build_bytecode_bundle", lambda: marshal.dumps(modules))
    launch = seamkit.Launch(os.urandom(8).hex(), bootstrap.get_python_arguments(), tmp_path)
    if is_in_workspace:  # The local copy, which is empty, covers the installation.
        monkeypatch.setattr(sys, "executable", str(private_python))
        provider, launch = {"type": "local"}, replace(launch, workspace=private_python.parents[1])
    worker_client = WorkerClient(seamkit.load_config({"provider": provider}).provider, launch)
    async with aclosing(worker_client):
        await worker_client.open()
        compartment = get_workspace_compartment(worker_client)
        reply = await compartment.call(Operation(operation_name, Empty, Empty), Empty())
    assert reply.data == "\N{HIRAGANA LETTER A}".encode("shift_jis")


class TestWithAnUnreadableInterpreter(ProviderContract):
    pass


@pytest.mark.parametrize(
    ("relative_path", "is_served"),
    [
        ("library/module.py", True),
        ("canary.py", False),
        ("library/../canary.py", False),
        ("library/symlink.py", False),
        ("library/data.txt", False),
        ("library/site-packages/module.py", False),
        ("library/fifo.py", False),
        ("library/missing.py", False),
        ("library/nul\0.py", False),
    ],
)
def test_the_supervisor_serves_only_library_modules(
    tmp_path, monkeypatch, relative_path, is_served
):
    (tmp_path / "library/site-packages").mkdir(parents=True)
    for path in ("canary.py", "library/module.py", "library/data.txt"):
        (tmp_path / path).write_text("content")
    (tmp_path / "library/site-packages/module.py").write_text("content")
    (tmp_path / "library/symlink.py").symlink_to(tmp_path / "canary.py")
    os.mkfifo(tmp_path / "library/fifo.py")
    server = standard_library.LibraryServer()
    local_end, remote_end = socket.socketpair()
    with server.socket, server.client_socket, local_end, monkeypatch.context() as patch:
        with remote_end:
            request = f"{tmp_path}/{relative_path}".encode()
            socket.send_fds(server.client_socket, [request], [remote_end.fileno()])
        patch.setattr(sys, "path", [str(tmp_path / "library")])
        server.handle_request()
        reply = local_end.recv(1024)
    assert reply.endswith(b"content") if is_served else reply == b""

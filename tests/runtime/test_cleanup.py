"""A sandbox leaves no unrequested file in the workspace or the home directory."""

import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest

import seamkit

WHEEL = "sample-1-py3-none-any.whl"


@pytest.fixture
def home(tmp_path, monkeypatch):
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    return path


@pytest.fixture
def provider(request):
    return request.getfixturevalue(f"{request.param}_provider")


@pytest.mark.parametrize("provider", ["local", "toolchain"], indirect=True)
async def test_a_local_wheel_installs_into_a_venv(config, workspace, home):
    with zipfile.ZipFile(workspace / WHEEL, "w") as wheel:
        wheel.writestr("sample.py", "print('installed')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: sample\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"sample-1.dist-info/{name}", text)
    async with seamkit.open(config) as box:
        install = f"python3 -m venv v && v/bin/pip install -q --no-index {WHEEL}"
        result = await box.shell.run(f"{install} && v/bin/python -m sample")
    assert result.stdout == b"installed\n", result.stderr
    assert not list(home.iterdir())


@pytest.mark.parametrize("provider", ["toolchain"], indirect=True)
async def test_a_local_tarball_installs_with_npm(config, workspace):
    with tarfile.open(workspace / "sample.tgz", "w:gz") as archive:
        content = json.dumps({"name": "sample", "version": "1.0.0"}).encode()
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    async with seamkit.open(config) as box:
        result = await box.shell.run("npm install --offline ./sample.tgz")
    assert (workspace / "node_modules/sample/package.json").exists(), result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("provider", ["local", "docker"], indirect=True)
def test_a_terminated_client_leaves_no_file_or_process(config, workspace, home, signal_number):
    policy = {"deny": {"read": ["absent/key", "~/.ssh"], "write": ["absent.lock"]}}
    config["provider"] = config["provider"] | {"mount": True}  # A copy has no FIFO.
    (workspace.parent / "config.json").write_text(json.dumps({**config, "policy": policy}))
    os.mkfifo(workspace / "alive")
    fifo_fd = os.open(workspace / "alive", os.O_RDONLY | os.O_NONBLOCK)
    argv = [sys.executable, "-m", "seamkit", "exec", "-c", workspace.parent / "config.json", "--"]
    argv += ["sh", "-c", "exec 3>alive; setsid sleep 99 & echo up; exec sleep 99"]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"up\n"
        assert (os.listdir(workspace), os.listdir(home)) == (["alive"], [])
        client.send_signal(signal_number)
    start_time = time.monotonic()
    os.set_blocking(fifo_fd, True)
    with open(fifo_fd, "rb") as pipe:
        pipe.read()  # Returns at EOF, when the last process has closed the FIFO.
    assert time.monotonic() - start_time < 60
    assert (os.listdir(workspace), os.listdir(home)) == (["alive"], [])

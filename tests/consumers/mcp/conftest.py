import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.support.sample_project import create_project


@pytest.fixture
def provider(request):
    return request.getfixturevalue(f"{getattr(request, 'param', 'local')}_provider")


@pytest.fixture(params=["auto", "legacy"], ids=["2026", "2025"])
def mode(request):
    """The SDK client's version negotiation mode, which selects the protocol version."""
    return request.param


@pytest.fixture
def config(config, workspace):
    create_project(workspace)
    return config | {"policy": {"ask": {"commands": ["tee"]}}}


@pytest.fixture
def argv(config, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps(config))
    return [sys.executable, "-m", "seamkit", "mcp", "-c", str(config_path)]


@pytest.fixture
def spawn_process():
    """A function that starts a process with pipes. The process is terminated after the test."""

    def spawn_process(argv):
        process = stack.enter_context(
            subprocess.Popen(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True)
        )
        stack.callback(process.terminate)
        return process

    with ExitStack() as stack:
        yield spawn_process


@pytest.fixture
def http_server(spawn_process, argv, monkeypatch):
    """A `seamkit mcp --http` process, with the attributes `url`, `token` and `token_file`."""
    monkeypatch.delenv("SEAMKIT_MCP_TOKEN", raising=False)
    process = spawn_process([*argv, "--http", "0"])
    process.url = process.stdout.readline().removeprefix("URL: ").strip()
    assert process.url, process.stderr.read()
    process.token_file = Path(process.stdout.readline().removeprefix("Token in: ").strip())
    process.token = process.token_file.read_text()
    return process

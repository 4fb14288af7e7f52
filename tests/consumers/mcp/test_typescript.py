"""Interoperability with a second implementation of the protocol, the TypeScript SDK."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.sample_project import PNG_BASE64, TOOL_CALLS, assert_expected_results
from tests.support.sandbox_processes import SleepCommand
from tests.support.waiting import wait_until_sync
from tests.targets.node import install_npm_packages


@pytest.fixture(scope="session")
def client_argv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("typescript")
    for name in ("package.json", "client.mjs"):
        shutil.copy(Path(__file__).with_name(name), directory)
    install_npm_packages(directory)
    return ["node", directory / "client.mjs"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_typescript_client_lists_and_calls_the_tools(
    client_argv, request, transport, mode, argv, workspace
):
    job = {"mode": mode, "calls": [*TOOL_CALLS, ("bash", {"command": "echo x | tee -a log"})]}
    if transport == "http":
        http_server = request.getfixturevalue("http_server")
        job |= {"url": http_server.url, "token": http_server.token}
    completed = subprocess.run(
        client_argv,
        input=json.dumps(job | {"argv": argv}),
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    output = json.loads(completed.stdout)
    assert output["version"] == {"auto": "2026-07-28", "legacy": "2025-11-25"}[mode]
    assert {"read", "edit", "bash"} <= {tool["name"] for tool in output["tools"]}
    assert_expected_results(
        [result["content"][0]["text"] for result in output["results"][:-1]], workspace
    )
    assert output["results"][-2]["content"][-1]["data"] == PNG_BASE64
    assert len(output["questions"]) == 1
    assert (workspace / "log").read_text() == "x\n"


def iterate_server_pids(argv):
    # Not glob, which raises if a process exits during the scan.
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if argv[-1].encode() in Path("/proc", pid, "cmdline").read_bytes():
                yield pid


@pytest.mark.parametrize("provider", ["local", "docker"], indirect=True)
def test_the_sandbox_closes_when_its_client_is_killed_during_a_call(
    client_argv, spawn_process, argv, provider, state_directory, request
):
    def list_containers():
        """Return the containers that mount a socket directory from this test's state directory."""
        all_containers = request.getfixturevalue("docker_api").containers(all=True)
        return [
            container
            for container in all_containers
            if str(state_directory) in str(container["Mounts"])
        ]

    process, sleep_command = spawn_process(client_argv), SleepCommand()
    job = {"mode": "legacy", "argv": argv, "calls": [("bash", {"command": sleep_command.command})]}
    with process.stdin:
        json.dump(job, process.stdin)
    wait_until_sync(sleep_command.is_running)
    assert any(iterate_server_pids(argv))
    assert provider["type"] == "local" or list_containers()
    process.kill()
    wait_until_sync(lambda: not any(iterate_server_pids(argv)))
    assert sleep_command.has_exited()
    assert process.stderr.read() == ""
    if provider["type"] == "docker":
        wait_until_sync(lambda: not list_containers())

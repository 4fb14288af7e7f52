import http.client
import json
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from tests.support.sandbox_processes import SleepCommand
from tests.support.waiting import wait_until, wait_until_sync

INITIALIZE_PARAMS = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def encode_message(method, params=None, **fields):
    return json.dumps({"jsonrpc": "2.0", "method": method, "params": params or {}, **fields})


def send_message(process, *args, **fields):
    print(encode_message(*args, **fields), file=process.stdin, flush=True)


def initialize_session(process):
    send_message(process, "initialize", INITIALIZE_PARAMS, id=0)
    assert "result" in json.loads(process.stdout.readline())
    send_message(process, "notifications/initialized")
    return process


def send_tool_call(process, name, **arguments):
    send_message(process, "tools/call", {"name": name, "arguments": arguments}, id=name)


def post_initialize(url, **headers):
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc)
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    try:
        connection.request(
            "POST", address.path, encode_message("initialize", INITIALIZE_PARAMS, id=0), headers
        )
        with connection.getresponse() as response:
            return response.status
    finally:
        connection.close()


@pytest.mark.parametrize("provider", ["local", "docker"], indirect=True)
def test_a_signal_closes_the_sandbox_during_a_call(spawn_process, argv):
    process, sleep_command = initialize_session(spawn_process(argv)), SleepCommand()
    send_tool_call(process, "bash", command=sleep_command.command)
    wait_until_sync(sleep_command.is_running)
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM
    assert sleep_command.has_exited()
    assert process.stderr.read() == ""


def test_stdio_accepts_large_messages_and_continues_after_invalid_ones(
    spawn_process, argv, workspace
):
    process, content = initialize_session(spawn_process(argv)), "é\u2028 line\n" * 200_000
    print("not JSON", file=process.stdin)
    send_tool_call(process, "write", path="big", content=content)
    while (reply := json.loads(process.stdout.readline())).get("id") != "write":
        pass
    assert not reply["result"]["isError"]
    assert (workspace / "big").read_text() == content
    process.stdin.close()
    assert process.wait(30) == 0


def test_stdio_rejects_a_request_that_is_not_utf8(spawn_process, argv, workspace):
    process = initialize_session(spawn_process(argv))
    request = encode_message(
        "tools/call", {"name": "write", "arguments": {"path": "a", "content": "?"}}, id=1
    )
    process.stdin.buffer.write(request.encode().replace(b"?", b"\xe9") + b"\n")
    process.stdin.flush()
    reply = json.loads(process.stdout.readline())
    assert (reply["id"], "error" in reply) == (1, True)
    assert not (workspace / "a").exists()


def test_stdio_rejects_a_message_over_the_size_limit(argv):
    completed = subprocess.run(argv, input=b"x" * (33 << 20), capture_output=True, timeout=60)
    assert completed.returncode == 2
    assert b"over 32 MiB" in completed.stderr


def test_plugin_stdout_is_redirected_to_stderr(spawn_process, argv):
    plugins = [{"use": str(Path(__file__).with_name("sample_plugin")), "trusted": True}]
    process = initialize_session(spawn_process([*argv, "--set", f"plugins={json.dumps(plugins)}"]))
    send_tool_call(process, "print_message")
    assert json.loads(process.stdout.readline())["id"] == "print_message"
    process.stdin.close()
    assert (process.stdout.read(), process.stderr.read()) == ("", "loading\nprinting\n")


def test_an_invalid_config_is_reported_only_on_stderr(argv):
    completed = subprocess.run(
        [*argv, "--set", "workspace=/no/such/directory"], input="", capture_output=True, text=True
    )
    assert (completed.returncode, completed.stdout) == (2, "")
    assert "is not a directory" in completed.stderr


def test_http_requires_a_valid_token_origin_host_and_path(http_server):
    url, valid_header = http_server.url, f"Bearer {http_server.token}"
    assert urlsplit(url).hostname == "127.0.0.1"
    assert http_server.token_file.stat().st_mode & 0o777 == 0o600
    assert post_initialize(url, Authorization=valid_header) == 200
    assert post_initialize(url, Authorization=valid_header, Origin=url.removesuffix("/mcp")) == 200
    assert post_initialize(url) == 401
    for invalid_header in (
        "Bearer",
        valid_header[:-1],
        valid_header + "x",
        "Bearer é",
        f"Basic {http_server.token}",
    ):
        assert post_initialize(url, Authorization=invalid_header) == 401
    for origin in ("http://site.test", "http://127.0.0.1:1", "null", ""):
        assert post_initialize(url, Authorization=valid_header, Origin=origin) == 403
    assert post_initialize(url, Authorization=valid_header, Host="site.test") == 421
    assert post_initialize(url + "x", Authorization=valid_header) == 404


def test_http_reads_its_token_from_the_environment(spawn_process, argv, monkeypatch):
    monkeypatch.setenv("SEAMKIT_MCP_TOKEN", token := "long-enough-for-a-token")
    process = spawn_process([*argv, "--http", "0"])
    url, bearer = process.stdout.readline().split()[1], f"Bearer {token}"
    assert token not in process.stdout.readline()
    assert post_initialize(url, Authorization=bearer) == 200
    assert post_initialize(url, Authorization=bearer, **{"Content-Length": str(33 << 20)}) == 413


async def test_http_supports_approval_cancellation_and_shutdown_on_a_signal(http_server, mode):
    async def approve_once(context, params):
        return types.ElicitResult(action="accept", content={"allow": "once"})

    headers, sleep_command, background_job = (
        {"Authorization": f"Bearer {http_server.token}"},
        SleepCommand(),
        SleepCommand(),
    )
    async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http_client:
        transport = streamable_http_client(
            http_server.url, http_client=http_client, terminate_on_close=False
        )
        async with Client(transport, mode=mode, elicitation_callback=approve_once) as client:
            result = await client.call_tool("bash", {"command": "echo yes | tee"})
            assert result.content[0].text == "yes"
            assert (await client.call_tool("read", {"path": str(http_server.token_file)})).is_error
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(client.call_tool, "bash", {"command": sleep_command.command})
                await wait_until(sleep_command.is_running)
                task_group.cancel_scope.cancel()
            await wait_until(sleep_command.has_exited)
            await client.call_tool("bash", {"command": background_job.command, "background": True})
            await wait_until(background_job.is_running)
            http_server.terminate()
            assert http_server.wait(30) == 128 + signal.SIGTERM
    assert background_job.has_exited()
    assert not http_server.token_file.exists()
    assert http_server.stderr.read() == ""


@pytest.mark.parametrize(
    ("token", "expected_message"),
    [("short", "at least 16"), ("long-enough-for-a-token", "cannot listen")],
)
def test_a_short_token_or_a_port_in_use_is_rejected(argv, monkeypatch, token, expected_message):
    monkeypatch.setenv("SEAMKIT_MCP_TOKEN", token)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        completed = subprocess.run(
            [*argv, "--http", port], capture_output=True, text=True, timeout=60
        )
    assert completed.returncode == 2
    assert expected_message in completed.stderr
    assert token not in completed.stderr

import hashlib
import io
import json
import socket
import subprocess
import tarfile
import zipfile
from contextlib import suppress

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seamkit
from seamkit.providers.network.http import (
    MAX_HEAD_SIZE,
    ConnectionCloseStream,
    HttpError,
    read_request,
)
from seamkit.providers.network.outbound import resolve_allowed_addresses
from tests.support.waiting import wait_until


def allow_hosts(config, *hosts, **policy):
    return {**config, "policy": {"allow": {"hosts": list(hosts)}, **policy}}


@pytest.fixture
def curl_config(config, provider):
    if "busybox" in provider.get("image", ""):
        pytest.skip("the image has no curl")
    return config


async def test_only_the_allowed_server_is_reached(curl_config, start_server, document_root):
    allowed, other = start_server(), start_server()
    data = bytes(range(256)) * 12_000
    async with seamkit.open(allow_hosts(curl_config, allowed.host)) as box:
        for curl_option in ("", "--proxytunnel"):
            run = box.shell.run
            assert (await run(f"curl -sS {curl_option} {allowed.host}/page")).stdout == b"served"
            echoed = await run(
                f"curl -sS {curl_option} -H Expect: --data-binary @- {allowed.host}", input=data
            )
            assert echoed.stdout == data
            refused = await run(f"curl -fsS {curl_option} {other.host}/page")
            assert refused.exit_code and "allow.hosts" in refused.notes[0]
        assert (await run(f"curl -s --noproxy '*' {allowed.host}/page")).exit_code == 7
    assert other.request_headers == []
    assert not any("Proxy-Authorization" in headers for headers in allowed.request_headers)


async def test_the_proxy_requires_its_token_and_routes_loopback_to_the_sandbox(
    workspace, start_server
):
    server = start_server()
    (workspace / "page").write_text("inside")
    async with seamkit.open(allow_hosts({"workspace": str(workspace)}, server.host)) as box:
        command_without_token = (
            f'curl -s -o /dev/null -w "%{{http_code}}" -x "${{http_proxy##*@}}" {server.host}'
        )
        assert (await box.shell.run(command_without_token)).stdout == b"407"
        job = await box.shell.start("python3 -u -m http.server --bind 127.0.0.1 8123")
        await job.read(wait=30)
        assert (await box.shell.run("curl -sS 127.0.0.1:8123/page")).stdout == b"inside"
        assert (await box.shell.run("curl -sS 0.0.0.0:8123/page")).stdout == b"inside"
    assert server.request_headers == []


async def test_a_wildcard_opens_no_port_of_the_hosts_loopback(workspace, start_server):
    listed, other = start_server(), start_server()
    config = allow_hosts({"workspace": str(workspace)}, "*", f"localhost:{listed.server_port}")
    async with seamkit.open(config) as box:
        for server in (listed, other):
            await box.shell.run(f"curl -s localhost:{server.server_port}/page")
    assert listed.request_headers and not other.request_headers


async def test_a_response_has_connection_close(workspace, start_server):
    server = start_server()
    async with seamkit.open(allow_hosts({"workspace": str(workspace)}, server.host)) as box:
        completed = await box.shell.run(f"curl -si {server.host}/page")
    assert completed.stdout.endswith(b"\r\nConnection: close\r\n\r\nserved")


async def test_deny_rules_and_guards_apply_to_the_proxy(workspace, start_server):
    denied, guarded = start_server(), start_server()

    def guard(request):
        return "no" if getattr(request, "port", 0) == guarded.server_port else None

    config = allow_hosts({"workspace": str(workspace)}, "127.0.0.1", deny={"hosts": [denied.host]})
    async with seamkit.open(config, guards=[guard]) as box:
        assert b"deny.hosts" in (await box.shell.run(f"curl -s {denied.host}")).stdout
        assert b"guard" in (await box.shell.run(f"curl -s {guarded.host}")).stdout
    assert denied.request_headers == guarded.request_headers == []


def publish_packages(document_root, host):
    with zipfile.ZipFile(document_root / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    package = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(document_root / "tiny.tgz", "w:gz") as archive:
        member = tarfile.TarInfo("package/package.json")
        member.size = len(text := json.dumps(package).encode())
        archive.addfile(member, io.BytesIO(text))
    digest = hashlib.sha1((document_root / "tiny.tgz").read_bytes()).hexdigest()
    version = {**package, "dist": {"tarball": f"http://{host}/tiny.tgz", "shasum": digest}}
    index = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    (document_root / "tiny").write_text(json.dumps(index))
    git = "git -c user.name=t -c user.email=t@localhost"
    script = f"git init -q repo; cd repo; {git} commit -qm 1 --allow-empty; git update-server-info"
    subprocess.run(script, shell=True, cwd=document_root, check=True)


@pytest.mark.parametrize(
    "command",
    [
        "pip install --no-index --no-cache-dir --retries 0 --target lib http://{}/tiny-1.0-py3-none-any.whl",
        "npm install --no-audit --no-update-notifier --fetch-retries 0 --registry http://{} tiny",
        "git clone http://{}/repo/.git",
    ],
    ids=["pip", "npm", "git"],
)
async def test_package_managers_work_from_a_container(
    toolchain_provider, start_server, document_root, command
):
    allowed, other = start_server(), start_server()
    publish_packages(document_root, allowed.host)
    async with seamkit.open(allow_hosts({"provider": toolchain_provider}, allowed.host)) as box:
        refused = await box.tools.call("bash", {"command": command.format(other.host)})
        assert refused.is_error and "allow.hosts" in refused.text
        completed = await box.tools.call("bash", {"command": command.format(allowed.host)})
        assert not completed.is_error, completed.text
    assert allowed.request_headers and not other.request_headers


async def test_a_name_that_resolves_to_a_private_address_is_denied(workspace, monkeypatch):
    """The resolver is fake, and nothing connects."""
    dns_records = []

    async def fake_getaddrinfo(host, port, **options):
        return [(0, 0, 0, "", (address, port)) for address in dns_records]

    monkeypatch.setattr(anyio, "getaddrinfo", fake_getaddrinfo)
    config = allow_hosts({"workspace": str(workspace)}, "*", "10.9.8.7")
    async with seamkit.open(config) as box:

        async def resolve_to(*addresses):
            dns_records[:] = addresses
            return await resolve_allowed_addresses(
                box.enforcers[""], "a.example.test", 80, ["*", "10.9.8.7"]
            )

        private = "127.0.0.1 10.0.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1 fd00::1"
        embedded_ipv4 = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
        for address in f"{private} {embedded_ipv4}".split():
            with pytest.raises(seamkit.Denied, match="not a public address"):
                await resolve_to(address)
        assert await resolve_to("10.0.0.1", "1.2.3.4", "10.9.8.7") == ["1.2.3.4", "10.9.8.7"]


async def test_a_denied_address_is_not_reached_by_a_name(workspace, monkeypatch):
    """The resolver is fake, and nothing connects."""
    dns_records = {"both.test": ["1.2.3.4", "1.2.3.5"], "only.test": ["1.2.3.4"]}

    async def fake_getaddrinfo(host, port, **options):
        return [(0, 0, 0, "", (address, port)) for address in dns_records[host]]

    monkeypatch.setattr(anyio, "getaddrinfo", fake_getaddrinfo)
    policy = {"allow": {"hosts": ["*.test"]}, "deny": {"hosts": ["1.2.3.4"]}}
    async with seamkit.open({"workspace": str(workspace), "policy": policy}) as box:
        assert await resolve_allowed_addresses(box.enforcers[""], "both.test", 80, ()) == [
            "1.2.3.5"
        ]
        with pytest.raises(seamkit.Denied, match=r"deny\.hosts 1\.2\.3\.4"):
            await resolve_allowed_addresses(box.enforcers[""], "only.test", 80, ())


class FakeStream:
    def __init__(self, chunks):
        self.chunks, self.bytes_read = iter(chunks), 0

    async def receive(self, max_bytes=None):
        if not (chunk := next(self.chunks, None)):
            raise anyio.EndOfStream
        self.bytes_read += len(chunk)
        return chunk


HTTP_FRAGMENTS = [
    *(b"GET ", b"CONNECT ", b"http://", b"a.test", b":80", b":99999", b"[::1]", b"[", b"@", b"/"),
    *(b" HTTP/1.1\r\n", b"Host: b\r\n", b"Proxy-Authorization: Basic ", b"YTpi", b"\r\n", b"\n"),
    *(b"Content-Length: 1\r\n", b"Transfer-Encoding: chunked\r\n"),
]
fragment_lists = st.lists(
    st.sampled_from(HTTP_FRAGMENTS) | st.binary(min_size=1, max_size=3), max_size=4
)


@settings(max_examples=400)
@given(
    st.sampled_from([b"GET http://", b"CONNECT "]), fragment_lists, fragment_lists, fragment_lists
)
async def test_any_request_is_parsed_or_rejected_with_400(start, target, headers, body):
    head = [start, b"a.test", *target, b" HTTP/1.1\r\nHost: b\r\n", *headers, b"\r\n\r\n", *body]
    try:
        request = await read_request(FakeStream(head))
    except HttpError as error:
        assert error.encode_response().startswith(b"HTTP/1.1 400 ")
    else:
        assert request.host and 0 < request.port < 65536
        assert b"Host: b\r" not in request.initial_data.partition(b"\r\n\r\n")[0]


async def test_an_oversized_request_head_is_rejected_early():
    client = FakeStream(iter(lambda: b"GET" * 1000, None))
    with pytest.raises(HttpError):
        await read_request(client)
    assert client.bytes_read < 2 * MAX_HEAD_SIZE


@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_only_the_final_head_of_a_response_is_changed(size):
    interim, body = b"HTTP/1.1 100 Continue\r\n\r\n", b"a\r\nConnection: b\r\n\r\nc"
    response = interim + b"HTTP/1.1 200 OK\r\nconnection: keep-alive\r\nA: b\r\n\r\n" + body
    server = ConnectionCloseStream(
        FakeStream(response[offset : offset + size] for offset in range(0, len(response), size))
    )
    head = b"HTTP/1.1 200 OK\r\nA: b\r\nConnection: close\r\n\r\n"
    assert b"".join([chunk async for chunk in server]) == interim + head + body


async def fetch_page(port):
    async with await anyio.connect_tcp("127.0.0.1", port) as stream:
        await stream.send(b"GET /page HTTP/1.0\r\n\r\n")
        return b"".join([chunk async for chunk in stream]).partition(b"\r\n\r\n")[2]


async def test_a_forwarded_port_reaches_a_server_in_the_sandbox(config, provider):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    is_busybox = "busybox" in provider.get("image", "")
    server = f"httpd -f -p {port}" if is_busybox else f"python3 -m http.server -b 127.0.0.1 {port}"
    page = b"x" * 3_000_000
    async with seamkit.open({**config, "ports": [port]}) as box:
        await box.fs.write_bytes("page", page)
        await box.shell.start(server)

        async def is_page_served():
            with suppress(anyio.BrokenResourceError):
                return await fetch_page(box.ports.forwarded[port]) == page

        await wait_until(is_page_served, timeout=30)
        assert await box.ports.forward(port) == port
    with pytest.raises(OSError):
        await fetch_page(port)


async def test_a_port_in_use_is_an_error_only_if_host_port_is_given(workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        async with seamkit.open({"workspace": str(workspace)}) as box:
            with pytest.raises(seamkit.FileError, match=str(port)):
                await box.ports.forward(80, port)
            assert await box.ports.forward(port) != port

"""The HTTP server of the fake E2B service: REST for the control plane, Connect for envd."""

import base64
import contextlib
import json
import queue
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, parse_qsl, urlsplit

from tests.targets.e2b_service import (
    API_KEY,
    USER,
    ApiError,
    FakeProcess,
    FakeService,
    encode_envelope,
)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass

    def handle_request(self):
        self.service, url = self.server.service, urlsplit(self.path)
        body, kind = self.read_body(), url.path.rpartition("/")[2]
        self.service.requests.append(kind)
        try:
            self.inject_fault(self.service.errors_before_effect, kind)
            if kind == "Start":
                return self.start_process(json.loads(body[5:]))
            is_envd_request = url.path.startswith(("/process.Process/", "/health"))
            request = json.loads(body or b"{}")
            reply = (
                self.handle_envd_request(kind, request)
                if is_envd_request
                else self.handle_control_request(url, request)
            )
            self.inject_fault(self.service.errors_after_effect, kind)
        except ApiError as error:
            reply = error.status, error.body
        return self.send_json(*reply)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def inject_fault(self, faults, kind):
        if faults.get(kind):
            raise ApiError(faults[kind].pop(0), "injected fault")

    def handle_control_request(self, url, request):
        if self.headers["X-API-Key"] != API_KEY:
            raise ApiError(401, "invalid API key")
        match self.command, url.path.removeprefix("/v2").split("/")[2:]:
            case "POST", []:
                return 201, self.service.create(request, self.headers["Idempotency-Key"]).to_json()
            case "GET", []:
                metadata_filter = set(parse_qsl(parse_qs(url.query).get("metadata", [""])[0]))
                descriptions = [
                    sandbox.to_json() for sandbox in list(self.service.sandboxes.values())
                ]
                return 200, [
                    description
                    for description in descriptions
                    if metadata_filter <= description["metadata"].items()
                ]
            case method, [name, *action] if sandbox := self.service.sandboxes.get(name):
                return self.service.handle_sandbox_request(
                    method, sandbox, "".join(action) or None, request
                )
        raise ApiError(404, "sandbox not found")

    def get_running_sandbox(self):
        sandbox = self.service.sandboxes.get(self.headers["E2b-Sandbox-Id"])
        if not sandbox or sandbox.paused_at:
            raise ApiError(502, "The sandbox was not found")
        if self.headers["X-Access-Token"] != sandbox.token:
            raise ApiError(401, "bad access token", "unauthenticated")
        return sandbox

    def handle_envd_request(self, kind, request):
        sandbox = self.get_running_sandbox()
        if kind == "health":
            return 204, None
        try:
            process = sandbox.processes[request["process"]["pid"]]
            if kind == "SendInput":
                process.write(base64.b64decode(request["input"]["stdin"]))
            else:
                {"CloseStdin": process.close_stdin, "SendSignal": process.kill}[kind]()
        except KeyError, OSError, ValueError:
            raise ApiError(404, "process not found", "not_found") from None
        return 200, {}

    def start_process(self, request):
        sandbox = self.get_running_sandbox()
        credentials = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        process = FakeProcess(sandbox, request, credentials.decode().rstrip(":") or USER)
        sandbox.processes[process.popen.pid] = process
        self.close_connection = True
        try:
            self.send_response(200)
            self.send_header("Content-Type", "application/connect+json")
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            self.write_chunk(encode_envelope(0, {"event": {"start": {"pid": process.popen.pid}}}))
            self.stream_events(process)
        finally:
            process.has_subscriber = False

    def stream_events(self, process):
        deadline = time.time() + float(self.headers.get("Connect-Timeout-Ms", "inf")) / 1000
        disconnect_poller = select.poll()
        disconnect_poller.register(self.connection, select.POLLIN)
        while process.has_subscriber and not disconnect_poller.poll(0):
            if time.time() > deadline:
                process.kill()
            with contextlib.suppress(queue.Empty):
                event = process.events.get(timeout=0.05)
                self.write_chunk(encode_envelope(0, {"event": event}))
                if "end" in event:
                    self.write_chunk(encode_envelope(2, {}))
                    self.write_chunk(b"")
                    return

    def write_chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def send_json(self, status, value):
        body = b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def service_actions(self):
        self.service.expire_sandboxes()


@contextlib.contextmanager
def run_fake_service():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.service = service = FakeService()
        service.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield service
        finally:
            server.shutdown()
            for sandbox in list(service.sandboxes.values()):
                service.delete(sandbox)

"""Shared by the examples: a project with a bug, and the tool calls of a scripted model."""

import json
import os
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

os.environ.update(
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
)

TASK = "calc.py should print 5. Fix it."
CALLS = [
    ("read", {"path": "calc.py"}),
    ("edit", {"path": "calc.py", "old": "2 - 3", "new": "2 + 3"}),
    ("bash", {"command": "python3 calc.py"}),
    ("read", {"path": ".env"}),
]


@contextmanager
def create_project():
    """Create the project in a temporary directory, and yield a sandbox config for it."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "calc.py").write_text("print(2 - 3)\n")
        Path(directory, ".env").write_text("KEY=canary\n")
        yield {"workspace": directory}


@contextmanager
def serve_scripted_model(calls):
    """Run a mock Messages API, and replace `os.environ` so that Claude Code uses only that."""
    with _MessagesServer(calls) as server, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with mock.patch.dict(os.environ, server.build_environment(home), clear=True):
                yield server
        finally:
            server.shutdown()


class _MessagesServer(ThreadingHTTPServer):
    """A mock Messages API on loopback. Each reply makes the next tool call in `calls`."""

    def __init__(self, calls):
        super().__init__(("127.0.0.1", 0), _MessagesHandler)
        self.calls, self.requests = list(calls), []

    def build_environment(self, home):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "PATH": os.defpath,
            "HOME": home,
            "TMPDIR": home,
            "CLAUDE_CONFIG_DIR": home,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "none",
            "HTTPS_PROXY": url,
            "NO_PROXY": "127.0.0.1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK": "1",
        }

    def generate_events(self, request):
        self.requests.append(request)
        request_count = len(self.requests)
        block, delta, stop_reason = {"type": "text", "text": ""}, {"text": "Done."}, "end_turn"
        if self.calls:
            name, arguments = self.calls.pop(0)
            block = {
                "type": "tool_use",
                "id": f"call{request_count}",
                "name": f"mcp__seamkit__{name}",
            }
            delta, stop_reason = {"partial_json": json.dumps(arguments)}, "tool_use"
        delta["type"] = "text_delta" if "text" in delta else "input_json_delta"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"m{request_count}", "role": "assistant", "model": request["model"]}
        yield "message_start", {"message": {**message, "content": [], "usage": usage}}
        yield "content_block_start", {"index": 0, "content_block": block}
        yield "content_block_delta", {"index": 0, "delta": delta}
        yield "content_block_stop", {"index": 0}
        yield "message_delta", {"delta": {"stop_reason": stop_reason}, "usage": usage}
        yield "message_stop", {}


class _MessagesHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not request.get("stream"):
            return self.send_error(404)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event_type, event in self.server.generate_events(request):
            data = json.dumps({"type": event_type, **event})
            self.wfile.write(f"event: {event_type}\ndata: {data}\n\n".encode())
        return None

    def log_message(self, *args):
        pass

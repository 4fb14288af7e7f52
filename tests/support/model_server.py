"""A loopback server that streams replies in either API's wire format."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class StreamResponse:
    events: list
    ending: str = "clean"
    """Or "cut", which drops the connection mid-body, or "stall", which waits for the client."""


@dataclass
class ErrorResponse:
    status: int
    message: str = "no"
    type: str = "error"
    headers: dict = field(default_factory=dict)


def build_chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def build_openai_events(text, reasoning, calls, finish):
    finish = {"calls": "tool_calls", "refusal": "content_filter"}.get(finish, finish)
    events = [build_chunk(role="assistant", reasoning_content="")]
    events += [build_chunk(reasoning_content=fragment) for fragment in reasoning]
    events += [build_chunk(content=fragment) for fragment in text]
    for index, (name, fragments) in enumerate(calls):
        events.append(
            build_chunk(
                tool_calls=[{"index": index, "id": f"id{index}", "function": {"name": name}}]
            )
        )
        for fragment in fragments:
            events.append(
                build_chunk(tool_calls=[{"index": index, "function": {"arguments": fragment}}])
            )
    usage = {"prompt_tokens": 30, "completion_tokens": 5, "prompt_cache_hit_tokens": 20}
    return events + ([build_chunk(finish), {"choices": [], "usage": usage}] if finish else [])


def build_anthropic_events(text, reasoning, calls, finish):
    finish = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}.get(finish, finish)
    blocks = []
    if reasoning:
        deltas = [{"type": "thinking_delta", "thinking": fragment} for fragment in reasoning]
        deltas.append({"type": "signature_delta", "signature": "sig"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if text:
        deltas = [{"type": "text_delta", "text": fragment} for fragment in text]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for index, (name, fragments) in enumerate(calls):
        deltas = [{"type": "input_json_delta", "partial_json": fragment} for fragment in fragments]
        blocks.append(({"type": "tool_use", "id": f"id{index}", "name": name, "input": {}}, deltas))
    usage = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 1}
    events = [{"type": "message_start", "message": {"role": "assistant", "usage": usage}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [
            {"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas
        ]
        events.append({"type": "content_block_stop", "index": index})
    final_event = {
        "type": "message_delta",
        "delta": {"stop_reason": finish},
        "usage": {"output_tokens": 5},
    }
    return events + ([final_event, {"type": "message_stop"}] if finish else [])


class ModelServer(ThreadingHTTPServer):
    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.api = api
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses, self.bodies, self.headers = [], [], []
        self.client_disconnected = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def queue_reply(
        self, *text, reasoning=(), calls=(), finish="stop", extra_events=(), ending="clean"
    ):
        build_events = build_openai_events if self.api == "openai" else build_anthropic_events
        self.responses.append(
            StreamResponse([*build_events(text, reasoning, calls, finish), *extra_events], ending)
        )

    def queue_error(self, *args, **options):
        self.responses.append(ErrorResponse(*args, **options))


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.headers.append(self.headers)
        response = self.server.responses.pop(0)
        (self.send_stream if isinstance(response, StreamResponse) else self.send_failure)(response)

    def send_failure(self, failure):
        body = json.dumps({"error": {"type": failure.type, "message": failure.message}}).encode()
        self.send_headers(
            failure.status, "application/json", content_length=len(body), **failure.headers
        )
        self.wfile.write(body)

    def send_stream(self, stream):
        self.send_headers(200, "text/event-stream", transfer_encoding="chunked")
        body = "".join(map(self.encode_event, stream.events)).encode()
        final_event = b"0\r\n\r\n" if stream.ending == "clean" else b""
        self.wfile.write(b"%x\r\n%s\r\n%s" % (len(body), body, final_event))
        if stream.ending == "stall":
            self.rfile.read(1)
            self.server.client_disconnected.set()

    def encode_event(self, event):
        if isinstance(event, str):
            return event
        name = f"event: {event['type']}\n" if self.server.api == "anthropic" else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    def send_headers(self, status, content_type, **headers):
        self.send_response(status)
        for name, value in {"content_type": content_type, "connection": "close", **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def log_message(self, *args):
        pass

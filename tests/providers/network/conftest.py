import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest


class RecordingHandler(SimpleHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        self.server.request_headers.append(self.headers)


@pytest.fixture
def document_root(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/page").write_text("served")
    return tmp_path / "site"


@pytest.fixture
def start_server(document_root):
    """A function that starts an HTTP server for `document_root` on the host's loopback."""
    servers = []

    def start_http_server():
        server = ThreadingHTTPServer(
            ("127.0.0.1", 0), partial(RecordingHandler, directory=document_root)
        )
        server.request_headers, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        servers.append(server)
        return server

    yield start_http_server
    for server in servers:
        server.shutdown()
        server.server_close()

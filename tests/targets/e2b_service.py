"""A fake E2B service on loopback: its wire protocol and its faults, with real processes.

It isolates nothing. A sandbox is a temporary directory and the processes started for it.
"""

import base64
import contextlib
import json
import os
import pwd
import queue
import secrets
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from datetime import UTC, datetime
from math import inf

from seamkit.providers.worker.state_directory import DIRECTORY_PREFIX, find_temporary_directory

API_KEY = "fake-api-key"
TEMPLATES = {"base"}
USER = "nobody" if os.getuid() == 0 else pwd.getpwuid(os.getuid()).pw_name
MAX_EVENT_SIZE = (32 << 10) - 3  # Odd, so that events end in the middle of base64 groups.


class ApiError(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.body = status, {"code": code or status, "message": message}


class FakeProcess:
    """Publishes output to one subscriber, and discards it while there is none."""

    def __init__(self, sandbox, request, user):
        config = request["process"]
        self.user = user
        self.events = queue.Queue(64)
        self.has_subscriber = True
        self.stdin_lock = threading.Lock()
        self.popen = subprocess.Popen(
            [config["cmd"], *config.get("args", [])],
            stdin=subprocess.PIPE if request.get("stdin") else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=config.get("cwd", sandbox.root),
            env={"PATH": "/usr/local/bin:/usr/bin:/bin", "USER": user, **sandbox.env},
            user=user if os.getuid() == 0 else None,
            start_new_session=True,
        )
        self.thread = threading.Thread(target=self._publish_until_exit, daemon=True)
        self.thread.start()

    def write(self, data):
        with self.stdin_lock:
            self.popen.stdin.write(data)
            self.popen.stdin.flush()

    def close_stdin(self):
        with self.stdin_lock, contextlib.suppress(OSError):
            if self.popen.stdin:
                self.popen.stdin.close()

    def kill(self):
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)

    def _publish_until_exit(self):
        stderr_thread = threading.Thread(target=self._publish_output, args=("stderr",), daemon=True)
        stderr_thread.start()
        self._publish_output("stdout")
        stderr_thread.join()
        code = self.popen.wait()
        self._publish({"end": {"exitCode": max(code, -1), "exited": code >= 0}})
        self.close_stdin()

    def _publish_output(self, name):
        with getattr(self.popen, name) as pipe:
            while data := os.read(pipe.fileno(), MAX_EVENT_SIZE):
                self._publish({"data": {name: base64.b64encode(data).decode()}})

    def _publish(self, event):
        while self.has_subscriber:
            with contextlib.suppress(queue.Full):
                return self.events.put(event, timeout=0.05)
        return None


class FakeSandbox:
    def __init__(self, request):
        self.id, self.token = "i" + secrets.token_hex(8), secrets.token_hex(8)
        self.request = request
        self.has_internet_access = request.get("allow_internet_access", True)
        self.retention = request.get("pausedRetentionSeconds")
        self.start_time = time.time()
        self.end_time = self.start_time + request.get("timeout", 15)
        self.paused_at = None
        self.processes = {}
        self.root = tempfile.mkdtemp(prefix="fake-e2b-")
        os.chmod(self.root, 0o1777)
        os.mkdir(home := f"{self.root}/home")
        self.env = {"HOME": home, "TMPDIR": self.root}

    def disconnect_streams(self):
        for process in list(self.processes.values()):
            process.has_subscriber = False

    def pause(self):
        """The processes are not frozen: they only lose their streams."""
        self.paused_at = time.time()
        self.disconnect_streams()

    def destroy(self):
        self.disconnect_streams()
        for process in list(self.processes.values()):
            process.kill()
            process.thread.join(5)
        shutil.rmtree(self.root, ignore_errors=True)
        if name := self.request.get("metadata", {}).get("seamkit-id"):
            # In E2B, the worker's state directory is deleted with the sandbox's disk.
            shutil.rmtree(
                f"{find_temporary_directory()}/{DIRECTORY_PREFIX}{name}", ignore_errors=True
            )

    def to_json(self):
        expires = (
            self.paused_at and self.retention and _format_timestamp(self.paused_at + self.retention)
        )
        return {
            "templateID": self.request["templateID"],
            "sandboxID": self.id,
            "clientID": "fake",
            "envdVersion": "0.6.13",
            "envdAccessToken": self.token,
            "metadata": self.request.get("metadata", {}),
            "startedAt": _format_timestamp(self.start_time),
            "endAt": _format_timestamp(self.end_time),
            "cpuCount": 2,
            "memoryMB": 512,
            "diskSizeMB": 1024,
            "state": "paused" if self.paused_at else "running",
            "pausedRetentionSeconds": self.retention,
            "expiresAt": expires,
        }


class FakeService:
    def __init__(self):
        self.sandboxes = {}
        self.requests = []
        """The last part of each request's path."""
        self.errors_before_effect = {}
        """By request kind: HTTP statuses for the next requests, which then have no effect."""
        self.errors_after_effect = {}
        """By request kind: HTTP statuses that replace the replies to the next requests."""
        self._sandboxes_by_idempotency_key = {}

    def create(self, request, key):
        if request["templateID"] not in TEMPLATES:
            raise ApiError(404, f"template '{request['templateID']}' not found")
        if not key or key not in self._sandboxes_by_idempotency_key:
            self._sandboxes_by_idempotency_key[key] = sandbox = FakeSandbox(request)
            self.sandboxes[sandbox.id] = sandbox
        return self._sandboxes_by_idempotency_key[key]

    def delete(self, sandbox):
        if self.sandboxes.pop(sandbox.id, None):
            sandbox.destroy()

    def expire_sandboxes(self):
        for sandbox in list(self.sandboxes.values()):
            if not sandbox.paused_at and sandbox.end_time < time.time():
                sandbox.pause() if sandbox.request.get("autoPause") else self.delete(sandbox)
            elif sandbox.paused_at and sandbox.paused_at + (sandbox.retention or inf) < time.time():
                self.delete(sandbox)

    def handle_sandbox_request(self, method, sandbox, action, body):
        match method, action:
            case "GET", None:
                return 200, sandbox.to_json()
            case "DELETE", None:
                self.delete(sandbox)
            case "POST", "connect":
                sandbox.end_time = max(sandbox.end_time, time.time() + body.get("timeout", 300))
                sandbox.paused_at = None
                return 200, sandbox.to_json()
            case "POST", "timeout":
                sandbox.end_time = time.time() + body["timeout"]
            case "POST", "pause":
                if sandbox.paused_at:
                    raise ApiError(409, "already paused")
                sandbox.pause()
            case "PUT", "paused-retention":
                if body["pausedRetentionSeconds"] < 3600:
                    raise ApiError(400, "the retention is below an hour")
                sandbox.retention = body["pausedRetentionSeconds"]
            case "PUT", "network":
                sandbox.has_internet_access = body.get("allow_internet_access", True)
            case _:
                raise ApiError(400, f"the fake service has no {method} {action}")
        return 204, None


def encode_envelope(flag, message):
    body = json.dumps(message).encode()
    return bytes([flag]) + len(body).to_bytes(4, "big") + body


def _format_timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()

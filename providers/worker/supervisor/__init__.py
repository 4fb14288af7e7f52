"""The worker's first process. It owns the stream, and routes frames to and from compartments."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal

from seamkit.providers.worker import processes
from seamkit.providers.worker.bootstrap import Base64Codec
from seamkit.providers.worker.supervisor.event_loop import Supervisor
from seamkit.providers.worker.supervisor.executor_pool import MAX_EXECUTORS
from seamkit.providers.worker.supervisor.requests import dispatch_request


def run_supervisor(codec: Base64Codec | None, initial_data: bytes) -> None:
    """Serve the host on stdin and stdout. `initial_data` was read along with the worker's code."""
    processes.set_process_name(b"seamkit")
    processes.become_subreaper()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _raise_descriptor_limit(4 * MAX_EXECUTORS)
    os.chdir("/")
    supervisor = Supervisor(codec, dispatch_request)
    gc.freeze()  # The collector would otherwise write to, and so copy, the pages that forks share.
    gc.enable()
    try:
        supervisor.run(initial_data)
    finally:
        supervisor.abandon_sandbox()


def _raise_descriptor_limit(descriptor_count: int) -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_soft_limit = max(soft_limit, min(descriptor_count, hard_limit))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft_limit, hard_limit))

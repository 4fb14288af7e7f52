"""Runs the worker without Python's Linux-only attributes, and with a no-op Seatbelt."""

import ctypes
import os
import selectors  # noqa: F401 (it selects an implementation by the real platform)
import sys
from types import SimpleNamespace

LINUX_ONLY = ("O_PATH", "O_TMPFILE", "memfd_create", "sched_getaffinity", "listxattr", "pipe2")

if __name__ == "__main__":
    for name in LINUX_ONLY:
        vars(os).pop(name, None)  # A Python built against an old libc lacks some already.
    sys.platform = "darwin"
    ctypes.CDLL = lambda *_, **__: SimpleNamespace(sandbox_init=lambda *_: 0)
    exec(sys.argv[-1])

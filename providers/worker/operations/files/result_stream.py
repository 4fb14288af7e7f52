"""Streaming a result of unbounded length from an executor."""

from __future__ import annotations

import signal
import time

from seamkit.providers.portable.json_lines import encode_line
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.worker.calls import CallContext

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

BATCH_SIZE = 200
_POLL_INTERVAL = 0.1


class ResultStream:
    """Sends batch messages to the host as JSON Lines.

    While it is open, a SIGALRM handler raises when the call is cancelled or `timeout` expires.
    A signal is the only way to interrupt a regular expression that backtracks.
    """

    def __init__(self, call: CallContext, timeout: float = float("inf")) -> None:
        self._call, self._timeout = call, timeout
        self._deadline = time.monotonic() + timeout
        self._is_interruptible = False

    def __enter__(self) -> ResultStream:
        self._previous_handler = signal.signal(signal.SIGALRM, self._handle_alarm)
        signal.setitimer(signal.ITIMER_REAL, _POLL_INTERVAL, _POLL_INTERVAL)
        self._is_interruptible = True
        return self

    def __exit__(self, *_: object) -> None:
        self._is_interruptible = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._previous_handler)

    def send_batch(self, batch: Mapping[str, object], *, is_last: bool = False) -> None:
        """The last batch is written together with the reply, which saves the host a wake-up."""
        self.send_encoded(encode_line(batch), is_last=is_last)

    def send_encoded(self, data: bytes, *, is_last: bool = False) -> None:
        self._is_interruptible = False  # An exception in mid-frame would corrupt the connection.
        self._call.send(data, buffered=is_last)
        self._is_interruptible = not is_last

    def _handle_alarm(self, *_: object) -> None:
        if not self._is_interruptible:
            return
        self._call.poll_frames()
        if time.monotonic() > self._deadline:
            raise WorkerError(
                ErrorCode.TIMED_OUT,
                f"the search took more than {self._timeout:g} s. Search a smaller path, or "
                "simplify the pattern: nested repeats such as (a+)+ are very slow.",
            )

"""Searching files on several CPUs, with the results in path order."""

from __future__ import annotations

import os
import signal
from collections import deque
from itertools import islice

from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE, write_all
from seamkit.providers.portable.json_lines import encode_line
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterator

    from seamkit.providers.portable.protocol.messages.files import GrepBatch
    from seamkit.providers.worker.operations.files.line_matcher import LineMatcher

_INITIAL_SHARD_SIZE = 400
_MAX_SHARD_SIZE = 3200
_MAX_PROCESSES = 8


def search_in_parallel(
    paths: Iterator[str], matcher: LineMatcher, timeout: float
) -> Generator[bytes, None, None]:
    """Yield the batches for `paths` as JSON Lines. Closing the generator kills its processes.

    Child processes search shards of `paths` while this process continues the walk. `paths` is
    advanced only when the output so far ends in a complete line.
    """
    processes: deque[_SearchProcess] = deque()
    shard_size, process_limit = _INITIAL_SHARD_SIZE, min(_count_cpus(), _MAX_PROCESSES)
    try:
        while shard := list(islice(paths, shard_size)):
            while processes and (len(processes) > process_limit or processes[0].has_exited()):
                yield from _drain_oldest(processes)
            batches = matcher.search_files(shard)
            # The last shard is not worth a fork, unless other processes are still running.
            should_fork = process_limit > 1 and (len(shard) == shard_size or processes)
            if not (should_fork and _try_fork(processes, batches, timeout)):
                while processes:
                    yield from _drain_oldest(processes)
                yield from map(encode_line, batches)
            shard_size = min(shard_size * 3 // 2, _MAX_SHARD_SIZE)
        while processes:
            yield from _drain_oldest(processes)
    finally:
        for process in processes:
            process.close()


def _count_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _try_fork(
    processes: deque[_SearchProcess], batches: Iterator[GrepBatch], timeout: float
) -> bool:
    try:
        processes.append(_SearchProcess(batches, timeout))
    except OSError:  # The sandbox has reached its process limit.
        return False
    return True


def _drain_oldest(processes: deque[_SearchProcess]) -> Iterator[bytes]:
    yield from processes[0].read_output()
    processes.popleft().close()


class _SearchProcess:
    """A child process that evaluates the lazy iterator `batches` and writes it to a pipe."""

    def __init__(self, batches: Iterator[GrepBatch], timeout: float) -> None:
        self._wait_status: int | None = None
        self._read_fd, write_fd = os.pipe()
        try:
            self._pid = os.fork()
            if not self._pid:
                _run_child(batches, write_fd, timeout)
        except OSError:
            os.close(self._read_fd)
            raise
        finally:
            os.close(write_fd)

    def has_exited(self) -> bool:
        self._reap_child(os.WNOHANG)
        return self._wait_status is not None

    def read_output(self) -> Iterator[bytes]:
        while chunk := os.read(self._read_fd, READ_CHUNK_SIZE):
            yield chunk
        self._reap_child()
        if self._wait_status:
            raise WorkerError(
                ErrorCode.PROVIDER_ERROR, "a search process was killed, possibly out of memory"
            )

    def close(self) -> None:
        os.close(self._read_fd)
        if not self.has_exited():
            os.kill(self._pid, signal.SIGKILL)
            self._reap_child()

    def _reap_child(self, options: int = 0) -> None:
        if self._wait_status is None:
            pid, wait_status = os.waitpid(self._pid, options)
            self._wait_status = wait_status if pid else None


def _run_child(batches: Iterator[GrepBatch], write_fd: int, timeout: float) -> None:
    """Write `batches` to `write_fd` and exit. An alarm ends the child if its executor is killed."""
    exit_code = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(timeout) + 2)
        os.closerange(3, write_fd)  # The executor's connection must close when the executor exits.
        os.closerange(write_fd + 1, 256)
        for batch in batches:
            write_all(write_fd, encode_line(batch))
        exit_code = 0
    finally:
        os._exit(exit_code)

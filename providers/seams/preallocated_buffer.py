"""Concatenating chunks into one `bytes`, with a peak memory close to its size."""

import io

MIN_PREALLOCATION = 1 << 18
MMAP_THRESHOLD = 32 << 20
"""From this size on, the allocator grows a block without copying it."""
GROWTH_FACTOR = 8


class PreallocatedBuffer:
    """A `BytesIO` that grows in a few large steps, up to `expected_size`.

    `b"".join` needs twice the size of its result. So does a plain `BytesIO`, which grows by
    eighths and leaves its earlier copies on the heap. The "memory for 100 MB of output" benchmark
    measures the difference.
    """

    def __init__(self, expected_size: int) -> None:
        self.size = 0
        self._capacity = MIN_PREALLOCATION
        self._max_capacity = min(expected_size, MMAP_THRESHOLD)
        self._buffer = io.BytesIO()

    def write(self, chunk: bytes) -> None:
        new_size = self.size + len(chunk)
        if self._capacity < new_size < self._max_capacity:
            self._capacity = min(GROWTH_FACTOR * new_size, self._max_capacity)
            self._buffer.seek(self._capacity - 1)
            self._buffer.write(b"\0")
            self._buffer.seek(self.size)
        self.size += self._buffer.write(chunk)

    def getvalue(self) -> bytes:
        self._buffer.truncate()
        return self._buffer.getvalue()

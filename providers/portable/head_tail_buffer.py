"""A bounded buffer that keeps the start and the end of a stream."""

from __future__ import annotations

from collections import deque

MIN_CHUNK_SIZE = 4096
"""Smaller chunks are concatenated, or their overhead would exceed their content."""


class HeadTailBuffer:
    """Keeps the first and the last `max_size // 2` bytes, and counts the bytes between them."""

    def __init__(self, max_size: int) -> None:
        self._half_size = max_size // 2
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self.total_size = 0

    def append(self, data: bytes) -> None:
        self.total_size += len(data)
        free_head_size = self._half_size - len(self._head)
        if free_head_size:
            self._head += data[:free_head_size]
            data = data[free_head_size:]
        if not data:
            return
        self._tail_size += len(data)
        if self._tail and len(self._tail[-1]) < MIN_CHUNK_SIZE:
            data = self._tail.pop() + data
        self._tail.append(data)
        while self._tail_size - len(self._tail[0]) >= self._half_size:
            self._tail_size -= len(self._tail.popleft())

    @property
    def omitted_size(self) -> int:
        return max(0, self.total_size - 2 * self._half_size)

    def get_chunks(self) -> list[memoryview]:
        """Return the head and the tail without copying them."""
        tail = [memoryview(chunk) for chunk in self._tail]
        if self._tail_size > self._half_size:
            tail[0] = tail[0][self._tail_size - self._half_size :]
        return [memoryview(self._head), *tail]

    def __bytes__(self) -> bytes:
        return b"".join(self.get_chunks())

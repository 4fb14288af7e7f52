"""Finding the lines that two texts have in common, with the patience diff algorithm.

An anchor is a line that occurs exactly once in each text.
"""

import difflib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

MAX_COMPARED_LINES = 2000
"""A longer range that differs and has no anchor is replaced whole."""


class AnchoredMatcher(difflib.SequenceMatcher[str]):
    """Runs difflib's search, which is quadratic, only on the ranges between anchors."""

    def __init__(self, old_lines: Sequence[str], new_lines: Sequence[str]) -> None:
        super().__init__()
        self._old_lines = old_lines
        self._new_lines = new_lines

    def get_matching_blocks(self) -> list[difflib.Match]:
        old_lines, new_lines = self._old_lines, self._new_lines
        end_of_text = len(old_lines), len(new_lines)
        blocks: list[difflib.Match] = []
        old_start = new_start = 0
        for old_end, new_end in [*_find_anchors(old_lines, new_lines), end_of_text]:
            if old_end > old_start and new_end > new_start:
                ranges = old_lines[old_start:old_end], new_lines[new_start:new_end]
                for old_offset, new_offset, size in _match_ranges(*ranges):
                    _append_block(blocks, old_start + old_offset, new_start + new_offset, size)
            if old_end < len(old_lines):
                _append_block(blocks, old_end, new_end, 1)
            old_start, new_start = old_end + 1, new_end + 1
        return [*blocks, difflib.Match(*end_of_text, 0)]


def _find_anchors(old_lines: Sequence[str], new_lines: Sequence[str]) -> list[tuple[int, int]]:
    """Return `(old_index, new_index)` for the longest common subsequence of anchors."""
    old_counts, new_counts = Counter(old_lines), Counter(new_lines)
    new_indexes = {
        line: index
        for index, line in enumerate(new_lines)
        if old_counts[line] == new_counts[line] == 1
    }
    tails: list[int] = []  # For each length, the lowest new index at which a subsequence ends.
    links: dict[int, tuple[int, int]] = {}  # new index: (old index, previous new index or -1)
    for old_index, line in enumerate(old_lines):
        if (new_index := new_indexes.get(line)) is not None:
            length = bisect_left(tails, new_index)
            links[new_index] = old_index, tails[length - 1] if length else -1
            tails[length : length + 1] = [new_index]
    anchors = []
    new_index = tails[-1] if tails else -1
    while new_index >= 0:
        old_index, previous_new_index = links[new_index]
        anchors.append((old_index, new_index))
        new_index = previous_new_index
    return anchors[::-1]


def _match_ranges(
    old_lines: Sequence[str], new_lines: Sequence[str]
) -> Iterator[tuple[int, int, int]]:
    """Yield `(old_index, new_index, size)` for each matching block."""
    prefix_length = _count_common_prefix(old_lines, new_lines)
    suffix_length = _count_common_prefix(
        old_lines[prefix_length:][::-1], new_lines[prefix_length:][::-1]
    )
    old_end, new_end = len(old_lines) - suffix_length, len(new_lines) - suffix_length
    middles = old_lines[prefix_length:old_end], new_lines[prefix_length:new_end]
    yield 0, 0, prefix_length
    if all(middles) and max(map(len, middles)) <= MAX_COMPARED_LINES:
        for block in difflib.SequenceMatcher(None, *middles).get_matching_blocks():
            yield prefix_length + block.a, prefix_length + block.b, block.size
    yield old_end, new_end, suffix_length


def _append_block(blocks: list[difflib.Match], old_index: int, new_index: int, size: int) -> None:
    """Append a block, or extend the last one if they are adjacent."""
    if blocks and old_index - blocks[-1].a == new_index - blocks[-1].b == blocks[-1].size:
        blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + size)
    elif size:
        blocks.append(difflib.Match(old_index, new_index, size))


def _count_common_prefix(old_lines: Sequence[str], new_lines: Sequence[str]) -> int:
    for index, (old_line, new_line) in enumerate(zip(old_lines, new_lines, strict=False)):
        if old_line != new_line:
            return index
    return min(len(old_lines), len(new_lines))

"""Explaining to a model how the old text of a failed edit differs from the file."""

from __future__ import annotations

import re
from itertools import takewhile

_MAX_SEARCHED_BYTES = 2 << 20
_MAX_COMPARED_LINES = 20
_MAX_COMPARED_TOKENS = 20
_MAX_CANDIDATES_PER_LINE = 1000
_CONTEXT_LENGTH = 100
_REPLACEMENT_CHARACTER = "\ufffd"
_CHARACTER_NAMES = {
    "": "the end of the line",
    " ": "a space",
    "\t": "a tab",
    "\r": "a carriage return",
    "\xa0": "a no-break space (U+00A0)",
    _REPLACEMENT_CHARACTER: "a byte that is not UTF-8 (match only the text beside it)",
}
_REREAD_ADVICE = "Read the file again and copy the text exactly."


def explain_mismatch(content: bytes, old: bytes) -> str:
    """Return advice for `old`, which does not occur in `content`."""
    expected_lines = old.decode("utf-8", "replace").split("\n")
    if any(expected_lines) and all(re.match(r" *\d+\t", line) for line in expected_lines if line):
        return "It starts with line numbers, which are not part of the file: leave them out."
    # Not "utf-8-sig": a confined process may be unable to import that codec.
    text = content[:_MAX_SEARCHED_BYTES].decode("utf-8", "replace").lstrip("\ufeff")
    file_lines = (text if b"\r" in old else text.replace("\r\n", "\n")).split("\n")
    start_index = _find_best_alignment(file_lines, expected_lines)
    if start_index is None:
        return _REREAD_ADVICE
    for index, expected_line in enumerate(expected_lines):
        if start_index + index >= len(file_lines):
            return f"The file ends before line {index + 1} of your text. {_REREAD_ADVICE}"
        difference = _describe_difference(
            file_lines[start_index + index],
            expected_line,
            is_first=index == 0,
            is_last=index == len(expected_lines) - 1,
        )
        if difference:
            return f"The nearest is line {start_index + index + 1}, which {difference}"
    return _REREAD_ADVICE


def _find_best_alignment(file_lines: list[str], expected_lines: list[str]) -> int | None:
    """Return the index in `file_lines` where `expected_lines` match best, ignoring whitespace."""
    indexes_by_text: dict[str, list[int]] = {}
    for index, line in enumerate(file_lines):
        indexes_by_text.setdefault("".join(line.split()), []).append(index)
    scores: dict[int, int] = {}
    for offset, line in enumerate(expected_lines[:_MAX_COMPARED_LINES]):
        text = "".join(line.split())
        for index in indexes_by_text.get(text, ())[:_MAX_CANDIDATES_PER_LINE]:
            if text and index >= offset:
                scores[index - offset] = scores.get(index - offset, 0) + len(text)
    if scores:
        return max(scores, key=scores.__getitem__)
    longest_line = max(expected_lines, key=lambda line: len(line.strip()))
    offset = expected_lines.index(longest_line)
    similar_index = _find_most_similar_line(file_lines, longest_line)
    return None if similar_index is None or similar_index < offset else similar_index - offset


def _find_most_similar_line(file_lines: list[str], expected_line: str) -> int | None:
    """Return the index of the shortest line that contains the most tokens of `expected_line`."""
    tokens = re.findall(r"\w+|\S", expected_line)[:_MAX_COMPARED_TOKENS]
    scores = [0] * len(file_lines)
    for token in tokens:
        for index in [index for index, line in enumerate(file_lines) if token in line]:
            scores[index] += len(token)
    best_score = max(scores)
    if not best_score or best_score * 2 < sum(map(len, tokens)):
        return None
    best_indexes = (index for index, score in enumerate(scores) if score == best_score)
    return min(best_indexes, key=lambda index: len(file_lines[index]))


def _describe_difference(
    actual: str, expected: str, *, is_first: bool, is_last: bool
) -> str | None:
    """Describe the first character at which two lines differ, or return None if they match.

    The first line of a match can start at any column, and the last can end at any column.
    """
    if is_first:
        is_match = expected in actual if is_last else actual.endswith(expected)
    else:
        is_match = actual.startswith(expected) if is_last else actual == expected
    if is_match and _REPLACEMENT_CHARACTER not in expected:
        return None
    start_column = 0
    if is_first and not expected[:1].isspace():
        start_column = max(actual.find(expected[:8]), actual.find(expected[:3]), 0)
    common_length = sum(takewhile(bool, map(str.__eq__, actual[start_column:], expected)))
    if _REPLACEMENT_CHARACTER in expected[:common_length]:
        common_length = expected.index(_REPLACEMENT_CHARACTER)
    column = start_column + common_length
    actual_character, expected_character = actual[column:][:1], expected[common_length:][:1]
    if is_match and actual_character != _REPLACEMENT_CHARACTER:
        return None
    expected_name = _describe_character(expected_character)
    if expected_character == _REPLACEMENT_CHARACTER:
        expected_name = "U+FFFD"
    return (
        f"has {_describe_character(actual_character)} at column {column + 1} where your text has "
        f"{expected_name}:\n"
        f"  file:  {_get_excerpt(actual, column)!r}\n"
        f"  yours: {_get_excerpt(expected, common_length)!r}"
    )


def _describe_character(character: str) -> str:
    if character in _CHARACTER_NAMES:
        return _CHARACTER_NAMES[character]
    return repr(character) if character.isascii() else f"{character!r} (U+{ord(character):04X})"


def _get_excerpt(line: str, column: int) -> str:
    return line[max(column - _CONTEXT_LENGTH, 0) : column + _CONTEXT_LENGTH]

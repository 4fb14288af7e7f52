"""Finding the literals that every match of a regular expression contains.

The worker looks for them with `memmem` before it decodes a file, which makes a search of a large
tree several times faster than the regular expression alone. That needs the parse tree, for which
the standard library has no public API, so this module alone imports the private `re._parser`.
A node type that is unknown here contributes no literal, which is slower but still correct.
"""

import re
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

_MAX_LITERALS_PER_SET = 12
_MAX_LITERAL_SETS = 3
_NON_ASCII_CASE_VARIANTS = {"i": "İı", "k": "\u212a", "s": "ſ"}
"""The other letters that match an ASCII letter under `re.IGNORECASE`."""


class RegexAnalysis(NamedTuple):
    required_literals: list[list[str]]
    """Every match contains at least one string of each list. The most selective list is first."""
    ignores_case: bool
    """Some part of the expression ignores case, so the literals are lowercase."""
    has_atomic_syntax: bool
    """It has an atomic group or a possessive repeat, which need Python 3.11."""


def analyze_regex(regex: str) -> RegexAnalysis:
    tree = _parser.parse(regex)
    nodes = list(_iterate_nodes(tree))
    ignores_case = bool(tree.state.flags & re.IGNORECASE) or any(
        opcode == "SUBPATTERN" and argument[1] & re.IGNORECASE for opcode, argument in nodes
    )
    literal_sets = _find_literal_sets(tree, ignores_case)
    if ignores_case:
        for literals in literal_sets:
            for letter in "".join(literals):
                literals.update(_NON_ASCII_CASE_VARIANTS.get(letter, ""))
    return RegexAnalysis(
        [sorted(literals) for literals in literal_sets],
        ignores_case,
        any(opcode in ("ATOMIC_GROUP", "POSSESSIVE_REPEAT") for opcode, _ in nodes),
    )


def _iterate_nodes(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the opcode and the argument of each node in a parse tree."""
    if isinstance(value, _parser.SubPattern):
        for opcode, argument in value:
            yield str(opcode), argument
            yield from _iterate_nodes(argument)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_nodes(item)


def _find_literal_sets(nodes: Iterable[tuple[Any, Any]], ignores_case: bool) -> list[set[str]]:
    """Return sets of strings, most selective first. Every match contains one string of each."""
    candidates: list[set[str]] = []
    literal = ""
    for opcode, argument in nodes:
        match str(opcode), argument:
            case "LITERAL", code_point if _is_searchable_as_bytes(chr(code_point), ignores_case):
                literal += chr(code_point).lower() if ignores_case else chr(code_point)
                continue
            case "SUBPATTERN", (_, _, _, body):
                inner_sets = _find_literal_sets(body, ignores_case)
            case "MAX_REPEAT" | "MIN_REPEAT", (min_count, _, body) if min_count > 0:
                inner_sets = _find_literal_sets(body, ignores_case)
            case "BRANCH", (_, branches):
                branch_sets = [_find_literal_sets(branch, ignores_case) for branch in branches]
                best_sets = [sets[0] for sets in branch_sets] if all(branch_sets) else []
                inner_sets = [set().union(*best_sets)]
            case _:
                inner_sets = []
        candidates += [{literal}, *inner_sets]
        literal = ""
    usable_sets = [
        literals
        for literals in (*candidates, {literal})
        if 0 < len(literals) <= _MAX_LITERALS_PER_SET and "" not in literals
    ]
    usable_sets.sort(key=lambda literals: -min(map(_estimate_selectivity, literals)))
    return usable_sets[:_MAX_LITERAL_SETS]


def _estimate_selectivity(literal: str) -> float:
    """Return a score that is higher if fewer lines are likely to contain `literal`."""
    return sum(0.2 if letter == " " else 1 if letter.islower() else 2 for letter in literal)


def _is_searchable_as_bytes(character: str, ignores_case: bool) -> bool:
    """Return whether a line that matches `character` always contains its UTF-8 encoding."""
    if ignores_case:
        return character.isascii()
    return character != "\ufffd" and not "\ud800" <= character <= "\udfff"

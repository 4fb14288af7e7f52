"""Compiling grep's regular expression into the `LinePattern` that the worker applies."""

import re
import warnings
from functools import lru_cache

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.portable.protocol.messages.files import LinePattern
from seamkit.providers.seams.filesystem.regex_analysis import analyze_regex
from seamkit.providers.seams.filesystem.regex_syntax import translate_grep_syntax

MAX_REGEX_LENGTH = 10_000


@lru_cache(maxsize=64)
def compile_regex(pattern: str) -> LinePattern:
    """Compile `pattern`, or raise `InvalidArgument`."""
    if len(pattern) > MAX_REGEX_LENGTH:
        raise InvalidArgument(f"a pattern must have at most {MAX_REGEX_LENGTH} characters")
    regex = translate_grep_syntax(pattern)
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(regex)
            analysis = analyze_regex(regex)
    except (re.PatternError, RecursionError, OverflowError) as error:
        raise InvalidArgument(
            f"invalid regular expression {pattern!r:.200}: {error}. "
            "To search for one of ()[]{}.*+?|^$ itself, put a backslash before it."
        ) from None
    if analysis.has_atomic_syntax:
        raise InvalidArgument(
            "atomic groups and possessive repeats such as ++ do not work on every target. "
            "To search for + itself, write \\+."
        )
    return LinePattern(
        regex=regex,
        required_literals=analysis.required_literals,
        ignore_case=analysis.ignores_case,
    )

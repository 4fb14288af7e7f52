"""Compiling a glob into the `PathPattern` that the worker applies."""

import posixpath
import re
from functools import lru_cache
from typing import NamedTuple

lazy from wcmatch import glob

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.portable.protocol.messages.files import PathPattern
from seamkit.providers.seams.filesystem.regex_syntax import downgrade_regex

MAX_GLOB_LENGTH = 1000
MAX_BRACE_EXPANSIONS = 256
_SPECIAL_CHARACTER = re.compile(r"[*?\[{\\]")


class SplitGlob(NamedTuple):
    directory: str
    """The literal directories before the first wildcard. Empty, or ends in "/"."""
    remainder: str


def split_glob(pattern: str) -> SplitGlob:
    directory = "" if pattern.startswith("!") else _get_literal_directory(pattern)
    return SplitGlob(directory, pattern[len(directory) :])


@lru_cache(maxsize=64)
def compile_glob(pattern: str, *, is_file_filter: bool = False) -> PathPattern:
    """Compile `pattern`, or raise `InvalidArgument`.

    With `is_file_filter`, as for grep's `glob`, a leading "!" negates the pattern, and a pattern
    without a slash matches a name at any depth.
    """
    if not pattern or len(pattern) > MAX_GLOB_LENGTH:
        raise InvalidArgument(f"a glob must have 1 to {MAX_GLOB_LENGTH} characters, as in **/*.py")
    is_negated = is_file_filter and pattern.startswith("!")
    if is_negated:
        pattern = pattern[1:]
    if pattern.endswith("/"):
        pattern += "**"
    matches_basename = is_file_filter and "/" not in pattern
    pattern = posixpath.normpath(pattern).lstrip("/")
    if pattern.startswith("**/") and "/" not in pattern[3:]:
        # Matching only the basename is much faster than the general regex for **.
        pattern, matches_basename = pattern[3:], True
    can_prune = not (matches_basename or is_negated)
    return PathPattern(
        regex=_translate_glob(pattern),
        matches_basename=matches_basename,
        is_negated=is_negated,
        prefix=_get_literal_directory(pattern) if can_prune else "",
        max_depth=pattern.count("/") + 1 if can_prune and "**" not in pattern else None,
    )


def _translate_glob(pattern: str) -> str:
    """Return wcmatch's regex with its anchors, whose form varies between wcmatch versions."""
    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.FORCEUNIX
    try:
        regexes, _ = glob.translate(pattern, flags=flags, limit=MAX_BRACE_EXPANSIONS)
    except Exception as error:  # wcmatch does not export its exception classes.
        raise InvalidArgument(f"invalid glob {pattern!r}: {error}") from None
    return downgrade_regex("|".join(regexes))


def _get_literal_directory(pattern: str) -> str:
    literal_prefix = _SPECIAL_CHARACTER.split(pattern, maxsplit=1)[0]
    return literal_prefix[: literal_prefix.rfind("/") + 1]

"""Translation of gitignore wildcards to regular expressions, for path rules and .gitignore files.

A pattern is split into tokens. A token is a run of `*`, a `?`, a character set, an escaped
character or a plain character. Anchoring and `**` are left to the caller.
"""

from __future__ import annotations

import re

POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
"""The expansion of each `[:name:]`, for use inside a regex character set."""

# Left uncompiled, so that importing this module adds nothing to the worker's start-up time.
# A "]" directly after the opening "[", "[!" or "[^" is a member and does not close the set.
_SET_REGEX = r"\[[!^]?(?![!^](?<=\[.))(?:\]|(?!\]))(?:\[:[^]]*:\]|\\.|[^]\\])*\]"
_TOKEN_REGEX = rf"(?s)\*+|\\.|{_SET_REGEX}|."
_SET_MEMBER_REGEX = r"(?s)\[:([^]]*):\]|(\\.|.)(?:-(\\.|.))?"


class InvalidPattern(ValueError):
    """A character set names an unknown class or has a reversed range."""


def split_tokens(pattern: str) -> list[str]:
    """Split `pattern` into tokens. An unclosed "[" and a final backslash are plain characters."""
    return re.findall(_TOKEN_REGEX, pattern)


def is_wildcard(token: str) -> bool:
    return token[0] in "*?" or (token[0] == "[" and len(token) > 1)


def translate_token(token: str, *, allow_reversed_range: bool = False) -> str:
    """Return the regex for `token`. No wildcard matches "/", and a newline is not special.

    With `allow_reversed_range`, `[z-a]` matches "z" only, as it does in git.

    Raises:
        InvalidPattern: `token` is an invalid character set.
    """
    if not is_wildcard(token):
        return re.escape(token[-1])
    if token[0] == "[":
        return _translate_set(token, allow_reversed_range)
    return "[^/]" if token == "?" else "[^/]*"


def _translate_set(token: str, allow_reversed_range: bool) -> str:
    is_negated = token[1] in "!^"
    members = "^" if is_negated else ""
    for class_name, first, last in re.findall(_SET_MEMBER_REGEX, token[1 + is_negated : -1]):
        if not first:
            if class_name not in POSIX_CLASSES:
                raise InvalidPattern(f"{token} has the unknown character class [:{class_name}:]")
            members += POSIX_CLASSES[class_name]
        elif last and last[-1] >= first[-1]:
            members += f"{re.escape(first[-1])}-{re.escape(last[-1])}"
        elif last and not allow_reversed_range:
            raise InvalidPattern(f"{token} has the reversed range {first}-{last}")
        else:
            members += re.escape(first[-1])
    return f"(?!/)[{members}]"

"""Rewriting regular expressions for the worker, whose Python can be as old as 3.8."""

import re

from seamkit.providers.portable.patterns import POSIX_CLASSES

_GREP_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*+\]")
_GROUP_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*+\]|\(\?>|[()]", re.DOTALL)
_GREP_CLASSES = POSIX_CLASSES | {"space": r"\s", "word": r"\w"}
_POSIX_CLASS = re.compile(rf"\[:({'|'.join(_GREP_CLASSES)}):\]")


def translate_grep_syntax(regex: str) -> str:
    r"""Expand POSIX classes such as [[:digit:]], which Python silently misreads, and rewrite \z."""

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("["):
            return "[" + _POSIX_CLASS.sub(lambda name: _GREP_CLASSES[name[1]], token[1:])
        return _downgrade_escape(token)

    return _GREP_TOKEN.sub(translate_token, regex)


def downgrade_regex(regex: str) -> str:
    r"""Rewrite \z and atomic groups in `regex`, which must have no numbered backreference.

    `(?>x)` becomes `(?:(?=(?P<name>x))(?P=name))`, which does not backtrack into `x` either.
    """
    closing_tokens: list[str] = []

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        if token == "(?>":
            group_name = f"atomic{match.start()}"
            closing_tokens.append(f"))(?P={group_name}))")
            return f"(?:(?=(?P<{group_name}>"
        if token == "(":
            closing_tokens.append(")")
        return closing_tokens.pop() if token == ")" else _downgrade_escape(token)

    return _GROUP_TOKEN.sub(translate_token, regex)


def _downgrade_escape(token: str) -> str:
    return r"\Z" if token == r"\z" else token  # \z is new in Python 3.14.

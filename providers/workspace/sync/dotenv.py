"""Select entries of a dotenv file.

A value is copied as it is written, and never evaluated. The program that loads the result
therefore reads it as it would on the host, and a reference to an omitted key expands to nothing.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

_ENTRY_PATTERN = re.compile(
    r"""(?x)
    [ \t]* (?P<entry>
        (?:export[ \t]+)? (?P<key>[\w.-]+) (?:[ \t]*=[ \t]* | :[ \t]+)
        (?: (?P<quoted> "(?:\\[\s\S]|[^"\\])*+" | '[^']*+' | `[^`]*+` | '(?:\\[\s\S]|[^'\\])*+' )
            (?= [ \t]* (?:\#|\n|\Z) )
        | (?P<unquoted> (?:[ \t]*+ (?:(?<![ \t])\# | [^\s\#]))*+ ) )
    ) [^\n]* \n?
    | [^\n]* \n?
    """
)
# A missing quote, or a second assignment as in a shell, makes a value contain another entry.
_ENTRY_IN_QUOTED_PATTERN = re.compile(r"\n[ \t]*(?:export[ \t]+)?[A-Za-z_]\w*[ \t]*=[ \t]*[^=\s\"]")
_ENTRY_IN_UNQUOTED_PATTERN = re.compile(r"""^["'`]|[\s;][A-Za-z_]\w*=""")


def filter_dotenv(content: bytes, key_patterns: Sequence[str]) -> bytes:
    """Return, as UTF-8, the entries whose key matches one of `key_patterns`, without comments."""
    lines = [
        f"{entry}\n"
        for key, entry in _iterate_entries(_decode_text(content))
        if any(fnmatchcase(key, pattern) for pattern in key_patterns)
    ]
    return "".join(lines).encode("utf-8", "surrogateescape")


def _decode_text(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    else:
        text = content.decode("utf-8-sig", "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _iterate_entries(text: str) -> Iterator[tuple[str, str]]:
    """Yield the key and the text of each entry whose end is unambiguous."""
    for match in _ENTRY_PATTERN.finditer(text):
        if match["key"] is None:
            continue
        if match["quoted"]:
            is_ambiguous = _ENTRY_IN_QUOTED_PATTERN.search(match["quoted"])
        else:
            is_ambiguous = _ENTRY_IN_UNQUOTED_PATTERN.search(match["unquoted"])
        if not is_ambiguous:
            yield match["key"], match["entry"]

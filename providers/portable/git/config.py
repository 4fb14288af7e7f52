"""Git's config format, and the settings that cannot make git run a program."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_TOKEN_REGEX = r"""(?x)
    [ \t\n]+ | [\#;][^\n]*
    | \[ (?P<section>[A-Za-z0-9.-]{1,256}) (?:[ \t]+ "(?P<subsection>(?:[^"\\\n]|\\.){0,1024})")? \]
    | (?P<name>[A-Za-z][A-Za-z0-9-]*) [ \t]*
      (?: = (?P<value>(?:[^"\\\n\#;] | \\[\\"ntb\n] | "(?:[^"\\\n]|\\[\\"ntb\n])*")*) )?
      (?=[\n\#;])
"""
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\n": ""}
_URL_CREDENTIALS_REGEX = r"(?<=://)(?<!ssh://)[^/]*@|(?<=\w):[^/:@]*(?=@)|[?#].*"
_HARMLESS_KEY_REGEX = r"""(?x)
    core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|eol|abbrev
        |precomposeunicode|autocrlf|safecrlf|quotepath|whitespace|compression|untrackedcache
        |sparsecheckout|sparsecheckoutcone|longpaths)
    | (user|author|committer)\.(name|email)
    | remote\..+\.(url|pushurl|fetch|push|tagopt|mirror|prune|promisor|partialclonefilter)
    | branch\..+\.(remote|pushremote|merge|rebase|description)
    | submodule\.(.+\.)?(url|active|branch|ignore)
    | extensions\.(objectformat|refstorage|worktreeconfig|partialclone|relativeworktrees)
    | (advice|color|status|log|pack|index|rerere|feature)\.(?!showsignature)[a-z0-9.]+
    | init\.defaultbranch | pull\.(rebase|ff) | push\.(default|autosetupremote|followtags)
    | fetch\.prune | merge\.(ff|conflictstyle) | rebase\.(autostash|autosquash)
    | diff\.(renames|algorithm) | (commit|tag)\.gpgsign | (gc|maintenance)\.auto
    | receive\.denycurrentbranch | lfs\.repositoryformatversion
"""


class Setting:
    """One config variable. An empty `name` represents a syntax error."""

    def __init__(self, section: str, subsection: str | None, name: str, value: str) -> None:
        self.key = ".".join(part for part in (section, subsection, name) if part is not None)
        self.name = name
        self.value = value
        self._header = section if subsection is None else f"{section} {_quote_value(subsection)}"

    @classmethod
    def from_key(cls, key: str, value: str) -> Setting:
        """`key` is "section.name" or "section.subsection.name"."""
        section, _, rest = key.partition(".")
        subsection, separator, name = rest.rpartition(".")
        return cls(section, subsection if separator else None, name, value)

    @property
    def is_harmless(self) -> bool:
        """Whether the setting is known not to make git run a program."""
        if (
            not re.fullmatch(_HARMLESS_KEY_REGEX, self.key)
            or not (self.key + self.value).isprintable()
        ):
            return self.key.startswith("user.") and self.name in ("name", "email")
        # `helper::address` runs a program, and a leading dash may be parsed as an option.
        is_address = self.name in ("url", "pushurl", "remote", "pushremote", "partialclone")
        return not (is_address and re.match(r"-|[\w+.-]*::|ext:|fd:", self.value))

    def __str__(self) -> str:
        return f"[{self._header}]\n\t{self.name} = {_quote_value(self.value)}\n"


def parse_config(content: bytes) -> Iterator[Setting]:
    """Yield the settings. At the first syntax error, yield one without a name and stop."""
    text = content.decode("utf-8", "surrogateescape").replace("\r\n", "\n") + "\n"
    section, subsection, offset = "", None, int(text.startswith("\ufeff"))
    pattern = re.compile(_TOKEN_REGEX)
    while token := pattern.match(text, offset):
        offset = token.end()
        if token["section"]:
            section, subsection = token["section"].lower(), token["subsection"]
            subsection = subsection and re.sub(r"\\(.)", r"\1", subsection)
        elif token["name"]:
            value = "true" if token["value"] is None else _unquote_value(token["value"])
            yield Setting(section, subsection, token["name"].lower(), value)
    if offset < len(text):
        yield Setting("text that is not valid config", None, "", "")


def remove_url_credentials(url: str) -> str:
    """Remove the user information and the query. An SSH URL keeps its user name."""
    return re.sub(_URL_CREDENTIALS_REGEX, "", url)


def _unquote_value(value: str) -> str:
    return re.sub(
        r'(?s)\\(.)|"', lambda match: _ESCAPES.get(match[1], match[1] or ""), value.strip(" \t")
    )


def _quote_value(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", text).replace("\n", r"\n") + '"'

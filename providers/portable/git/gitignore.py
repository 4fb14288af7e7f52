"""Which paths git ignores, by .gitignore files and .git/info/exclude. No repository is required.

The files are discovered during a tree walk, so they are compiled where the walk runs. Like git,
matching is on bytes: patterns are translated as Latin-1 text, which maps each byte to itself.
"""

from __future__ import annotations

import os
import re
from functools import lru_cache
from itertools import groupby

from seamkit.providers.portable.fs.regular_files import open_regular
from seamkit.providers.portable.git.repository import find_common_directory, find_git_directory
from seamkit.providers.portable.patterns import InvalidPattern, split_tokens, translate_token

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

_MAX_FILE_SIZE = 1 << 20
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_MATCH_NOTHING = "(?!)"


class _IgnorePattern:
    """One line of an ignore file."""

    def __init__(self, line: str) -> None:
        self.is_negated = line.startswith("!")
        tokens = split_tokens(line[self.is_negated :])
        while tokens[-1:] == [" "]:
            tokens.pop()
        self.is_directory_only = tokens[-1:] == ["/"]
        if self.is_directory_only:
            tokens.pop()
        self.is_anchored = "/" in "".join(tokens)
        """It matches the path relative to its file's directory, not just the last component."""
        if tokens[:1] == ["/"]:
            del tokens[0]
        self.regex = _translate_pattern(tokens)

    def get_scope(self) -> tuple[bool, bool]:
        return self.is_directory_only, self.is_anchored


class _PatternGroup:
    """Patterns that differ only in their regex, compiled into one alternation."""

    __slots__ = ("is_anchored", "is_directory_only", "is_negated", "regex")

    def __init__(self, patterns: list[_IgnorePattern]) -> None:
        self.is_negated = patterns[0].is_negated
        self.is_directory_only, self.is_anchored = patterns[0].get_scope()
        alternation = "|".join(pattern.regex for pattern in patterns)
        self.regex = re.compile(alternation.encode("latin-1"), re.DOTALL)


class IgnoreRules:
    """The ignore rules that apply in one directory."""

    def __init__(self, groups: tuple[tuple[int, _PatternGroup], ...] = ()) -> None:
        # Highest precedence first. Each has the offset at which its relative paths start.
        self._groups = groups

    @classmethod
    def load_inherited(cls, directory: str, workspace: str) -> IgnoreRules | None:
        """Return the rules that `directory` inherits, or None if they ignore `directory` itself."""
        ancestors = [directory]
        while ancestors[-1] != workspace and not os.path.lexists(ancestors[-1] + "/.git"):
            if ancestors[-1] == "/":
                return cls()
            ancestors.append(os.path.dirname(ancestors[-1]))
        rules = cls()
        while len(ancestors) > 1:
            parent = ancestors.pop()
            names = [name for name in (".git", ".gitignore") if os.path.lexists(f"{parent}/{name}")]
            rules = rules.enter_directory(parent, names)
            if rules.match(ancestors[-1], True):
                return None
        return rules

    def enter_directory(self, directory: str, names: Container[str]) -> IgnoreRules:
        """Return the rules inside `directory`, whose entries are `names`."""
        rules = self
        if ".git" in names:  # A repository inherits no rule from an enclosing one.
            git_directory = find_git_directory(directory) or directory + "/.git"
            exclude_file = find_common_directory(git_directory) + "/info/exclude"
            rules = IgnoreRules()._add_file(directory, exclude_file)
        if ".gitignore" in names:
            rules = rules._add_file(directory, directory + "/.gitignore")
        return rules

    def match(self, path: str, is_directory: bool) -> bool:
        """Return whether the absolute `path` is ignored."""
        if not self._groups:
            return False
        encoded_path = path.encode("utf-8", "surrogateescape")
        name_offset = encoded_path.rfind(b"/") + 1
        for base_offset, group in self._groups:
            if (is_directory or not group.is_directory_only) and group.regex.fullmatch(
                encoded_path, base_offset if group.is_anchored else name_offset
            ):
                return not group.is_negated
        return False

    def _add_file(self, directory: str, ignore_file: str) -> IgnoreRules:
        base_offset = len(directory.rstrip("/").encode("utf-8", "surrogateescape")) + 1
        groups = _compile_file(_read_file(ignore_file))
        return IgnoreRules(tuple((base_offset, group) for group in groups) + self._groups)


def _read_file(path: str) -> bytes:
    """Return the start of a regular file. Any other file, or a missing one, counts as empty."""
    try:
        fd, status = open_regular(path)
    except OSError:
        return b""
    try:
        return os.read(fd, min(status.st_size, _MAX_FILE_SIZE))
    finally:
        os.close(fd)


@lru_cache(maxsize=256)
def _compile_file(content: bytes) -> tuple[_PatternGroup, ...]:
    """Return the groups of an ignore file, highest precedence first.

    The last matching pattern decides, so only adjacent patterns with one effect can share a regex.
    """
    if content.startswith(_BYTE_ORDER_MARK):
        content = content[len(_BYTE_ORDER_MARK) :]
    lines = re.split(r"\r?\n", content.decode("latin-1") + "\n")
    patterns = [_IgnorePattern(line) for line in reversed(lines) if line and line[0] != "#"]
    get_scope = _IgnorePattern.get_scope
    return tuple(
        _PatternGroup(list(same_scope))
        for _, same_effect in groupby(patterns, lambda pattern: pattern.is_negated)
        for _, same_scope in groupby(sorted(same_effect, key=get_scope), get_scope)
    )


def _translate_pattern(tokens: list[str]) -> str:
    if "[" in tokens or "\\" in tokens:  # Git treats an unclosed set or escape as no match.
        return _MATCH_NOTHING
    components: list[list[str]] = [[]]
    for token in tokens:
        if token in ("/", "\\/"):
            components.append([])
        else:
            components[-1].append(token)
    regex = ""
    for position, component in enumerate(components, 1):
        is_last = position == len(components)
        if len(component) == 1 and component[0].startswith("**"):
            regex += ".*" if is_last else "(?:.*/)?"
            continue
        try:
            regex += "".join([translate_token(t, allow_reversed_range=True) for t in component])
        except InvalidPattern:
            return _MATCH_NOTHING
        regex += "" if is_last else "/"
    return regex

"""Command rules. They parse the command line to prevent accidents, and are no security boundary."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Self

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.settings import Rule
from seamkit.policies.rules.command_wrappers import (
    Argv,
    NestingTooDeep,
    expand_argv,
    expand_command_line,
    get_program_aliases,
    split_flags,
)

# By program, because -f means "file" as often as it means "force".
_OPTION_SYNONYMS = {
    "rm": ({"-r", "-R", "--recursive"}, {"-f", "--force"}),
    "git": ({"-f", "--force"},),
    "chmod": ({"-R", "--recursive"},),
    "chown": ({"-R", "--recursive"},),
}


@dataclass(frozen=True, slots=True)
class CommandPattern:
    program: str
    subcommand: str | None
    """A plain word directly after the program. It is the only argument whose position matters."""
    operands: tuple[str, ...]
    options: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ConfigError` if `text` is not a valid pattern."""
        try:
            path, *words = shlex.split(text)
        except ValueError:
            raise ConfigError(f"{text!r} is not a command, such as rm or git push") from None
        if text.endswith(":*"):
            raise ConfigError(
                f"{text!r} would not match {text[:-2]}. Remove the :*, since a rule matches any "
                "further arguments. For a word that contains a colon, write :?*"
            )
        program = path.rpartition("/")[2]
        subcommand = words.pop(0) if words and re.fullmatch(r"\w[\w:*?-]*", words[0]) else None
        operands = tuple(word for word in _extract_operands(words) if word != "*")
        return cls(program, subcommand, operands, tuple(_extract_options(program, words)))

    def matches_arguments(self, arguments: Sequence[str]) -> bool:
        subcommand = self.subcommand
        if subcommand and not _match_all([subcommand], _find_subcommand_candidates(arguments)):
            return False
        options = set(_extract_options(self.program, arguments))
        for synonyms in _OPTION_SYNONYMS.get(self.program, ()):
            if synonyms & options:
                options |= synonyms
        return _match_all(self.options, options) and _match_all(
            self.operands, _extract_operands(arguments)
        )


class CommandRuleSet:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = list(rules)
        self._patterns = [CommandPattern.parse(rule.pattern) for rule in rules]
        self._match_program_cached = lru_cache(1024)(self._match_program)

    def match(self, command: str | Argv) -> list[Rule]:
        """Return the matching rules, in order. All match a command that is nested too deeply."""
        try:
            argvs = set(
                expand_command_line(command) if isinstance(command, str) else expand_argv(command)
            )
        except NestingTooDeep, RecursionError:
            return list(self._rules)
        matching_indexes = {
            index
            for program, *arguments in argvs
            for index in self._match_program_cached(program[-255:])
            if self._patterns[index].matches_arguments(arguments)
        }
        return [self._rules[index] for index in sorted(matching_indexes)]

    def _match_program(self, program: str) -> list[int]:
        """Return the indexes of the patterns that name `program`."""
        aliases = get_program_aliases(program)
        return [
            index
            for index, pattern in enumerate(self._patterns)
            if _match_all([pattern.program], aliases)
        ]


def _match_all(patterns: Iterable[str], words: Iterable[str]) -> bool:
    """Return whether each of `patterns` matches at least one of `words`."""
    words = list(words)
    return all(any(fnmatchcase(word, pattern) for word in words) for pattern in patterns)


def _extract_options(program: str, words: Sequence[str]) -> list[str]:
    if program == "find":  # Its -delete is one option, not six.
        return [word for word in words if word.startswith("-")]
    return [flag for word in words for flag in split_flags(word)]


def _extract_operands(words: Sequence[str]) -> list[str]:
    """Return the operands as normalized paths. The value in --name=value counts as one."""
    values = (word.partition("=")[2] if word.startswith("-") else word for word in words)
    return [posixpath.normpath(value) for value in values if value]


def _find_subcommand_candidates(words: Sequence[str]) -> Iterator[str]:
    """Yield the words that may be the subcommand, skipping options, A=b and +toolchain."""
    may_be_option_value = False
    for word in words:
        if word.startswith(("-", "+")) or "=" in word:
            may_be_option_value = word.startswith("-") and "=" not in word
            continue
        yield posixpath.normpath(word)
        if not may_be_option_value:
            return
        may_be_option_value = False

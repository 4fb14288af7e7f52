"""Path patterns in gitignore syntax, compiled to `PathRule`s.

The regexes use `[^/]` and `\\Z`, never `.` or `$`, so a newline in a file name is not special.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.grant import PathRule
from seamkit.policies.paths import split_components
from seamkit.providers.portable.patterns import (
    InvalidPattern,
    is_wildcard,
    split_tokens,
    translate_token,
)

COMPONENT_END_REGEX = r"(?:/|\Z)"
ANY_DIRECTORIES_REGEX = r"(?:(?!\.git/)[^/]+/)*"
PIN_ALL_PARENTS = 255


@dataclass(frozen=True, slots=True)
class PathPattern:
    stem: str
    """The literal prefix: workspace-relative, absolute or below ~."""
    wildcard_components: tuple[str, ...] = ()
    """The components after `stem`. The first has a wildcard."""
    is_directory_only: bool = False
    """The pattern matches only a directory, and its contents."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ConfigError` if `text` is not a valid pattern."""
        if not text.strip() or "\0" in text:
            raise ConfigError(f"{text!r} is not a path pattern")
        if text.startswith("!"):
            raise ConfigError(rf"{text}: a rule has no exceptions. For a literal !, write \!")
        components, is_directory_only = list(split_components(text)), text.endswith("/")
        while len(components) > 1 and components[-1] == "**":
            # Match the directory itself: only a mask on it covers files that are created later.
            components, is_directory_only = components[:-1], True
        if components and "/" not in text.rstrip("/") and components[0] not in ("~", ".."):
            components.insert(0, "**")
        if components[-1:] == ["**"]:
            components = ["*"]
        for component in components:
            _validate_component(component)
        literal_components = list(takewhile(_is_literal, components))
        wildcard_components = tuple(components[len(literal_components) :])
        if ".." in wildcard_components:
            raise ConfigError(f"{text}: .. cannot follow a wildcard")
        root = "/" if text.startswith("/") else ""
        stem = root + "/".join(map(_unescape_component, literal_components)) or "."
        return cls(stem, wildcard_components, is_directory_only)

    def anchor_at_stem(self) -> Self | None:
        """Return `stem/name` for the pattern `stem/**/name`, and None for any other pattern."""
        if (
            len(self.wildcard_components) == 2
            and self.wildcard_components[0] == "**"
            and _is_literal(self.wildcard_components[1])
        ):
            return replace(
                self,
                stem=f"{self.stem}/{_unescape_component(self.wildcard_components[1])}",
                wildcard_components=(),
            )
        return None

    def consume_components(self, components: tuple[str, ...]) -> Iterator[Self]:
        """Yield the patterns that remain to be matched below the directory `stem/components`."""
        if not components or not self.wildcard_components:
            yield self
            return
        first, remainder = (
            self.wildcard_components[0],
            replace(self, wildcard_components=self.wildcard_components[1:]),
        )
        if first == "**":
            yield from self.consume_components(components[1:])
            yield from remainder.consume_components(components)
        elif re.fullmatch(_translate_component(first), components[0]):
            yield from remainder.consume_components(components[1:])

    def compile(self, name: str, workspace: str, *, hides: bool, asks: bool = False) -> PathRule:
        """Return the rule called `name`. `stem` must be absolute."""
        stem = self.stem.rstrip("/")
        wildcard_regex = "".join(
            ANY_DIRECTORIES_REGEX if component == "**" else _translate_component(component) + "/"
            for component in self.wildcard_components
        )
        end_regex = "/" if self.is_directory_only else COMPONENT_END_REGEX
        if self.wildcard_components:
            literal, base = _find_longest_literal(self.wildcard_components[-1]), self.stem
            depth = len(self.wildcard_components)
        else:
            parent, _, literal = stem.rpartition("/")
            base, depth = parent or "/", 1 if stem else 0
        return PathRule(
            name=name,
            hides=hides,
            regex=f"{re.escape(stem)}/{wildcard_regex}"[:-1] + end_regex,
            literal=literal,
            base=base,
            depth=None if "**" in self.wildcard_components else depth,
            pins=self._count_pinned_parents(workspace),
            asks=asks,
        )

    def _count_pinned_parents(self, workspace: str) -> int:
        components, workspace_components = split_components(self.stem), split_components(workspace)
        if components[: len(workspace_components)] == workspace_components:
            components = components[len(workspace_components) :]
        components += self.wildcard_components
        while components[:1] == ("**",):
            components = components[1:]
        return PIN_ALL_PARENTS if "**" in components else max(len(components) - 1, 0)


def escape_wildcards(name: str) -> str:
    return re.sub(r"[\\*?\[]", r"\\\g<0>", name)


def _validate_component(component: str) -> None:
    tokens = split_tokens(component)
    # As in "[]": the "]" was probably meant to close the set, so do not match it literally.
    if "[" in tokens and "]" in "".join(tokens[tokens.index("[") :]):
        raise ConfigError(rf"{component} has an unclosed character set. For a literal [, write \[")
    try:
        _translate_component(component)
    except InvalidPattern as error:
        raise ConfigError(str(error)) from None


def _is_literal(component: str) -> bool:
    return not any(map(is_wildcard, split_tokens(component)))


def _unescape_component(component: str) -> str:
    return "".join(token[-1] for token in split_tokens(component))


def _find_longest_literal(component: str) -> str:
    text = "".join("/" if is_wildcard(token) else token[-1] for token in split_tokens(component))
    return max(text.split("/"), key=len)


def _translate_component(component: str) -> str:
    """Return the regex for one component.

    A wildcard never matches an empty name, and matches ".git" only if `component` spells it out.
    """
    tokens = split_tokens(component)
    regex = "".join(map(translate_token, tokens))
    if not any(map(is_wildcard, tokens)):
        return regex
    exclude_git = "" if ".git" in component else rf"(?!\.git{COMPONENT_END_REGEX})"
    return f"(?=[^/]){exclude_git}{regex}"

"""A tree of config values, in which each value records its file and line."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.formats import VARIABLE_NOT_EXPANDED, VARIABLE_REFERENCE

MAX_DEPTH = 32
MAX_VALUE_COUNT = 100_000

type Key = tuple[str | int, ...]
"""The mapping keys and list indexes that lead from the root to a node."""


@dataclass(slots=True)
class Node:
    value: Any
    """A dict of nodes, a list of nodes, or a leaf value."""
    file: str | None = None
    line: int | None = None
    base_directory: Path = Path()
    """The directory against which relative paths are resolved."""
    unquoted_text: str | None = None
    """The source text, if the value is an unquoted scalar."""

    @property
    def origin(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or "code"

    @property
    def children(self) -> dict[Any, Node]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    @property
    def is_omitted(self) -> bool:
        """Whether the file has nothing after the key's colon."""
        return self.unquoted_text == ""

    def with_value(self, value: Any) -> Node:
        return replace(self, value=value, unquoted_text=None)

    def find(self, *key: str | int) -> Node | None:
        if not key:
            return self
        child = self.children.get(key[0])
        return child and child.find(*key[1:])

    def walk(self, key: Key = ()) -> Iterator[tuple[Key, Node]]:
        yield key, self
        for name, child in self.children.items():
            yield from child.walk((*key, name))

    def to_data(self) -> Any:
        if isinstance(self.value, dict):
            return {name: child.to_data() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.to_data() for child in self.value]
        return self.value

    def resolve_path(self, path: str | Path) -> Path:
        if re.match(VARIABLE_REFERENCE, str(path)):
            raise self.make_error(f"{str(path)!r} {VARIABLE_NOT_EXPANDED}")
        try:
            return (self.base_directory / Path(path).expanduser()).resolve()
        except (RuntimeError, ValueError, OSError) as error:
            raise self.make_error(f"{str(path)!r} is not a valid path: {error}") from None

    def make_error(self, problem: str, key: Key = ()) -> ConfigError:
        return ConfigError(problem, file=self.file, line=self.line, key=format_key(key) or None)


def build_tree(data: Any, location: Node) -> Node:
    """Convert Python data to nodes with the origin of `location`. Existing nodes are kept."""
    value_counter = count(1)

    def convert_value(value: Any, key: Key) -> Node:
        check_size_limits(location, key, next(value_counter))
        if isinstance(value, Node):
            return value
        if isinstance(value, Mapping):
            value = {
                str(name): convert_value(item, (*key, str(name))) for name, item in value.items()
            }
        elif isinstance(value, os.PathLike):
            value = os.path.join(".", value)
        elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
            value = [convert_value(item, (*key, index)) for index, item in enumerate(value)]
        return location.with_value(value)

    return convert_value(data, ())


def check_size_limits(location: Node, key: Key, value_count: int) -> None:
    if len(key) > MAX_DEPTH:
        raise location.make_error(f"nested more than {MAX_DEPTH} levels deep", key[:3])
    if value_count > MAX_VALUE_COUNT:
        problem = f"more than {MAX_VALUE_COUNT:,} values, with aliases expanded"
        raise location.make_error(problem, key[:3])


def format_key(key: Key) -> str:
    """Return `key` in the form policy.deny.read[0]."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the most similar valid name, or else lists them all."""
    names = list(valid_names)
    matches = get_close_matches(str(name)[:100].lower(), names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(names)}."

"""Parses YAML into nodes, and rejects constructs whose meaning is easy to misread."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from seamkit.capabilities.errors import ConfigError
from seamkit.config.nodes import Key, Node, build_tree, check_size_limits

MAX_FILE_SIZE = 1 << 20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Only JSON literals are converted. `no`, `010` and `8:30` remain text until they are validated.
_JSON_LITERAL = re.compile(r"null|true|false|-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_QUOTING_HINT = "Put a value that starts with * ! & % @ or ` in quotes"
_SYNTAX_HINTS = (
    (rb"^[ -]*\t", "Indent with spaces, not tabs"),
    (rb"^```", "Remove the Markdown fence"),
    (rb"\xc2\xa0", "Replace the no-break space on this line or the one above"),
    (rb"[-:,\[] *[*!&%@`]", _QUOTING_HINT),
    (rb"\\u[dD][89abAB]", "Write the character itself, not a pair of \\u escapes"),
    (rb"\\", "Put a value that contains a backslash in single quotes"),
)


def read_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}", file=str(path)) from None
    return _YamlParser(data, Node(None, str(path), 1, path.parent)).parse_document()


def parse_override(setting: str) -> Node:
    """Parse `key=value`. The value is YAML only if it starts with a bracket or a quote."""
    location = Node(None, "--set")
    name, equals, text = setting.partition("=")
    key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise location.make_error(f"{setting!r} is not key=value, as in provider.type=docker")
    value: Any
    if text.lstrip().startswith(("[", "{", '"', "'")):
        value = _YamlParser(text.encode(errors="surrogateescape"), location).parse_document(key)
    else:
        value = _parse_unquoted(text, location, key) if text else ""
    for part in reversed(key):
        value = {part: value}
    return build_tree(value, location)


def _parse_unquoted(text: str, location: Node, key: Key) -> Node:
    if text == "~" and key and isinstance(key[-1], str):
        raise location.make_error(
            '~ is ambiguous. Write null for no value, or "~" for your home', key
        )
    value = json.loads(text) if _JSON_LITERAL.fullmatch(text) else text or None
    return replace(location, value=value, unquoted_text=text)


class _YamlParser:
    def __init__(self, data: bytes, location: Node) -> None:
        if len(data) > MAX_FILE_SIZE:
            raise ConfigError(
                f"larger than the limit of {MAX_FILE_SIZE >> 20} MiB", file=location.file
            )
        self._data, self._location = data, location
        self._anchors: dict[str, Node] = {}
        self._value_count = 0

    def parse_document(self, key: Key = ()) -> Node:
        try:
            self._events: Iterator[Any] = yaml.parse(self._data, _LOADER)
            roots = [
                self._parse_node(next(self._events), key)
                for event in self._events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except yaml.MarkedYAMLError as error:
            raise self._make_syntax_error(error, key) from None
        except yaml.reader.ReaderError as error:
            location = self._get_location(self._data.count(b"\n", 0, error.position))
            raise location.make_error(
                f"not UTF-8 text ({error.reason}). Save it as UTF-8"
            ) from None
        roots = [root for root in roots if not root.is_omitted]
        if len(roots) > 1:
            raise roots[1].make_error("a second YAML document starts here. Remove the --- above it")
        return roots[0] if roots else self._location.with_value({})

    def _parse_node(self, event: Any, key: Key) -> Node:
        location = self._get_location(event.start_mark.line)
        self._count_value(location, key)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise location.make_error(
                    f"*{event.anchor} is an alias of no anchor. {_QUOTING_HINT}", key
                )
            return self._copy_node(self._anchors[event.anchor], location, key)
        if event.tag:
            raise location.make_error(
                f"{event.tag} is a YAML tag, and tags are not supported. {_QUOTING_HINT}", key
            )
        if isinstance(event, yaml.ScalarEvent):
            node = self._parse_scalar(event, location, key)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = enumerate(self._iterate_items())
            node = location.with_value(
                [self._parse_node(item, (*key, index)) for index, item in items]
            )
        else:
            node = location.with_value(self._parse_mapping(key))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _iterate_items(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _parse_scalar(self, event: Any, location: Node, key: Key) -> Node:
        if event.style:
            return location.with_value(event.value)
        is_multiline = event.end_mark.line > event.start_mark.line
        if is_multiline and key == ("shell", "init"):
            raise location.make_error(
                "these lines read as one command. Put them under init: |", key
            )
        if is_multiline and key and isinstance(key[-1], int):
            problem = f"these lines read as the one item {event.value[:80]!r}"
            raise location.make_error(
                f"{problem}. Check the indentation and commas, or quote it", key
            )
        return _parse_unquoted(event.value, location, key)

    def _parse_mapping(self, key: Key) -> dict[str, Node]:
        members: dict[str, Node] = {}
        for event in self._iterate_items():
            location = self._get_location(event.start_mark.line)
            if not isinstance(event, yaml.ScalarEvent) or event.tag:
                raise location.make_error("a key must be plain text. Is a quote missing?", key)
            name = event.value
            if name in members:
                first = f" (first on line {members[name].line})" if location.line else ""
                raise location.make_error(f"duplicate key{first}. Merge the two", (*key, name))
            members[name] = replace(
                self._parse_node(next(self._events), (*key, name)), line=location.line
            )
            if ":" in name and members[name].is_omitted:
                raise location.make_error(f"{name!r:.80} needs a space after the colon", key)
        return _apply_merge_keys(members, key)

    def _copy_node(self, node: Node, location: Node, key: Key) -> Node:
        self._count_value(location, key)
        copies = {
            name: self._copy_node(child, location, (*key, name))
            for name, child in node.children.items()
        }
        if isinstance(node.value, list):
            return node.with_value(list(copies.values()))
        return node.with_value(copies) if copies else replace(node)

    def _count_value(self, location: Node, key: Key) -> None:
        self._value_count += 1
        check_size_limits(location, key, self._value_count)

    def _get_location(self, line_index: int) -> Node:
        return replace(self._location, line=self._location.line and line_index + 1)

    def _make_syntax_error(self, error: yaml.MarkedYAMLError, key: Key) -> ConfigError:
        index = error.problem_mark.line if error.problem_mark else 0
        # The parser may report the error one line late.
        lines = b"\n".join(self._data.splitlines()[max(index - 1, 0) : index + 1])
        problem = f"not valid YAML: {error.problem}"
        if error.context and error.context_mark and self._location.line:
            problem += f" ({error.context} on line {error.context_mark.line + 1})"
        hints = [hint for regex, hint in _SYNTAX_HINTS if re.search(regex, lines, re.MULTILINE)]
        return self._get_location(index).make_error(". ".join([problem, *hints[:1]]), key)


def _apply_merge_keys(members: dict[str, Node], key: Key) -> dict[str, Node]:
    """Apply `<<`. It may not shadow a list or a mapping, which could contain rules."""
    merge = members.pop("<<", None)
    if merge is None:
        return members
    for source in merge.value if isinstance(merge.value, list) else [merge]:
        if not isinstance(source.value, dict):
            raise merge.make_error("<< takes a mapping, or a list of them", key)
        for name, node in source.value.items():
            if name in members and node.children:
                problem = (
                    f"this replaces the value that << merges from {node.origin}. Write it in full"
                )
                raise members[name].make_error(problem, (*key, name))
            members.setdefault(name, node)
    return members

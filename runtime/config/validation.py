"""Validates nodes against a dataclass, and reports the location and cause of an error."""

import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeAliasType, Union, cast, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.formats import RuleParsers
from seamkit.capabilities.manifest import InvalidManifest
from seamkit.config.fields import get_fields_by_key
from seamkit.config.nodes import Key, Node, format_key, suggest_name
from seamkit.policies.rules import builtin
from seamkit.policies.rules.hosts import HostPattern
from seamkit.policies.rules.paths import PathPattern
lazy from seamkit.policies.rules.commands import CommandPattern

# The `type` values of pydantic's errors.
_UNKNOWN_KEY_ERROR = "unexpected_keyword_argument"
_EXPECTED_TEXT_ERRORS = ("string_type", "path_type")
_EXPECTED_LIST_ERRORS = ("tuple_type", "list_type", "frozen_set_type")
_EXPECTED_MAPPING_ERRORS = ("dataclass_type", "dict_type", "mapping_type")

_MAX_SUGGESTION_DEPTH = 8


def _check_built_in_rule_name(name: str) -> None:
    if name not in builtin.RULE_NAMES:
        raise ValueError(f"{name!r:.80} is not known. {suggest_name(name, builtin.RULE_NAMES)}")


def _parse_command_pattern(text: str) -> object:
    return CommandPattern.parse(text)  # Imports the module only if there is a command rule.


_RULE_PARSERS: RuleParsers = {
    "path": PathPattern.parse,
    "host": HostPattern.parse,
    "command": _parse_command_pattern,
    "built-in": _check_built_in_rule_name,
}


@cache
def get_adapter(model: Any, *, with_descriptions: bool = False) -> TypeAdapter[Any]:
    """Return the adapter of `list[model]`: pydantic accepts no config for a bare dataclass."""
    pydantic_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=with_descriptions,  # This parses the source, which is slow.
    )
    return TypeAdapter(list[model], config=pydantic_config)


def validate_node[T](model: type[T], node: Node, key: Key = ()) -> T:
    """Build a `model` from the node at `key`, with its `Path` fields made absolute."""
    adapter = get_adapter(cast("Hashable", model))
    while True:
        try:
            value: T = adapter.validate_python([node.to_data()], context=_RULE_PARSERS)[0]
        except ValidationError as error:
            errors = error.errors(include_url=False)
            if not _restore_unquoted_text(node, errors):
                raise _make_config_error(model, node, key, errors) from None
        else:
            return cast("T", _resolve_paths(value, node))


def _restore_unquoted_text(root: Node, errors: list[ErrorDetails]) -> bool:
    """Where text is expected, treat an unquoted 3.10 or true as text. Return whether any was."""
    nodes = [
        _locate_error(root, error)[1] for error in errors if error["type"] in _EXPECTED_TEXT_ERRORS
    ]
    nodes = [node for node in nodes if node.unquoted_text and node.value != node.unquoted_text]
    for node in nodes:
        node.value = node.unquoted_text
    return bool(nodes)


def _resolve_paths(value: Any, node: Node | None) -> Any:
    if node is None:
        return value
    if isinstance(value, Path):
        return node.resolve_path(value)
    if not (children := node.children):
        return value
    if type(value) in (tuple, list):
        items = enumerate(value)
        return type(value)(_resolve_paths(item, children.get(index)) for index, item in items)
    if dataclasses.is_dataclass(value):
        for key, field in get_fields_by_key(value).items():
            resolved = _resolve_paths(getattr(value, field.name), children.get(key))
            object.__setattr__(value, field.name, resolved)  # It is frozen, but not yet shared.
    return value


def _locate_error(node: Node, error: ErrorDetails) -> tuple[Key, Node]:
    key: Key = ()
    for part in error["loc"][1:]:
        if child := node.find(part):  # The other parts name the members of unions.
            key, node = (*key, part), child
    return key, node


def _make_config_error(
    model: Any, root: Node, prefix: Key, errors: list[ErrorDetails]
) -> ConfigError:
    # A misspelled key is the cause of a missing one. Of a union's errors, the deepest belongs to
    # the member that was intended.
    error = min(
        errors,
        key=lambda error: (
            error["type"] != _UNKNOWN_KEY_ERROR,
            -len(_locate_error(root, error)[0]),
        ),
    )
    key, node = _locate_error(root, error)
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InvalidManifest):
        node = node.find(*cause.location) or node
        return node.make_error(cause.reason, (*prefix, *key, *cause.location))
    if isinstance(cause, ConfigError) and cause.key:  # Raised by the dataclass's `__post_init__`.
        name = cause.key.rpartition(".")[2]
        return (node.find(name) or node).make_error(cause.reason, (*prefix, *key, name))
    if error["type"] == "missing":
        return node.make_error("this key is required", (*prefix, *key, error["loc"][-1]))
    if error["type"] == _UNKNOWN_KEY_ERROR:
        return node.make_error(_describe_unknown_key(model, key, prefix), (*prefix, *key))
    return node.make_error(_describe_error(error, node), (*prefix, *key))


def _describe_error(error: ErrorDetails, node: Node) -> str:
    error_type, context, actual = error["type"], error.get("ctx", {}), _describe_value(node)
    if error_type == "value_error":
        return str(context["error"])
    if error_type == "literal_error":
        names = re.findall(r"'(.*?)'", context["expected"])
        return f"{actual} is not known. {suggest_name(node.value, names)}"
    if error_type in _EXPECTED_LIST_ERRORS:
        hint = "Write the items in brackets, as in [a, b], or each on a line after '- '"
        return f"expected a list, found {actual}. {hint}"
    if error_type in _EXPECTED_MAPPING_ERRORS:
        return f"expected a mapping (key: value, with a space after the colon), found {actual}"
    if error_type in _EXPECTED_TEXT_ERRORS and node.value is None:
        return "expected text, found nothing"
    if error_type in _EXPECTED_TEXT_ERRORS:
        return f"expected text, found {actual}. Put it in quotes"
    return f"{error['msg'].replace('Input should be', 'expected')}; found {actual}"


def _describe_value(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return "a mapping" if isinstance(node.value, dict) else "a list"
    return "nothing" if node.value is None else repr(node.value)[:80]


def _describe_unknown_key(model: Any, key: Key, prefix: Key) -> str:
    valid_keys = list(_list_keys(model))
    if same_name := [format_key((*prefix, *valid)) for valid in valid_keys if valid[-1] == key[-1]]:
        return f"unknown key here. Did you mean {' or '.join(same_name)}?"
    parent = tuple(0 if isinstance(part, int) else part for part in key[:-1])
    if siblings := [str(valid[-1]) for valid in valid_keys if valid[:-1] == parent]:
        return f"unknown key. {suggest_name(key[-1], siblings)}"
    return "unknown key. This section accepts no other keys."


def _list_keys(annotation: Any, key: Key = ()) -> Iterator[Key]:
    """Yield every key that `annotation` accepts, at any depth. 0 stands for any list index."""
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _list_keys(annotation.__value__, key)
    elif origin is Annotated:
        yield from _list_keys(get_args(annotation)[0], key)
    elif isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        if len(key) < _MAX_SUGGESTION_DEPTH:
            annotations = get_type_hints(annotation)
            for name, field in get_fields_by_key(annotation).items():
                yield (*key, name)
                yield from _list_keys(annotations[field.name], (*key, name))
    elif origin not in (dict, Mapping):
        for argument in get_args(annotation):
            yield from _list_keys(argument, key if origin is Union else (*key, 0))

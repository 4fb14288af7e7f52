"""Merges a config layer into the layers before it."""

import dataclasses

from seamkit.config.fields import get_values_by_key
from seamkit.config.nodes import Key, Node, build_tree

_ACCUMULATING_KEYS = (("policy", "deny"), ("policy", "ask"))
_SECTION_KEYS = (
    "provider",
    "policy",
    "policy.allow",
    "policy.limits",
    "env",
    "env.set",
    "shell",
    "llm",
)


def merge_nodes(old: Node | None, new: Node, key: Key = ()) -> Node | None:
    """Return the merged node at `key`, or None if the key reverts to its default.

    Mappings merge by key, null restores the default, and any other value replaces the old one.
    Rules under deny and ask only accumulate.
    """
    if new.is_omitted:
        _check_may_be_omitted(new, key)
        return old
    if new.value is None:
        return old and _keep_accumulated_rules(old, key)
    if isinstance(new.value, dict):
        return _merge_mappings(old, new, key)
    if old and key[:2] in _ACCUMULATING_KEYS and isinstance(new.value, list) and len(key) == 3:
        return old.with_value([*old.value, *new.value])
    return new


def _merge_mappings(old: Node | None, new: Node, key: Key) -> Node:
    if old and dataclasses.is_dataclass(old.value):  # A provider or a route, passed as an object.
        old = build_tree({"type": type(old.value), **get_values_by_key(old.value)}, old)
    merged = dict(old.value) if old and isinstance(old.value, dict) else {}
    if _changes_type(merged, new, key):
        merged = {}
    for name, node in new.value.items():
        # Inside a route, null may be a value to send to the model's API.
        is_literal_null = key[:1] == ("llm",) and len(key) > 2 and node.value is None
        merged[name] = (
            node if is_literal_null else merge_nodes(merged.get(name), node, (*key, name))
        )
    return new.with_value({name: node for name, node in merged.items() if node})


def _changes_type(old: dict[str, Node], new: Node, key: Key) -> bool:
    has_type_key = key == ("provider",) or key[:-1] == ("llm",)
    old_type, new_type = old.get("type"), new.find("type")
    return bool(has_type_key and old_type and new_type and old_type.value != new_type.value)


def _check_may_be_omitted(node: Node, key: Key) -> None:
    """Allow a section whose lines are all commented out. Any other omitted value is ambiguous."""
    if key[:2] not in _ACCUMULATING_KEYS and ".".join(map(str, key)) not in _SECTION_KEYS:
        problem = 'has no value. Write one, or [] or "" for none, or null for the default'
        raise node.make_error(problem, key)


def _keep_accumulated_rules(old: Node, key: Key) -> Node | None:
    if key == ("policy",):
        return old.with_value(
            {name: node for name, node in old.value.items() if (*key, name) in _ACCUMULATING_KEYS}
        )
    return old if key[:2] in _ACCUMULATING_KEYS else None

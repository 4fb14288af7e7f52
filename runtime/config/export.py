"""Converts a `Config` to nodes, to print it or to merge further layers into it."""

import dataclasses
from pathlib import Path
from typing import Any

from seamkit.capabilities.provider import Provider
from seamkit.capabilities.settings import PolicySettings
from seamkit.config.fields import get_values_by_key
from seamkit.config.model import Config, PluginEntry
from seamkit.config.nodes import Node, build_tree, format_key
from seamkit.providers.registry import get_provider_name, load_provider_class


def export_config(config: Config) -> Node:
    """Return a layer that contains every value, including defaults, each with its origin."""
    data = _export_value(config) | {
        "provider": _export_provider(config.provider),
        "policy": _export_policy(config.policy),
        "plugins": [
            _export_plugin(entry, config.origins.get(f"plugins[{index}]", "default"))
            for index, entry in enumerate(config.plugins)
        ],
        "llm": {
            name: route if hasattr(route, "generate") else _export_value(route)
            for name, route in config.llm.items()
        },
        "audit": config.audit or False,
    }
    root = build_tree(data, Node(None))
    for key, node in root.walk():
        node.file = node.file or config.origins.get(format_key(key), "default")
    return root


def _export_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {key: _export_value(item) for key, item in get_values_by_key(value).items()}
    return sorted(value) if isinstance(value, frozenset) else value


def _export_provider(provider: Provider) -> Any:
    name = get_provider_name(provider)
    if load_provider_class(name) is not type(provider):  # The class is not registered.
        return provider
    return {"type": name, **_export_value(provider)}


def _export_policy(policy: PolicySettings) -> dict[str, Any]:
    """Export each rule once, with its origin, and omit the lists that are unset."""
    lists: dict[str, dict[str, list[Node]]] = {"allow": {}}
    for rule in policy.rules:
        node = Node(rule.pattern, rule.origin or "code")
        lists.setdefault(rule.effect, {}).setdefault(rule.kind, []).append(node)
    lists["allow"] |= {
        kind: [] for kind in sorted(policy.explicit_allow_kinds - set(lists["allow"]))
    }
    values = _export_value(policy).items()
    return lists | {key: value for key, value in values if key not in ("allow", "deny", "ask")}


def _export_plugin(entry: PluginEntry, origin: str) -> Node:
    data = _export_value(entry) | {"use": entry.use and str(entry.use)}
    data = {key: value for key, value in data.items() if value}
    location = Node(None, origin, base_directory=entry.base_directory or Path())
    return build_tree(data["use"] if list(data) == ["use"] else data, location)

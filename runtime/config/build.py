"""Merges layers into a `Config`, and sets the fields that depend on where a value was written."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from seamkit.capabilities.provider import Provider
from seamkit.config.layers import merge_nodes
from seamkit.config.model import Config, PluginEntry
from seamkit.config.nodes import Node, format_key, suggest_name
from seamkit.config.validation import validate_node
from seamkit.providers.registry import get_provider_name, list_provider_names, load_provider_class
lazy from seamkit.capabilities.llm import Model, Route


def build_config(layers: Iterable[Node], files: Iterable[Path]) -> Config:
    root, config = Node({}), Config()
    for layer in layers:
        # Validate after each layer, so that a later layer cannot hide an error.
        root = merge_nodes(root, layer) or root
        config = validate_node(Config, root)
    config = replace(
        config,
        provider=_build_provider(root.find("provider") or Node({})),
        policy=replace(config.policy, origins=_find_rule_origins(root)),
        plugins=tuple(
            _resolve_plugin_paths(entry, root.find("plugins", index))
            for index, entry in enumerate(config.plugins)
        ),
        llm={name: _build_route(name, root.value["llm"].value[name]) for name in config.llm},
        files=tuple(dict.fromkeys(files)),
        workspace_alias=_get_unresolved_path(root.find("workspace")) if config.workspace else None,
        origins={format_key(key): node.origin for key, node in root.walk()},
    )
    _check_disposable(config, root)
    return config


def _get_unresolved_path(node: Node | None) -> Path | None:
    return (node.base_directory / Path(node.value).expanduser()).absolute() if node else None


def _build_provider(node: Node) -> Provider:
    if hasattr(node.value, "connect"):
        provider: Provider = node.value
        return provider
    if not isinstance(node.value, dict):
        raise node.make_error(
            "expected a mapping, as in {type: docker, image: NAME}", ("provider",)
        )
    settings = dict(node.value)
    if settings and "type" not in settings:
        problem = f"this key is required. Choose from: {', '.join(list_provider_names())}."
        raise node.make_error(problem, ("provider", "type"))
    type_node = settings.pop("type", Node("local"))
    name = type_node.to_data()
    provider_type: type[Provider] | None
    provider_type = name if isinstance(name, type) else load_provider_class(str(name))
    if provider_type is None:
        problem = f"{name!r:.80} is not known. {suggest_name(name, list_provider_names())}"
        raise type_node.make_error(problem, ("provider", "type"))
    return validate_node(provider_type, node.with_value(settings), ("provider",))


def _build_route(name: str, node: Node) -> Route | Model:
    if hasattr(node.value, "generate"):
        model: Model = node.value
        return model
    return validate_node(Route, node, ("llm", name))


def _find_rule_origins(root: Node) -> dict[tuple[str, str, str], str]:
    origins: dict[tuple[str, str, str], str] = {}
    for key, node in (root.find("policy") or Node({})).walk():
        match key:
            case (str(effect), str(kind), int()):
                origins.setdefault((effect, kind, node.value), node.origin)
    return origins


def _resolve_plugin_paths(entry: PluginEntry, node: Node | None) -> PluginEntry:
    if node is None:  # A default plugin.
        return entry
    if isinstance(entry.use, str) and _is_path(entry.use):
        entry = replace(entry, use=node.resolve_path(entry.use))
    return replace(entry, base_directory=node.resolve_path("."))


def _is_path(use: str) -> bool:
    return "/" in use or use.startswith((".", "~")) or use.endswith((".yaml", ".yml"))


def _check_disposable(config: Config, root: Node) -> None:
    if config.policy.disposable and (name := get_provider_name(config.provider)) in (
        "local",
        "ssh",
    ):
        problem = (
            f"this makes the whole target writable, and the {name} provider's is not disposable. "
            "Use a container, as with --set provider.type=docker"
        )
        raise root.value["policy"].value["disposable"].make_error(problem, ("policy", "disposable"))

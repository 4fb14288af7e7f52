"""Sorts plugins topologically: each starts after the providers of the services that it needs."""

from collections.abc import Collection, Iterable, Sequence

from seamkit.capabilities.errors import ConfigError
from seamkit.plugins.discovery import Plugin

SEAM_NAMES = ("fs", "subprocess", "shell", "llm")
ROUTE_SERVICE_PREFIX = "llm."
"""The route NAME is the service llm.NAME, and a model provided as llm.NAME becomes that route."""


def sort_plugins(plugins: Sequence[Plugin], route_names: Iterable[str]) -> list[Plugin]:
    """Return `plugins` in start order. The sort is stable.

    Plugins in other processes start last, after every guard is installed.
    """
    sandbox_services = [*SEAM_NAMES, *(ROUTE_SERVICE_PREFIX + name for name in route_names)]
    providers = _map_service_providers(plugins, sandbox_services)
    ordered: dict[str, Plugin] = {}

    def visit_plugin(plugin: Plugin, dependency_path: dict[str, str]) -> None:
        """`dependency_path` maps each plugin being visited to a description of its open need."""
        if plugin.name in dependency_path:
            cycle = list(dependency_path.values())[list(dependency_path).index(plugin.name) :]
            raise ConfigError(f"the needs are circular: {'; '.join(cycle)}", key="plugins")
        if plugin.name in ordered:
            return
        for service in plugin.manifest.needs:
            if service in providers:
                edge = f"{plugin.name} needs {service} from {providers[service].name}"
                visit_plugin(providers[service], {**dependency_path, plugin.name: edge})
            elif service not in sandbox_services:
                raise ConfigError(
                    f"the plugin {plugin.name} needs {service}, which nothing provides. "
                    f"Available services: {', '.join([*sandbox_services, *providers])}.",
                    key="plugins",
                )
        ordered[plugin.name] = plugin

    for plugin in sorted(plugins, key=lambda plugin: not plugin.is_in_process):
        visit_plugin(plugin, {})
    return list(ordered.values())


def _map_service_providers(
    plugins: Sequence[Plugin], sandbox_services: Collection[str]
) -> dict[str, Plugin]:
    providers: dict[str, Plugin] = {}
    plugin_names = set()
    for plugin in plugins:
        if plugin.name in plugin_names:
            raise ConfigError(f"two plugins are called {plugin.name}", key="plugins")
        plugin_names.add(plugin.name)
        for service in plugin.manifest.provides:
            if service in sandbox_services or service in providers:
                first = providers[service].name if service in providers else "the sandbox"
                raise ConfigError(
                    f"{first} and {plugin.name} both provide {service}", key="plugins"
                )
            providers[service] = plugin
    return providers

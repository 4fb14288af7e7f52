"""Finds a provider's class by the name that the config gives as `provider.type`."""

lazy import pkgutil
lazy from importlib.metadata import entry_points

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.provider import Provider

BUILTIN_PROVIDERS = {
    "local": "seamkit.providers.local:Local",
    "docker": "seamkit.providers.docker:Docker",
    "ssh": "seamkit.providers.ssh:SSH",
    "command": "seamkit.providers.command:Command",
    "e2b": "seamkit.providers.e2b:E2B",
}


def list_provider_names() -> list[str]:
    return list(BUILTIN_PROVIDERS | _find_installed_providers())


def load_provider_class(name: str) -> type[Provider] | None:
    """Import only the provider `name`. An installed package cannot replace a built-in one."""
    import_path = BUILTIN_PROVIDERS.get(name) or _find_installed_providers().get(name)
    if import_path is None:
        return None
    try:
        provider_type: type[Provider] = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"the provider {name} ({import_path}) does not load: {error}") from error
    return provider_type


def get_provider_name(provider: Provider) -> str:
    """Return the `provider.type` of `provider`, or its class name if it is not registered."""
    provider_type = type(provider)
    for name, import_path in BUILTIN_PROVIDERS.items():
        module, _, attribute = import_path.partition(":")
        if provider_type.__name__ == attribute and provider_type.__module__.startswith(module):
            return name
    names = {
        import_path.rpartition(":")[2]: name
        for name, import_path in _find_installed_providers().items()
    }
    return names.get(provider_type.__name__, provider_type.__name__)


def _find_installed_providers() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="seamkit.providers")}

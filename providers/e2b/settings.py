"""The config keys of the `e2b` provider."""

from dataclasses import dataclass

from seamkit.capabilities.errors import ConfigError


@dataclass(frozen=True)
class E2BSettings:
    template: str = "base"
    api_key_env: str = "E2B_API_KEY"
    """The environment variable that holds the API key. Do not put the key in a config file."""
    domain: str | None = None
    api_url: str | None = None
    sandbox_url: str | None = None
    lifetime: int = 300
    """The sandbox's timeout in seconds. The client renews it for as long as it runs."""
    setup: tuple[str, ...] = ()
    """Shell commands, run once as root and with internet access, before the worker starts."""
    directory: str | None = None
    python: str = "python3"

    def __post_init__(self) -> None:
        if self.lifetime < 1:
            raise ConfigError("must be at least 1 second", key="provider.lifetime")

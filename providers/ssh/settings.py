"""The config keys of the `ssh` provider."""

from dataclasses import dataclass
from pathlib import Path

from seamkit.capabilities.errors import ConfigError


@dataclass(frozen=True)
class SSHSettings:
    host: str
    """A name, an address or an alias from the ssh config, optionally after `user@`."""
    port: int | None = None
    user: str | None = None
    key_file: Path | None = None
    known_hosts: Path | None = None
    jump: str | None = None
    """As for `ssh -J`: [user@]host[:port], with commas between hops."""
    directory: str | None = None
    python: str = "python3"
    config_file: Path | None = None
    """Read in place of ~/.ssh/config, as for `ssh -F`."""

    def __post_init__(self) -> None:
        if self.port is not None and not 0 < self.port < 65536:
            raise ConfigError(f"{self.port} is not between 1 and 65535", key="provider.port")

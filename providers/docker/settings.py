"""The Docker provider's keys in the config."""

import posixpath
from dataclasses import dataclass
from typing import Literal

from seamkit.capabilities.errors import ConfigError

DEFAULT_IMAGE = "python:3.15-slim"
DEFAULT_DIRECTORY = "/workspace"


@dataclass(frozen=True)
class DockerSettings:
    image: str = DEFAULT_IMAGE
    user: str | int | None = None
    """The user of commands: a name, uid or "uid:gid". By default, the owner of a mounted
    workspace, or for a copy the image's user, with 1000 in place of root."""
    platform: str | None = None
    pull: Literal["missing", "always", "never"] = "missing"
    gpus: Literal["all"] | int | tuple[str, ...] | None = None
    """All of them, a number of them, or those with these ids."""
    setup: tuple[str, ...] = ()
    """Shell commands that run once, as root and unconfined. The result is cached as an image."""
    directory: str | None = None
    """The workspace's path in the container."""
    python: str | None = None
    """The image's own Python for the worker. By default one is found, or else mounted."""
    python_image: str | None = None
    """The image whose Python is mounted. By default, the host's is used if it is compatible."""
    host: str | None = None
    context: str | None = None
    mount: bool = False
    """Work in the host's directory instead of a private copy. A remote daemon gets a copy."""

    def __post_init__(self) -> None:
        if not self.image:
            raise ConfigError(f"name an image, such as {DEFAULT_IMAGE}", key="provider.image")
        if self.host and self.context:
            raise ConfigError("host and context both name a daemon; keep one", key="provider.host")
        if self.directory is not None and not is_normalized_path(self.directory.rstrip("/")):
            raise ConfigError(
                f"{self.directory!r} must be an absolute path below /, without . or ..",
                key="provider.directory",
            )


def is_normalized_path(path: str) -> bool:
    """Return whether `path` is absolute, is normalized, and is not the root directory."""
    return path.startswith("/") and posixpath.normpath("/" + path.lstrip("/")) == path != "/"

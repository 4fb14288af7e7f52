"""A container for each sandbox, with the worker as its main process."""

from seamkit.providers.docker.provider import Docker

__all__ = ["Docker"]

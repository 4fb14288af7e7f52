"""The provider for a machine that is reached by SSH. One session carries every call."""

from seamkit.providers.ssh.provider import SSH

__all__ = ["SSH"]

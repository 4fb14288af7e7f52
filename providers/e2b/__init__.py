"""The provider for a sandbox in E2B's cloud. It uses the official SDK."""

from seamkit.providers.e2b.provider import E2B

__all__ = ["E2B"]

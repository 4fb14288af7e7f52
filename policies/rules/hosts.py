"""Host patterns: a name, `*.name`, `*` or an IP address, each with an optional port."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from seamkit.capabilities.errors import ConfigError

_NAME_PATTERN = re.compile(r"\*|(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*")


@dataclass(frozen=True, slots=True)
class HostPattern:
    name: str
    port: int | None = None
    """None matches every port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ConfigError` if `text` is not a valid pattern."""
        if port_match := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", text):
            name, port = _normalize_host(port_match[1]), int(port_match[2])
        else:
            name, port = _normalize_host(text), None
        is_valid_name = _NAME_PATTERN.fullmatch(name) or _parse_address(name)
        if not is_valid_name or not (port is None or 0 < port < 65536):
            raise ConfigError(
                f"{text!r} is not a host. Write it as example.com, *.example.com, "
                "example.com:443 or an IP address, with no scheme or path"
            )
        return cls(name, port)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def is_address(self) -> bool:
        return _parse_address(self.name) is not None

    def matches_name(self, host: str) -> bool:
        """Return whether the pattern, as a deny or ask rule, covers `host` on some port."""
        return _matches_name(self.name, _normalize_host(host))

    def allows_host(self, host: str, port: int) -> bool:
        """Match as an allow rule: no wildcard covers localhost or a non-public address."""
        return self.port in (None, port) and _allows_name(self.name, _normalize_host(host))


def intersect_patterns(
    requested_patterns: Iterable[HostPattern], allowed_patterns: Iterable[HostPattern]
) -> list[HostPattern]:
    """Return patterns for the hosts and ports that are both requested and allowed."""
    patterns = []
    for allowed in allowed_patterns:
        for requested in requested_patterns:
            port = requested.port or allowed.port
            if allowed.port not in (None, port):
                continue
            if _allows_name(allowed.name, requested.name):
                patterns.append(HostPattern(requested.name, port))
            elif _allows_name(requested.name, allowed.name):
                patterns.append(HostPattern(allowed.name, port))
    return patterns


@lru_cache(1024)
def _normalize_host(host: str) -> str:
    """Return the canonical form of `host`, so that no other spelling bypasses a deny rule."""
    if address := _parse_address(host.removeprefix("[").removesuffix("]")):
        return str(getattr(address, "ipv4_mapped", None) or address)
    try:
        return host.encode("idna").decode().lower().rstrip(".")
    except UnicodeError:
        return host.lower().rstrip(".")


@lru_cache(1024)
def _parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _matches_name(pattern: str, name: str) -> bool:
    return name.endswith(pattern[1:]) if pattern.startswith("*") else name == pattern


def _allows_name(pattern: str, name: str) -> bool:
    if address := _parse_address(name):
        return pattern == name or (pattern == "*" and address.is_global)
    return pattern == name if name == "localhost" else _matches_name(pattern, name)

"""The proxy's outbound connections. Both the host name and its address must be allowed."""

import ipaddress
import socket
from collections.abc import Collection

import anyio
from anyio.abc import SocketStream

from seamkit.capabilities.errors import Denied
from seamkit.capabilities.guards import Enforcer, HostRequest

CONNECT_TIMEOUT = 15
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")


async def connect_to_host(
    enforcer: Enforcer, host: str, port: int, listed_hosts: Collection[str], *, approved: bool
) -> SocketStream:
    """Connect to the first allowed address of `host` that accepts the connection.

    `host` is resolved only once, so DNS rebinding cannot change the address after the check.
    """
    addresses = await resolve_allowed_addresses(
        enforcer, host, port, listed_hosts, approved=approved
    )
    last_error = OSError(f"{host} has no address")
    for address in addresses:
        try:
            with anyio.fail_after(CONNECT_TIMEOUT):
                return await anyio.connect_tcp(address, port)
        except OSError as error:
            last_error = error
    raise last_error


async def resolve_allowed_addresses(
    enforcer: Enforcer,
    host: str,
    port: int,
    listed_hosts: Collection[str],
    *,
    approved: bool = False,
) -> list[str]:
    """Return the allowed addresses of `host`. A non-public one must be in `listed_hosts`.

    Raises:
        Denied: `host` has addresses, but none is allowed.
    """
    address_infos = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(address for *_, (address, _) in address_infos))
    is_listed_localhost = host == "localhost" and host in listed_hosts
    candidates = [
        address
        for address in addresses
        if _is_public_address(address)
        or (is_listed_localhost and ipaddress.ip_address(address).is_loopback)
        or (address in listed_hosts and await _is_address_allowed(enforcer, host, port, address))
    ]
    if addresses and not candidates:
        raise Denied(
            f"connect {host}:{port} (it resolves to {addresses[0]}, which is not a public "
            f"address). To allow it, add {addresses[0]} to policy.allow.hosts.",
            rule="allow.hosts",
        )
    if candidates == [host]:
        return candidates
    return await _authorize_addresses(enforcer, host, port, candidates, approved)


async def _is_address_allowed(enforcer: Enforcer, host: str, port: int, address: str) -> bool:
    if address == host:  # The caller has authorized `host`.
        return True
    return await enforcer.is_allowed(HostRequest(enforcer.plugin, address, port), approved=True)


async def _authorize_addresses(
    enforcer: Enforcer, host: str, port: int, addresses: list[str], approved: bool
) -> list[str]:
    """Filter `addresses`: a rule on an address applies to every name that resolves to it."""
    requests = [HostRequest(enforcer.plugin, host, port, address) for address in addresses]
    allowed_addresses = [
        request.address
        for request in requests
        if await enforcer.is_allowed(request, approved=approved)
    ]
    if allowed_addresses or not requests:
        return allowed_addresses
    # Asks the approver, or raises `Denied` with the rule.
    async with enforcer.authorize_request(requests[0]):
        return addresses[:1]


def _is_public_address(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):  # It may embed an IPv4 address.
        nat64 = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64_NETWORK else None
        address = address.ipv4_mapped or address.sixtofour or nat64 or address
    return address.is_global and not address.is_multicast

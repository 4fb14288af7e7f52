"""TCP connections on the sandbox's loopback interface."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Empty, Operation, TypedDict

# The stream ids of the DATA frames that the worker sends.
CONNECTED_STREAM = 0
"""One placeholder byte, sent first: the connection is established."""
PAYLOAD_STREAM = 1
EOF_STREAM = 2
"""One placeholder byte: the peer in the sandbox has shut down its sending side."""


class ConnectRequest(TypedDict):
    port: int


ACCEPT = Operation("accept", Empty, Empty, in_executor=True, is_read_only=True)
"""Accept one connection on the compartment's proxy port, and relay it."""

CONNECT = Operation("connect", ConnectRequest, Empty, in_executor=True, is_read_only=True)
"""Connect to a port in the sandbox, and relay the connection."""

"""The methods that a confined plugin can call, derived from the Protocols in `capabilities`.

`exports` serves exactly these methods in the host, and `proxies` generates their stubs.
"""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, get_origin, get_protocol_members

from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Job, Session, Shell
from seamkit.capabilities.subprocess import Process, Subprocess

SEAM_PROTOCOLS: frozendict[str, type] = frozendict(
    fs=FileSystem, subprocess=Subprocess, shell=Shell, llm=LLM
)
"""Keyed by the attribute of `Context`."""
HANDLE_PROTOCOLS: frozendict[str, type] = frozendict(session=Session, process=Process, job=Job)
"""The objects that stay in the host, and that a plugin refers to by id."""

UNEXPORTED_METHODS: frozenset[object] = frozenset(
    {FileSystem.upload, FileSystem.download, Shell.session}
)
"""The plugin's process implements these itself.

In the host, `upload` and `download` would access the disk with the host's permissions. `session`
is not async, so it cannot wait for a response.
"""
CHUNKS_PARAMETER = "chunks"


class CallStyle(Enum):
    VALUE = auto()
    """The result is copied to the plugin."""
    HANDLE = auto()
    """The result stays in the host, and the plugin receives its id."""
    ITERATOR = auto()
    """Each call returns the next item, or None at the end."""
    OUTPUT_STREAM = auto()
    """The host enters a context manager, and passes each item to the plugin's callback."""
    INPUT_STREAM = auto()
    """The host fetches the items of the `chunks` argument from the plugin's callback."""


@dataclass(eq=False, repr=False)
class RemoteMethod:
    name: str
    signature: inspect.Signature
    """Without `self`."""
    style: CallStyle
    result_interface: str | None
    """A key of `HANDLE_PROTOCOLS` if `style` is HANDLE."""


def _describe_method(function: Callable[..., Any]) -> RemoteMethod:
    signature = inspect.signature(function)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    result_type = signature.return_annotation
    result_interface = next(
        (name for name, protocol in HANDLE_PROTOCOLS.items() if protocol is result_type), None
    )
    if get_origin(result_type) is AbstractAsyncContextManager:
        style = CallStyle.OUTPUT_STREAM
    elif get_origin(result_type) is AsyncIterator:
        style = CallStyle.ITERATOR
    elif CHUNKS_PARAMETER in signature.parameters:
        style = CallStyle.INPUT_STREAM
    else:
        style = CallStyle.HANDLE if result_interface else CallStyle.VALUE
    return RemoteMethod(function.__name__, signature, style, result_interface)


def _describe_protocol(protocol: type) -> frozendict[str, RemoteMethod]:
    members = {name: getattr(protocol, name, None) for name in get_protocol_members(protocol)}
    return frozendict(
        (name, _describe_method(member))
        for name, member in members.items()
        if inspect.isfunction(member)
        and not name.startswith("_")
        and member not in UNEXPORTED_METHODS
    )


INTERFACES = frozendict(
    (name, _describe_protocol(protocol))
    for name, protocol in (SEAM_PROTOCOLS | HANDLE_PROTOCOLS).items()
)
"""The exported methods, by interface name and then by method name."""

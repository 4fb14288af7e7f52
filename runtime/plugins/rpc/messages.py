"""The requests that the host and a confined plugin send to each other.

The dataclasses generate only `__init__`, because each further method slows a plugin's start.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False, repr=False)
class Initialize:
    """From the host: import the plugin, and return the declarations of its tools."""

    directory: str
    entry: str
    package: str | None
    import_path: str | None
    """Appended to `sys.path`. None for a single-file plugin."""
    cwd: str
    workspace: str
    tmp: str
    secrets: Mapping[str, str]


@dataclass(eq=False, repr=False)
class CallTool:
    """From the host: run a tool, and return its `ToolResult`."""

    name: str
    arguments: Mapping[str, Any]


@dataclass(eq=False, repr=False)
class InvokeCallback:
    """From the host: deliver a stream's next item, or fetch the next chunk to write."""

    callback_id: int | None
    arguments: Sequence[object] = ()


@dataclass(eq=False, repr=False)
class JobExited:
    """From the host: `Job.running` has become False."""

    object_id: int


@dataclass(eq=False, repr=False)
class CallMethod:
    """From the plugin: call a method of a seam, a session, a process or a job."""

    interface: str
    object_id: int
    method: str
    arguments: Mapping[str, Any]
    callback_id: int | None
    released_handles: Sequence[tuple[str, int]]
    """The interface and object id of each proxy that was deleted since the previous call."""


@dataclass(eq=False, repr=False)
class EndOfStream:
    """Ends the chunks of `write_stream`. With None, a faulty iterator could truncate the file."""

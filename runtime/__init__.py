"""Run an AI agent's tools in a sandbox.

The public API is the names in `__all__` and the modules `seamkit.adapters`, `.backends`, `.agent`,
`.llm` and `.testing`. Every other module is private.
"""

# The imports are lazy so that the command line and plugins load only the modules that they use.
lazy from seamkit.blocking.context import SyncContext
lazy from seamkit.blocking.sandbox import SyncSandbox, open_sync
lazy from seamkit.capabilities.context import Context
lazy from seamkit.capabilities.errors import (
    AlreadyExists,
    CannotEnforce,
    ConfigError,
    ConnectionLost,
    Denied,
    EditMismatch,
    FileChanged,
    FileError,
    InvalidArgument,
    IsADirectory,
    NoPermission,
    NotADirectory,
    NotFound,
    ProviderError,
    SandboxInUse,
    SandboxLost,
    SeamkitError,
    TimedOut,
)
lazy from seamkit.capabilities.guards import (
    CommandRequest,
    Denial,
    FileRequest,
    HostRequest,
    ModelRequest,
    Question,
    Request,
    ToolRequest,
)
lazy from seamkit.capabilities.llm import Message, ModelError
lazy from seamkit.capabilities.manifest import Filesystem, Manifest, Network
lazy from seamkit.capabilities.provider import Keeper, Launch, Link, Place, Provider
lazy from seamkit.capabilities.subprocess import Completed
lazy from seamkit.capabilities.tools import Image, Tool, ToolResult, tool
lazy from seamkit.config import Config, load_config
lazy from seamkit.core.narrowed import Narrowed
lazy from seamkit.core.sandbox import Sandbox, open, start
lazy from seamkit.plugins.host import PluginHost
lazy from seamkit.policies.approval import TerminalApprover
lazy from seamkit.policies.audit.reader import read_records as read_audit
lazy from seamkit.providers.transport.pipes import start_piped
lazy from seamkit.providers.transport.printable import PrintableLink
lazy from seamkit.providers.workspace.undo.report import UndoReport
lazy from seamkit.state.detached import Ref, destroy

__all__ = [
    "AlreadyExists",
    "CannotEnforce",
    "CommandRequest",
    "Completed",
    "Config",
    "ConfigError",
    "ConnectionLost",
    "Context",
    "Denial",
    "Denied",
    "EditMismatch",
    "FileChanged",
    "FileError",
    "FileRequest",
    "Filesystem",
    "HostRequest",
    "Image",
    "InvalidArgument",
    "IsADirectory",
    "Keeper",
    "Launch",
    "Link",
    "Manifest",
    "Message",
    "ModelError",
    "ModelRequest",
    "Narrowed",
    "Network",
    "NoPermission",
    "NotADirectory",
    "NotFound",
    "Place",
    "PluginHost",
    "PrintableLink",
    "Provider",
    "ProviderError",
    "Question",
    "Ref",
    "Request",
    "Sandbox",
    "SandboxInUse",
    "SandboxLost",
    "SeamkitError",
    "SyncContext",
    "SyncSandbox",
    "TerminalApprover",
    "TimedOut",
    "Tool",
    "ToolRequest",
    "ToolResult",
    "UndoReport",
    "destroy",
    "load_config",
    "open",
    "open_sync",
    "read_audit",
    "start",
    "start_piped",
    "tool",
]


def __dir__() -> list[str]:
    return __all__

"""Options for the Claude Agent SDK: `query(prompt=..., options=claude_agent_options(box))`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seamkit.capabilities.errors import InvalidArgument, require_extra
from seamkit.consumers.adapters.bridge import ToolBridge
from seamkit.consumers.loops import AnySandbox

with require_extra("claude-agent"):
    from claude_agent_sdk import ClaudeAgentOptions, McpSdkServerConfig

    from seamkit.consumers.mcp.server import MAX_MESSAGE_SIZE, SERVER_NAME, create_server

_DEFAULT_OPTIONS: dict[str, Any] = {
    # These disable what would bypass the sandbox: the built-in tools, the hooks and servers in a
    # settings file that the agent could write, and @file expansion in a prompt.
    "tools": [],
    "setting_sources": [],
    "strict_mcp_config": True,
    "verbatim_prompts": True,
    # The SDK's default limit is too small for one image.
    "max_buffer_size": MAX_MESSAGE_SIZE,
}


def claude_agent_options(box: AnySandbox, **options: Any) -> ClaudeAgentOptions:
    """Return `ClaudeAgentOptions(**options)` with the sandbox's tools instead of the built-ins."""
    base_options = ClaudeAgentOptions(**{**_DEFAULT_OPTIONS, **options})
    if not isinstance(base_options.mcp_servers, Mapping):
        raise InvalidArgument(
            "mcp_servers must be a dict, so that the sandbox's server can be added to it; "
            f"got {type(base_options.mcp_servers).__name__}"
        )
    # The SDK rejects elicitation requests, so approvals use the sandbox's approver.
    server = create_server(ToolBridge(box), elicit=False)
    server_config = McpSdkServerConfig(type="sdk", name=SERVER_NAME, instance=server)
    return replace(
        base_options,
        mcp_servers={**base_options.mcp_servers, SERVER_NAME: server_config},
        allowed_tools=[*base_options.allowed_tools, f"mcp__{SERVER_NAME}"],
    )

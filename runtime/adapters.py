"""Adapters that expose a sandbox's tools to agent frameworks.

Each name imports only its own framework, on first use. If the framework is not installed, that
raises `ConfigError` with the install command.
"""

from seamkit.consumers.adapters.formats import AnthropicTools, OpenAIChatTools, OpenAIResponsesTools
lazy from seamkit.consumers.adapters.claude_agent import claude_agent_options
lazy from seamkit.consumers.adapters.langchain import langchain_tools
lazy from seamkit.consumers.adapters.openai_agents import openai_agents_tools
lazy from seamkit.consumers.adapters.pydantic_ai import PydanticAIToolset
lazy from seamkit.consumers.mcp.server import create_server as mcp_server

__all__ = [
    "AnthropicTools",
    "OpenAIChatTools",
    "OpenAIResponsesTools",
    "PydanticAIToolset",
    "claude_agent_options",
    "langchain_tools",
    "mcp_server",
    "openai_agents_tools",
]

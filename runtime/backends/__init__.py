"""Backends that run a framework's tools in a sandbox.

Each name imports its framework on first use, and raises `ConfigError` if that is not installed.
"""

lazy from seamkit.backends.inspect import InspectSandbox
lazy from seamkit.backends.mini_swe_agent import MiniSweEnvironment
lazy from seamkit.consumers.backends.deepagents import DeepAgentsBackend
lazy from seamkit.consumers.backends.openai_agents import OpenAIAgentsSession
lazy from seamkit.consumers.backends.pydantic_ai import PydanticAIWorkspace

__all__ = [
    "DeepAgentsBackend",
    "InspectSandbox",
    "MiniSweEnvironment",
    "OpenAIAgentsSession",
    "PydanticAIWorkspace",
]

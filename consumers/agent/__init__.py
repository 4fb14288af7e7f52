"""A small agent whose only state is an append-only log. Nothing else depends on it."""

from seamkit.consumers.agent.agent import Agent, Hooks
from seamkit.consumers.agent.delegation import delegate
from seamkit.consumers.agent.log import fork, read_log
from seamkit.consumers.agent.replay import replay
from seamkit.consumers.agent.state import State, requests
from seamkit.consumers.agent.tools import plan
from seamkit.consumers.agent.types import Result, Settings

__all__ = [
    "Agent",
    "Hooks",
    "Result",
    "Settings",
    "State",
    "delegate",
    "fork",
    "plan",
    "read_log",
    "replay",
    "requests",
]

"""The public names of the built-in agent."""

from seamkit.consumers.agent import (
    Agent,
    Hooks,
    Result,
    Settings,
    State,
    delegate,
    fork,
    plan,
    read_log,
    replay,
    requests,
)
from seamkit.state.sessions import find_log, new_log

__all__ = [
    "Agent",
    "Hooks",
    "Result",
    "Settings",
    "State",
    "delegate",
    "find_log",
    "fork",
    "new_log",
    "plan",
    "read_log",
    "replay",
    "requests",
]

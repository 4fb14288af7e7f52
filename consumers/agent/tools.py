"""Tools that act on the agent itself. Their first argument is the agent, not a context."""

from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

from seamkit.capabilities.tools import Tool, tool


def bind_to_agent(agent_tool: Tool, agent: object) -> Tool:
    """Return a tool that the sandbox can authorize and run, and that receives `agent`."""

    @wraps(agent_tool.function)
    async def call_with_agent(context: object, /, **arguments: Any) -> Any:
        return await agent_tool.function(agent, **arguments)

    return replace(agent_tool, function=call_with_agent)


@dataclass(frozen=True)
class PlanStep:
    text: str
    done: bool = False


@tool(read_only=True)
async def plan(agent: Any, steps: list[PlanStep]) -> str:
    """Record your whole plan, replacing the last. It is kept when older messages are removed."""
    agent.record(
        "plan", steps=[{"text": agent.redact(step.text), "done": step.done} for step in steps]
    )
    return f"{sum(step.done for step in steps)} of {len(steps)} steps are done."

"""The sub-agent tool. The sandbox computes the sub-agent's grant, within its parent's."""

import secrets
from dataclasses import replace
from functools import partial
from typing import Any

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.llm import Delta, Retry
from seamkit.capabilities.manifest import Filesystem, Manifest, Permission
from seamkit.capabilities.tools import ToolResult, tool
from seamkit.consumers.agent.agent import Agent
from seamkit.consumers.agent.log import Entry


@tool
async def delegate(
    agent: Agent,
    task: str,
    read: tuple[str, ...] = (".",),
    write: tuple[str, ...] = (),
    shell: bool = False,
) -> ToolResult:
    """Give a self-contained task to a sub-agent with an empty context, and get its answer.

    It may read and write only the paths that you list, and run commands only if shell is true.
    It has no network, and never more access than you have.
    """
    box: Any = agent.box
    if not hasattr(box, "narrowed"):
        raise InvalidArgument("this sandbox cannot narrow its grant, so it has no sub-agents")
    if agent.has_reached_limit:
        raise InvalidArgument("no steps or tokens are left for a sub-agent")
    settings = replace(
        agent.settings,
        verify="",
        max_steps=agent.remaining_steps,
        max_tokens=agent.remaining_tokens,
        tools=[agent_tool for agent_tool in agent.settings.tools if agent_tool is not delegate],
    )
    parent_path = agent.log.path
    log = parent_path.with_name(f"{parent_path.stem}.sub-{secrets.token_hex(3)}.jsonl")
    async with box.narrowed(_build_manifest(read, write, shell)) as narrowed_box:
        with Agent(
            narrowed_box, log, settings, on_event=_ParentLogForwarder(agent, log.name)
        ) as child:
            result = await child.run(task)
    if result.status != "unverified":
        return ToolResult(f"The sub-agent did not finish ({result.status}).", is_error=True)
    return ToolResult(result.text)


class _ParentLogForwarder:
    """Copies a sub-agent's entries to the parent's log, for limits, replay and the report."""

    def __init__(self, parent_agent: Agent, log_name: str) -> None:
        self._record = partial(parent_agent.record, log=log_name)
        self._current_call: Entry = {}

    def __call__(self, event: Entry | Delta | Retry) -> None:
        if not isinstance(event, dict):
            return
        flags = {key: True for key in ("summary", "calls_redacted") if key in event}
        match event["type"]:
            case "reply":
                self._record("delegated", reply=event["reply"], **flags)
            case "summary":
                self._record("delegated", reply=event["reply"], summary=True)
            case "overflow":
                self._record("overflow", error=event["error"], **flags)
            case "call":
                self._current_call = event
            case "result":
                self._record("delegated_call", call=self._current_call, result=event)


def _build_manifest(read: tuple[str, ...], write: tuple[str, ...], shell: bool) -> Manifest:
    permissions: list[Permission] = ["model.invoke", "fs.read"]
    if write:
        permissions.append("fs.write")
    if shell:
        permissions.append("shell.run")
    return Manifest("sub-agent", permissions=tuple(permissions), filesystem=Filesystem(read, write))

"""A fake sandbox, script builders and log helpers for tests of the agent."""

import json

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.subprocess import Completed
from seamkit.capabilities.tools import Tool, ToolResult, tool
from seamkit.consumers.agent import read_log
from seamkit.core.tool_execution import create_error_result, execute_tool
from seamkit.providers.llm.routes import Routes
from seamkit.providers.llm.scripted import Scripted
from tests.support.recording_enforcer import RecordingEnforcer


@tool
async def emit(ctx, size: int = 1, path: str = "") -> str:
    """Return that many characters."""


def build_emit_call(size=1, **arguments):
    return {"tool": "emit", "arguments": {"size": size, **arguments}}


def build_tool_call(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def read_entries(log, entry_type):
    return [entry for entry in read_log(log) if entry["type"] == entry_type]


def assert_well_formed(prompt):
    """Assert that each tool call is followed by its result, in order."""
    pending_ids = []
    for message in prompt.messages:
        if message.role == "tool":
            assert message.tool_call_id == pending_ids.pop(0)
        else:
            assert not pending_ids
            pending_ids = [call.id for call in message.tool_calls]
    assert not pending_ids


class FakeSandbox:
    """Implements the tools, shell and LLM seams in memory. Commands exit with `exit_codes`."""

    def __init__(self, script, exit_codes=(), on_tool_call=lambda: None, **routes):
        self.model = Scripted(script)
        self.llm = Routes({"default": self.model, **routes}).create_llm(RecordingEnforcer())
        self.tools = self.shell = self
        self.calls, self.exit_codes, self.on_tool_call = [], list(exit_codes), on_tool_call
        self.services = {}

    def list(self):
        return [emit]

    async def call(self, name, arguments):
        if isinstance(name, Tool):
            try:
                return await execute_tool(name, None, name.argument_validator.validate(arguments))
            except InvalidArgument as error:
                return create_error_result(error)
        self.calls.append(json.loads(arguments))
        self.on_tool_call()
        return ToolResult("x" * self.calls[-1]["size"])

    async def run(self, command, timeout=None):
        return Completed(self.exit_codes.pop(0) if self.exit_codes else 0, stdout=b"checked")

    def get_prompt_texts(self, request_index=-1):
        return [message.content for message in self.model.prompts[request_index].messages[1:]]

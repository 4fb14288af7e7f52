"""Tools for the OpenAI Agents SDK: `Agent(..., tools=openai_agents_tools(box))`."""

from seamkit.capabilities.errors import require_extra
from seamkit.capabilities.tools import Tool
from seamkit.consumers.adapters.bridge import ToolBridge
from seamkit.consumers.images import encode_data_url
from seamkit.consumers.loops import AnySandbox

with require_extra("openai-agents"):
    import agents

type _OutputParts = list[agents.ToolOutputText | agents.ToolOutputImage]


def openai_agents_tools(box: AnySandbox) -> list[agents.Tool]:
    """Return a function tool for each tool that the sandbox currently has."""
    bridge = ToolBridge(box)
    return [_convert_tool(bridge, tool) for tool in bridge.list()]


def _convert_tool(bridge: ToolBridge, tool: Tool) -> agents.FunctionTool:
    async def invoke_tool(_: object, arguments: str) -> str | _OutputParts:
        result = await bridge.call(tool.name, arguments)
        if not result.images:
            return result.text
        text_parts: _OutputParts = [agents.ToolOutputText(text=result.text)] if result.text else []
        return text_parts + [
            agents.ToolOutputImage(image_url=encode_data_url(image)) for image in result.images
        ]

    # A strict schema cannot have optional arguments. The sandbox validates the arguments.
    return agents.FunctionTool(
        tool.name, tool.description, tool.input_schema, invoke_tool, strict_json_schema=False
    )

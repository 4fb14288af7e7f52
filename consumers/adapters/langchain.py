"""Tools for LangChain and LangGraph: `create_agent(model, langchain_tools(box))`."""

from typing import Any

from seamkit.capabilities.errors import require_extra
from seamkit.capabilities.tools import ToolResult
from seamkit.consumers.adapters.bridge import ToolBridge
from seamkit.consumers.images import encode_base64
from seamkit.consumers.loops import AnySandbox

with require_extra("langchain"):
    from langchain_core.tools import BaseTool, ToolException

type _Content = str | list[dict[str, Any]]


def langchain_tools(box: AnySandbox) -> list[BaseTool]:
    """Return a LangChain tool for each tool that the sandbox currently has."""
    bridge = ToolBridge(box)
    return [
        _SandboxTool(
            name=tool.name,
            description=tool.description,
            args_schema=tool.input_schema,
            handle_tool_error=True,
            bridge=bridge,
        )
        for tool in bridge.list()
    ]


class _SandboxTool(BaseTool):
    """Not a `StructuredTool`, which would intercept a tool argument named `config`."""

    bridge: ToolBridge

    def _run(self, /, **arguments: Any) -> _Content:
        return _convert_result(self.bridge.call_sync(self.name, arguments))

    async def _arun(self, /, **arguments: Any) -> _Content:
        return _convert_result(await self.bridge.call(self.name, arguments))


def _convert_result(result: ToolResult) -> _Content:
    if result.is_error:
        raise ToolException(result.text)
    if not result.images:
        return result.text
    text_blocks = [{"type": "text", "text": result.text}] if result.text else []
    return text_blocks + [
        {"type": "image", "base64": encode_base64(image), "mime_type": image.media_type}
        for image in result.images
    ]

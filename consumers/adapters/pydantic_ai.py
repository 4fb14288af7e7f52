"""A toolset for Pydantic AI: `Agent(..., toolsets=[PydanticAIToolset(box)])`."""

from typing import Any

from seamkit.capabilities.errors import require_extra
from seamkit.capabilities.tools import Tool
from seamkit.consumers.adapters.bridge import ToolBridge
from seamkit.consumers.loops import AnySandbox

with require_extra("pydantic-ai"):
    from pydantic_ai import BinaryContent, RunContext, ToolDefinition
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_core import SchemaValidator, core_schema

# The sandbox validates the arguments, with more detailed error messages.
_ANY_DICT_VALIDATOR = SchemaValidator(core_schema.dict_schema())


class PydanticAIToolset(AbstractToolset[Any]):
    """Lists the tools at each step, so it reflects plugins that are loaded or unloaded."""

    def __init__(self, box: AnySandbox, *, id: str = "seamkit") -> None:
        self._bridge = ToolBridge(box)
        self._id = id

    @property
    def id(self) -> str:
        return self._id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            tool.name: ToolsetTool(
                toolset=self,
                tool_def=_create_definition(tool),
                max_retries=ctx.max_retries,
                args_validator=_ANY_DICT_VALIDATOR,
            )
            for tool in self._bridge.list()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str | list[str | BinaryContent]:
        result = await self._bridge.call(name, tool_args)
        if result.is_error:
            # Not ModelRetry: a few failing commands would exhaust the retries and end the run.
            raise ToolFailed(result.text)
        images = [BinaryContent(image.data, media_type=image.media_type) for image in result.images]
        return [result.text, *images] if images else result.text


def _create_definition(tool: Tool) -> ToolDefinition:
    return ToolDefinition(
        name=tool.name,
        description=tool.description,
        parameters_json_schema=tool.input_schema,
        sequential=not tool.read_only,
    )

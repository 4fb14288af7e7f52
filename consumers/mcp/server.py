"""The MCP server, independent of the transport."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from seamkit.capabilities.tools import Tool, ToolResult, Tools
from seamkit.consumers.images import encode_base64
from seamkit.consumers.mcp.calls import CallManager

SERVER_NAME = "seamkit"
MAX_MESSAGE_SIZE = 32 << 20

_INSTRUCTIONS = (
    "These tools work in a sandbox. Paths are relative to its workspace. "
    'A result that starts with "Denied:" names a rule that the user set: '
    "tell the user, and do not look for a way around it."
)

type _RequestContext = ServerRequestContext[CallManager]


def create_server(tools: Tools, *, elicit: bool = True) -> Server[CallManager]:
    """Return an SDK server for `tools`. Stopping it cancels its calls; the sandbox stays open.

    With `elicit`, a client that supports elicitation replaces the sandbox's approver.
    """
    return _ToolServer(tools, elicit=elicit)


class _ToolServer(Server[CallManager]):
    def __init__(self, tools: Tools, *, elicit: bool) -> None:
        self._tools = tools
        self._elicit = elicit
        self._subscription_bus = InMemorySubscriptionBus()
        super().__init__(
            SERVER_NAME,
            version=version("seamkit"),
            instructions=_INSTRUCTIONS,
            lifespan=self._run_lifespan,
            get_tool_input_schema=self._find_input_schema,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._subscription_bus),
        )
        self.middleware.clear()  # Disables the SDK's tracing.
        self.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._notify_legacy_client
        )

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))

    @asynccontextmanager
    async def _run_lifespan(self, _: object) -> AsyncIterator[CallManager]:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(
                self._watch_tools, lambda: self._subscription_bus.publish(ToolsListChanged())
            )
            yield CallManager(self._tools, task_group, elicit=self._elicit)
            task_group.cancel_scope.cancel()

    async def _notify_legacy_client(self, ctx: _RequestContext, _: object) -> None:
        """Send tool list changes until disconnection. Before 2026-07-28, nothing subscribes."""
        await self._watch_tools(ctx.session.send_tool_list_changed)

    async def _watch_tools(self, send_notification: Callable[[], Awaitable[None]]) -> None:
        def queue_change() -> None:
            with suppress(anyio.WouldBlock):  # One notification covers any number of changes.
                send_stream.send_nowait(None)

        send_stream, receive_stream = anyio.create_memory_object_stream[None](1)
        with send_stream, receive_stream, self._tools.watch(queue_change):
            async for _ in receive_stream:
                await send_notification()

    def _find_input_schema(self, name: str) -> dict[str, Any] | None:
        return next((tool.input_schema for tool in self._tools.list() if tool.name == name), None)

    async def _list_tools(self, ctx: _RequestContext, _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_convert_tool(tool) for tool in self._tools.list()])

    async def _call_tool(
        self, ctx: _RequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        response = await ctx.lifespan_context.handle_request(ctx, params)
        return convert_result(response) if isinstance(response, ToolResult) else response


def _convert_tool(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema={"type": "object", **tool.input_schema},
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only,
            destructive_hint=not tool.read_only,
            idempotent_hint=tool.idempotent,
        ),
    )


def convert_result(result: ToolResult) -> types.CallToolResult:
    content: list[types.ContentBlock] = [
        types.ImageContent(data=encode_base64(image), mime_type=image.media_type)
        for image in result.images
    ]
    if result.text or not content:
        content.insert(0, types.TextContent(text=result.text))
    return types.CallToolResult(content=content, is_error=result.is_error)

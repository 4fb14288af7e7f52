"""A minimal MCP client for an untrusted server on stdio."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from seamkit.capabilities.errors import InvalidArgument, ProviderError, SeamkitError
from seamkit.capabilities.tools import Image, ToolResult
from seamkit.plugins.declarations import (
    MAX_TOOLS,
    ToolDeclaration,
    UntrustedModel,
    validate_declarations,
    validate_response,
)
from seamkit.plugins.transport import Transport
from seamkit.providers.portable.json_lines import InvalidLine, decode_line

PROTOCOL_VERSION = "2025-06-18"
STATELESS_PROTOCOL_VERSION = "2026-07-28"
"""Used if the server rejects `initialize`. Each request then carries the handshake's fields."""
MAX_MESSAGE_SIZE = 32 << 20
MAX_SERVER_REQUESTS = 64
"""The limit on requests from the server whose responses it has not read."""
METHOD_NOT_FOUND = -32601
IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class ErrorResponse(ProviderError):
    """The server responded with a JSON-RPC error."""


class ServerTool(UntrustedModel):
    name: str
    description: str | None = None
    inputSchema: dict[str, Any]
    annotations: dict[str, Any] | None = None


class ListToolsResult(UntrustedModel):
    tools: list[ServerTool]
    nextCursor: str | None = None


class Resource(UntrustedModel):
    uri: str = ""
    text: str | None = None


class ContentBlock(UntrustedModel):
    type: str
    text: str = ""
    data: str = ""
    mimeType: str | None = None
    uri: str = ""
    resource: Resource = Resource()


class CallToolResult(UntrustedModel):
    content: tuple[ContentBlock, ...] | None = None
    structuredContent: Any = None
    isError: bool | None = None


class McpClient:
    """Declares no client capability: no roots, sampling or elicitation."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._line_buffer = bytearray()
        self._server_request_count = 0
        self._common_params: dict[str, Any] = {}

    def feed(self, data: bytes) -> None:
        *line_ends, remainder = data.split(b"\n")
        for line_end in line_ends:
            line, self._line_buffer = self._line_buffer + line_end, bytearray()
            # Other lines are skipped, because servers print banners to stdout despite the spec.
            if line.lstrip().startswith(b"{"):
                with suppress(InvalidLine, RecursionError):
                    self._handle_message(decode_line(line))
        self._line_buffer += remainder
        if len(self._line_buffer) > MAX_MESSAGE_SIZE:
            raise ValueError(f"a message exceeds {MAX_MESSAGE_SIZE >> 20} MiB")

    async def initialize(self) -> list[ToolDeclaration]:
        await self._perform_handshake()
        page = validate_response(ListToolsResult, await self._send_request("tools/list"))
        tools = page.tools
        while page.nextCursor and len(tools) <= MAX_TOOLS:
            response = await self._send_request("tools/list", cursor=page.nextCursor)
            page = validate_response(ListToolsResult, response)
            tools += page.tools
        return validate_declarations([_convert_tool(tool) for tool in tools])

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        try:
            response = await self._send_request("tools/call", name=name, arguments=dict(arguments))
        except ErrorResponse as error:
            return ToolResult(str(error), is_error=True)
        return _convert_result(validate_response(CallToolResult, response))

    async def aclose(self) -> None:
        """An MCP server cannot start anything through the host."""

    async def _perform_handshake(self) -> None:
        client_info = {"name": "seamkit", "version": version("seamkit")}
        try:
            await self._send_request(
                "initialize",
                protocolVersion=PROTOCOL_VERSION,
                capabilities={},
                clientInfo=client_info,
            )
        except ErrorResponse:
            self._common_params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": STATELESS_PROTOCOL_VERSION,
                "io.modelcontextprotocol/clientInfo": client_info,
                "io.modelcontextprotocol/clientCapabilities": {},
            }
        else:
            await self._send_message(method="notifications/initialized")

    async def _send_request(self, method: str, /, **params: Any) -> Any:
        params |= self._common_params
        return await self._transport.pending_requests.send_request(
            lambda request_id: self._send_message(id=request_id, method=method, params=params)
        )

    async def _send_message(self, **message: Any) -> None:
        try:
            line = json.dumps({"jsonrpc": "2.0", **message}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"the arguments are not JSON: {error}") from None
        await self._transport.write(line.encode() + b"\n")

    def _handle_message(self, message: dict[str, Any]) -> None:
        match message:
            case {"method": method, "id": int() | str() as request_id}:
                self._server_request_count += 1
                if self._server_request_count > MAX_SERVER_REQUESTS:
                    raise ValueError(f"over {MAX_SERVER_REQUESTS} concurrent requests")
                self._transport.start_task(partial(self._send_response, request_id, method))
            case {"id": int(request_id), "result": result}:
                self._transport.pending_requests.set_result(request_id, result)
            case {"id": int(request_id), "error": error}:
                text = error.get("message") if isinstance(error, dict) else error
                self._transport.pending_requests.set_error(request_id, ErrorResponse(str(text)))

    async def _send_response(self, request_id: int | str, method: object) -> None:
        with suppress(SeamkitError):
            if method == "ping":
                await self._send_message(id=request_id, result={})
            else:
                error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
                await self._send_message(id=request_id, error=error)
        self._server_request_count -= 1


def _convert_tool(tool: ServerTool) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description or "",
        "input_schema": tool.inputSchema,
        "read_only": (tool.annotations or {}).get("readOnlyHint") is True,
    }


def _convert_result(result: CallToolResult) -> ToolResult:
    texts, images = [], []
    for block in result.content or ():
        if block.type == "image" and block.mimeType in IMAGE_MEDIA_TYPES:
            images.append(Image(base64.b64decode(block.data), block.mimeType))
        elif block.type == "text" or block.resource.text is not None:
            texts.append(block.resource.text or block.text)
        else:
            label = block.uri or block.resource.uri or block.mimeType or ""
            texts.append(f"[{block.type} {label}: not shown]")
    if not texts and result.structuredContent is not None:
        texts.append(json.dumps(result.structuredContent, ensure_ascii=False))
    return ToolResult("\n".join(texts), bool(result.isError), tuple(images))

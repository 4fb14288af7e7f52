"""A server on the official SDK, which rejects `initialize` to force the stateless protocol."""

import json

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer()


@server.tool()
def get_protocol_version(ctx: Context) -> str:
    return ctx.request_context.protocol_version


error = {"code": -32022, "message": "Unsupported protocol version"}
print(json.dumps({"jsonrpc": "2.0", "id": json.loads(input())["id"], "error": error}), flush=True)
server.run()

"""`seamkit mcp`, called by the MCP SDK's client. Needs seamkit[mcp]."""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters
from scripted import CALLS, create_project


async def main(workspace):
    server = StdioServerParameters(
        command=sys.executable,
        args=["-P", "-m", "seamkit", "mcp"],
        cwd=workspace,
        env={name: value for name, value in os.environ.items() if name.startswith("SEAMKIT_")},
    )
    async with Client(server) as client:
        for name, arguments in CALLS:
            print((await client.call_tool(name, arguments)).content[0].text)


with create_project() as config:
    asyncio.run(main(config["workspace"]))

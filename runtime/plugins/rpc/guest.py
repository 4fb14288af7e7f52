"""The confined plugin's process. No check here protects the host: the plugin can replace it."""

import asyncio
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.tools import Tool, ToolResult
from seamkit.core.tool_execution import create_error_result, execute_tool
from seamkit.plugins.loader import (
    collect_tools,
    describe_exception,
    has_setup,
    import_entry,
    validate_tool,
)
from seamkit.plugins.rpc.messages import CallTool, Initialize, InvokeCallback, JobExited
from seamkit.plugins.rpc.peer import Peer
from seamkit.plugins.rpc.proxies import HostConnection, create_context
from seamkit.plugins.transport import Transport
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE

DECLARED_ATTRIBUTES = ("name", "description", "input_schema", "read_only", "idempotent", "timeout")


class Guest:
    _context: Context

    def __init__(self, output_fd: int) -> None:
        self._output_fd = output_fd
        self._tasks: set[asyncio.Future[object]] = set()
        self._tools: dict[str, Tool] = {}
        self.peer = Peer(Transport(self._write, self._start_task), self._handle_request)
        self._connection = HostConnection(self.peer)

    async def _write(self, data: bytes) -> None:
        while data:  # A blocking write cannot deadlock, because the host always reads.
            data = data[os.write(self._output_fd, data) :]

    def _start_task(self, function: Callable[[], Awaitable[object]]) -> None:
        task = asyncio.ensure_future(function())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _handle_request(self, request: object) -> object:
        match request:
            case CallTool():
                return await self._call_tool(request)
            case InvokeCallback(int(callback_id), arguments):
                return await self._connection.callbacks[callback_id](*arguments)
            case JobExited(object_id):
                self._connection.exited_job_ids.add(object_id)
            case Initialize():
                return self._load_plugin(request)
        return None

    async def _call_tool(self, request: CallTool) -> ToolResult:
        try:
            tool = self._tools[request.name]
            arguments = tool.argument_validator.validate(request.arguments)
            return await execute_tool(tool, self._context, arguments)
        except Exception as error:
            traceback.print_exc()
            return create_error_result(error)
        except SystemExit as error:  # argparse raises it, and a thread could block the exit.
            return ToolResult(f"SystemExit: {error}", is_error=True)
        except asyncio.CancelledError:
            # The tool awaited a cancelled task. Without a response, the host would time out.
            text = f"CancelledError: {request.name} awaited a cancelled task"
            return ToolResult(text, is_error=True)

    def _load_plugin(self, request: Initialize) -> list[dict[str, Any]]:
        with suppress(OSError):  # The grant may not include the directory.
            os.chdir(request.cwd)
        if request.import_path:
            sys.path.append(request.import_path)
        self._context = create_context(self._connection, request)
        directory = Path(request.directory)
        try:
            module = import_entry(
                AsyncExitStack(),
                directory,
                request.entry,
                request.package,
                is_single_file=not request.import_path,
            )
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            raise ConfigError(describe_exception(error, directory)) from None
        if has_setup(module):
            raise ConfigError("it defines setup, which runs in the host and so needs trusted: true")
        if not (tools := collect_tools(module)):
            raise ConfigError(
                f"{request.entry} has no tools. Decorate functions with seamkit.tool, "
                "and import the tools of other files into it."
            )
        for tool in tools:
            validate_tool(tool)
        self._tools = {tool.name: tool for tool in tools}
        return [{name: getattr(tool, name) for name in DECLARED_ATTRIBUTES} for tool in tools]


async def _serve_host(input_fd: int, output_fd: int) -> None:
    guest, reader = Guest(output_fd), asyncio.StreamReader(CHUNK_SIZE)
    with open(input_fd, "rb", buffering=0) as pipe:
        loop = asyncio.get_running_loop()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        while data := await reader.read(CHUNK_SIZE):
            guest.peer.feed(data)


def main() -> None:
    # Move the pipes off descriptors 0 and 1, which print(), input() and subprocesses use.
    input_fd, output_fd = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    asyncio.run(_serve_host(input_fd, output_fd))


if __name__ == "__main__":
    main()

"""Serves a confined plugin's requests: only the methods in `INTERFACES`, on its own `Context`."""

import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from functools import cache, partial
from typing import Annotated, Any, get_args, get_type_hints

import anyio
from pydantic import ConfigDict, Field, ValidationError, create_model

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import InvalidArgument, SeamkitError
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.llm import Message, ToolSpec
from seamkit.capabilities.shell import Job
from seamkit.plugins.declarations import UntrustedModel, format_first_error
from seamkit.plugins.rpc.interface import (
    CHUNKS_PARAMETER,
    INTERFACES,
    SEAM_PROTOCOLS,
    CallStyle,
    RemoteMethod,
)
from seamkit.plugins.rpc.messages import CallMethod, EndOfStream, InvokeCallback, JobExited
from seamkit.plugins.transport import TaskFunction

MAX_HANDLES = 1024
KILL_TIMEOUT = 5

_WIRE_TYPES: Mapping[str, Any] = frozendict(
    argv=tuple[str | bytes, ...],
    cwd=str | None,
    input=str | bytes | None,
    messages=str | list[Message],
    tools=tuple[ToolSpec, ...],
    max_tokens=Annotated[int, Field(gt=0)] | None,
)
"""The parameters whose type in a request differs from their annotation in the Protocol."""


class _Arguments(UntrustedModel):
    model_config = ConfigDict(extra="forbid")


class Exports:
    def __init__(
        self,
        context: Context,
        send_request: Callable[[object], Awaitable[Any]],
        start_task: Callable[[TaskFunction], object],
    ) -> None:
        """`send_request` sends a request to the plugin's process."""
        self._context, self._send_request, self._start_task = context, send_request, start_task
        self._handles: dict[tuple[str, int], Any] = {}
        """Sessions, processes and jobs, by interface name and object id."""
        self._object_ids = itertools.count(1)

    async def handle_request(self, request: object) -> object:
        if not isinstance(request, CallMethod):
            raise InvalidArgument(f"expected a method call, not a {type(request).__name__}")
        for key in request.released_handles:
            self._handles.pop(key, None)
        method = _find_method(request)
        instance = self._find_instance(request.interface, request.object_id)
        arguments = validate_arguments(method, request.arguments)
        call = partial(getattr(instance, method.name), **arguments)
        match method.style:
            case CallStyle.VALUE:
                return await call()
            case CallStyle.HANDLE:
                assert method.result_interface
                return await self._create_handle(method.result_interface, call)
            case CallStyle.ITERATOR:
                return await anext(call(), None)
            case CallStyle.INPUT_STREAM:
                async with aclosing(self._fetch_chunks(request.callback_id)) as chunks:
                    return await call(chunks=chunks)
            case CallStyle.OUTPUT_STREAM:
                async with call() as items:
                    # The first item only signals that the stream is open.
                    await self._send_request(InvokeCallback(request.callback_id, [None]))
                    async for item in items:
                        await self._send_request(InvokeCallback(request.callback_id, [item]))
                return None

    async def aclose(self) -> None:
        """Kill the plugin's processes and jobs, which are unreachable once it has exited."""
        handles, self._handles = self._handles, {}
        with anyio.move_on_after(KILL_TIMEOUT):
            for (interface, _), instance in handles.items():
                with suppress(SeamkitError):
                    if interface == "job":
                        await instance.kill()
                    elif interface == "process":
                        await instance.aclose()

    def _find_instance(self, interface: str, object_id: int) -> object:
        if interface in SEAM_PROTOCOLS:
            return getattr(self._context, interface)
        # The plugin chooses a session's id, and the first call creates the session.
        if interface == "session" and (interface, object_id) not in self._handles:
            self._require_free_handle()
            self._handles[interface, object_id] = self._context.shell.session()
        return self._handles[interface, object_id]

    async def _create_handle(self, interface: str, create: Callable[[], Awaitable[Any]]) -> int:
        self._require_free_handle()
        object_id = next(self._object_ids)
        instance = self._handles[interface, object_id] = await create()
        if interface == "job":
            self._start_task(partial(self._report_job_exit, instance, object_id))
        return object_id

    async def _report_job_exit(self, job: Job, object_id: int) -> None:
        await job.wait_for_exit()
        with suppress(SeamkitError):
            await self._send_request(JobExited(object_id))

    async def _fetch_chunks(self, callback_id: int | None) -> AsyncGenerator[bytes]:
        request = InvokeCallback(callback_id)
        while not isinstance(chunk := await self._send_request(request), EndOfStream):
            if not isinstance(chunk, bytes):
                raise InvalidArgument(f"a chunk must be bytes, not {type(chunk).__name__}")
            yield chunk

    def _require_free_handle(self) -> None:
        if len(self._handles) >= MAX_HANDLES:
            raise InvalidArgument(
                f"a confined plugin can hold at most {MAX_HANDLES} processes, jobs and sessions. "
                "Delete the references to those that have ended."
            )


def validate_arguments(method: RemoteMethod, arguments: object) -> dict[str, Any]:
    """Check `arguments` against the method's signature, so that guards see only valid types."""
    try:
        instance = _build_arguments_model(method).model_validate(arguments)
    except ValidationError as error:
        raise InvalidArgument(format_first_error(error)) from None
    return {name: getattr(instance, name) for name in instance.model_fields_set}


def _find_method(request: CallMethod) -> RemoteMethod:
    try:
        return INTERFACES[request.interface][request.method]
    except KeyError:
        raise InvalidArgument(
            f"a confined plugin cannot call {request.interface!s:.40}.{request.method!s:.40}"
        ) from None


@cache
def _build_arguments_model(method: RemoteMethod) -> type[_Arguments]:
    """The defaults are placeholders: an omitted argument is not passed to the method."""
    annotations: dict[str, Any] = {}
    for name, parameter in method.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (typed_dict,) = get_args(parameter.annotation)  # The annotation is Unpack[...].
            annotations |= get_type_hints(typed_dict)
        elif name != CHUNKS_PARAMETER:
            annotations[name] = str if parameter.annotation == StrPath else parameter.annotation
    fields: dict[str, Any] = {
        name: (_WIRE_TYPES.get(name, annotation), None) for name, annotation in annotations.items()
    }
    return create_model(method.name, __base__=_Arguments, **fields)

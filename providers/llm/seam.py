"""The LLM seam for one plugin: applies policy, budget, retries and fallbacks to any model."""

import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol, Self, Unpack
lazy import random

import anyio
from anyio.abc import ObjectReceiveStream

from seamkit.capabilities.errors import Denied, InvalidArgument
from seamkit.capabilities.guards import Enforcer, ModelRequest
from seamkit.providers.llm.budget import TokenBudget
lazy from seamkit.capabilities.llm import (
    ContextOverflow,
    Delta,
    Event,
    Message,
    Messages,
    Model,
    ModelError,
    ModelUnavailable,
    Options,
    Prompt,
    Reply,
    Retry,
    Route,
    ToolSpec,
    Usage,
)

MAX_RETRY_DELAY = 120
"""In seconds. A request is not retried if the server's Retry-After is longer."""
DEFAULT_BUDGETED_MAX_TOKENS = 8192
"""The reply limit under a budget, if neither the call nor the route sets `max_tokens`."""

type Emit = Callable[[Delta | Retry], None]


class RouteResolver(Protocol):
    """Resolves route names. `routes.Routes` implements it."""

    def get_fallback_chain(self, name: str) -> dict[str, Route]: ...

    async def get_model(self, name: str) -> Model: ...


class RoutedLLM:
    def __init__(
        self, routes: RouteResolver, enforcer: Enforcer, budget: TokenBudget | None
    ) -> None:
        self._routes = routes
        self._enforcer = enforcer
        self._budget = budget

    async def complete(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        return await self._request_with_fallbacks(messages, options, lambda event: None)

    @asynccontextmanager
    async def stream(
        self, messages: Messages, **options: Unpack[Options]
    ) -> AsyncIterator[AsyncIterator[Event]]:
        # Use a separate task, because only cancellation unwinds the SDKs' nested generators.
        send, receive = anyio.create_memory_object_stream[Event | Exception](math.inf)

        async def produce_events() -> None:
            with send:
                try:
                    send.send_nowait(
                        await self._request_with_fallbacks(messages, options, send.send_nowait)
                    )
                except Exception as error:
                    send.send_nowait(error)

        failure: BaseException | None = None
        with send, receive:
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(produce_events)
                try:
                    yield _EventIterator(receive)
                except (Exception, GeneratorExit, SystemExit, KeyboardInterrupt) as error:
                    failure = error  # Raised below, so that no ExceptionGroup wraps it.
                task_group.cancel_scope.cancel()
        if failure:
            raise failure

    async def _request_with_fallbacks(
        self, messages: Messages, options: Options, emit: Emit
    ) -> Reply:
        prompt = _build_prompt(messages, options)
        (name, route), *fallbacks = self._routes.get_fallback_chain(
            options.get("route", "default")
        ).items()
        try:
            return await self._request_with_retries(name, route, prompt, emit)
        except ContextOverflow:
            raise  # The caller can shorten the prompt.
        except ModelError as error:
            failure = error
        for name, route in fallbacks:
            emit(Retry(f"{failure} Falling back to {name}.", 0))
            try:
                return await self._request_with_retries(name, route, prompt, emit)
            except Denied as denial:
                failure.add_note(f"The fallback {name} was denied: {denial}")
            except ModelError as error:
                failure = error
        raise failure

    async def _request_with_retries(
        self, name: str, route: Route, prompt: Prompt, emit: Emit
    ) -> Reply:
        prompt = replace(prompt, max_tokens=prompt.max_tokens or route.max_tokens)
        if not route.images:
            prompt = replace(prompt, messages=tuple(map(_remove_images, prompt.messages)))
        for attempt in range(route.retries):
            try:
                return await self._request_once(name, route, prompt, emit)
            except ModelUnavailable as error:
                backoff = min(0.5 * 2**attempt, 30) * random.uniform(0.75, 1)
                delay = backoff if error.retry_after is None else error.retry_after
                if delay > MAX_RETRY_DELAY:
                    raise
                emit(Retry(str(error), delay))
            await anyio.sleep(delay)
        return await self._request_once(name, route, prompt, emit)

    async def _request_once(self, name: str, route: Route, prompt: Prompt, emit: Emit) -> Reply:
        request = ModelRequest(self._enforcer.plugin, name, route.model or route.type)
        async with self._enforcer.authorize_request(request) as outcome:
            model = await self._routes.get_model(name)
            if self._budget:
                reply = await _generate_within_budget(self._budget, model, prompt, emit)
            else:
                reply = await _generate_reply(model, prompt, emit)
            usage = reply.usage
            outcome.summary = (
                f"{reply.finish_reason}, {usage.input_tokens} tokens in, {usage.output_tokens} out"
            )
            return reply


class _EventIterator:
    def __init__(self, source: ObjectReceiveStream[Event | Exception]) -> None:
        self._source = source

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event = await anext(self._source)
        if isinstance(event, Exception):
            raise event
        return event


async def _generate_within_budget(
    budget: TokenBudget, model: Model, prompt: Prompt, emit: Emit
) -> Reply:
    input_tokens = prompt.estimated_tokens
    max_output_tokens = await budget.reserve_tokens(
        input_tokens, prompt.max_tokens or DEFAULT_BUDGETED_MAX_TOKENS
    )
    deltas: list[str] = []

    def record_delta(delta: Delta | Retry) -> None:
        if isinstance(delta, Delta):
            deltas.append(delta.text)
        emit(delta)

    spent_tokens = None
    try:
        reply = await _generate_reply(
            model, replace(prompt, max_tokens=max_output_tokens), record_delta
        )
        spent_tokens = reply.usage.total
        return reply
    except ModelError:
        spent_tokens = None if deltas else 0
        raise
    finally:
        if spent_tokens is None:  # Interrupted or cancelled: usage is unreported, but still billed.
            spent_tokens = input_tokens + Message("assistant", "".join(deltas)).estimated_tokens
        budget.release_reservation(input_tokens + max_output_tokens, spent_tokens)


async def _generate_reply(model: Model, prompt: Prompt, emit: Emit) -> Reply:
    """Call `model`, and normalize the reply's tool calls, finish reason and usage."""
    reply = await model.generate(prompt, emit)
    if not reply.usage.total:
        usage = Usage(prompt.estimated_tokens, reply.message.estimated_tokens, estimated=True)
        reply = replace(reply, usage=usage)
    if reply.finish_reason in ("length", "refusal"):
        return replace(reply, message=replace(reply.message, tool_calls=()))
    return replace(reply, finish_reason="tool_calls" if reply.tool_calls else "stop")


def _remove_images(message: Message) -> Message:
    if not message.images:
        return message
    notice = "[An image was left out: this model takes only text.]"
    return replace(message, content=f"{message.content}\n{notice}", images=())


def _build_prompt(messages: Messages, options: Options) -> Prompt:
    if unknown_names := options.keys() - Options.__annotations__.keys():
        option_names = ", ".join(Options.__annotations__)
        raise InvalidArgument(
            f"unknown option {min(unknown_names)}. The options are {option_names}."
        )
    if (limit := options.get("max_tokens")) is not None and (type(limit) is not int or limit < 1):
        raise InvalidArgument(f"max_tokens must be a positive integer, not {limit!r}")
    if isinstance(messages, str):
        messages = [Message("user", messages)]
    elif isinstance(messages, Message | Mapping):
        raise InvalidArgument(
            "messages must be a string or a list. Put a single message in a list."
        )
    parsed = tuple(
        [
            message if isinstance(message, Message) else Message.from_json(message)
            for message in messages
        ]
    )
    if not parsed:
        raise InvalidArgument("a request needs at least one message")
    try:
        tools = tuple(map(ToolSpec.from_tool, options.get("tools") or ()))
    except AttributeError:
        raise InvalidArgument("tools must be ToolSpecs, or items of box.tools.list()") from None
    return Prompt(parsed, tools, limit, options.get("temperature"))

"""Tool calls, and the approval requests that they send to the client's user.

Since protocol version 2026-07-28, a server requests input by ending the request, and the client
retries the request with the answer. By then the tool may have had side effects, so it must not
restart. Each call therefore runs in its own task, which is suspended until the retry resumes it.
"""

import itertools
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from seamkit.capabilities.guards import Answer, Question
from seamkit.capabilities.tools import ToolResult, Tools

PROGRESS_INTERVAL = 1
MAX_SUSPENDED_CALLS = 64

_INPUT_REQUEST_KEY = "approval"
_ANSWER_BY_CHOICE: dict[str, Answer] = {"no": False, "once": True, "always": "always"}
# The field is required, so that a client that accepts every form automatically approves nothing.
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "allow": {
            "type": "string",
            "title": "Allow it?",
            "description": "always: this exact call, until the sandbox closes",
            "enum": list(_ANSWER_BY_CHOICE),
        }
    },
    "required": ["allow"],
}
_FORM_ELICITATION = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)
_INVALID_STATE_RESULT = ToolResult(
    "Denied: this approval has been used, has expired or is for another call. "
    "This request ran nothing.",
    is_error=True,
)
_TOO_MANY_SUSPENDED_RESULT = ToolResult(
    f"Denied: the call needs approval, and {MAX_SUSPENDED_CALLS} others are waiting for approval.",
    is_error=True,
)

type _RequestContext = ServerRequestContext[Any]
type _Response = ToolResult | types.InputRequiredResult


@dataclass
class _ApprovalRequest:
    message: str
    answer: Answer = False
    resolved: anyio.Event = field(default_factory=anyio.Event)

    def set_reply(self, reply: object) -> None:
        """Resolve the request. Any `reply` except an accepted, valid choice is a denial."""
        if isinstance(reply, types.ElicitResult) and reply.action == "accept":
            self.answer = _ANSWER_BY_CHOICE.get(str((reply.content or {}).get("allow")), False)
        self.resolved.set()


class _ToolCall:
    """One run of a tool, which may span several MCP requests."""

    def __init__(self, params: types.CallToolRequestParams) -> None:
        self.params = params
        self.cancel_scope = anyio.CancelScope()
        self._result: ToolResult | None = None
        self._approval_queue: list[_ApprovalRequest] = []
        self._state_changed = anyio.Event()

    async def request_approval(self, question: Question) -> Answer:
        if self._result:  # A background job is asking, and no MCP request remains to reply to.
            return False
        approval = _ApprovalRequest(f"seamkit asks ({question.rule}):\n{question.text}")
        self._approval_queue.append(approval)
        self._state_changed.set()
        try:
            await approval.resolved.wait()
        finally:
            approval.resolved.set()
        return approval.answer

    def set_result(self, result: ToolResult) -> None:
        self._result = result
        self._state_changed.set()

    async def wait_for_event(self) -> ToolResult | _ApprovalRequest:
        """Return the result or, until there is one, the next unresolved approval request."""
        while not self._result:
            if not self._approval_queue:
                self._state_changed = anyio.Event()
                await self._state_changed.wait()
            elif not (approval := self._approval_queue.pop(0)).resolved.is_set():
                return approval
        return self._result


class _SuspendedCall(NamedTuple):
    call: _ToolCall
    approval: _ApprovalRequest


class CallManager:
    """Starts, suspends and resumes the tool calls of one server."""

    def __init__(self, tools: Tools, task_group: TaskGroup, *, elicit: bool) -> None:
        self._tools = tools
        self._task_group = task_group
        self._elicit = elicit
        self._suspended_calls: dict[str, _SuspendedCall] = {}
        """Keyed by `request_state`, a random token that is valid for one request."""

    async def handle_request(
        self, ctx: _RequestContext, params: types.CallToolRequestParams
    ) -> _Response:
        is_retry = params.request_state is not None
        call = self._resume_call(params) if is_retry else self._start_call(ctx, params)
        if call is None:
            return _INVALID_STATE_RESULT
        try:
            return await self._wait_for_response(ctx, call)
        except BaseException:
            call.cancel_scope.cancel()
            raise

    def _start_call(self, ctx: _RequestContext, params: types.CallToolRequestParams) -> _ToolCall:
        call = _ToolCall(params)
        can_elicit = self._elicit and ctx.session.check_client_capability(_FORM_ELICITATION)
        self._task_group.start_soon(self._run_call, call, can_elicit)
        return call

    async def _run_call(self, call: _ToolCall, can_elicit: bool) -> None:
        name, arguments = call.params.name, call.params.arguments
        with call.cancel_scope:
            approver = call.request_approval if can_elicit else None
            call.set_result(await self._tools.call(name, arguments, approver=approver))

    def _resume_call(self, params: types.CallToolRequestParams) -> _ToolCall | None:
        """Return the call that `params` retries, or None if its `request_state` is invalid."""
        suspended = self._suspended_calls.pop(str(params.request_state), None)
        if suspended is None:
            return None
        if _serialize_call(suspended.call.params) != _serialize_call(params):
            suspended.call.cancel_scope.cancel()
            return None
        suspended.approval.set_reply((params.input_responses or {}).get(_INPUT_REQUEST_KEY))
        return suspended.call

    async def _wait_for_response(self, ctx: _RequestContext, call: _ToolCall) -> _Response:
        elapsed_times = itertools.count(PROGRESS_INTERVAL, PROGRESS_INTERVAL)
        while True:
            event = await _wait_with_progress(ctx, call, elapsed_times)
            if not isinstance(event, _ApprovalRequest):
                return event
            if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return self._suspend_call(call, event)
            event.set_reply(await _elicit_approval(ctx, event.message))

    def _suspend_call(self, call: _ToolCall, approval: _ApprovalRequest) -> _Response:
        # The policy's timeout resolves an approval request that the client never answers.
        self._suspended_calls = {
            request_state: suspended
            for request_state, suspended in self._suspended_calls.items()
            if not suspended.approval.resolved.is_set()
        }
        if len(self._suspended_calls) >= MAX_SUSPENDED_CALLS:
            call.cancel_scope.cancel()
            return _TOO_MANY_SUSPENDED_RESULT
        request_state = secrets.token_urlsafe()
        self._suspended_calls[request_state] = _SuspendedCall(call, approval)
        form = types.ElicitRequestFormParams(
            message=approval.message, requested_schema=_APPROVAL_SCHEMA
        )
        return types.InputRequiredResult(
            input_requests={_INPUT_REQUEST_KEY: types.ElicitRequest(params=form)},
            request_state=request_state,
        )


async def _wait_with_progress(
    ctx: _RequestContext, call: _ToolCall, elapsed_times: Iterator[int]
) -> ToolResult | _ApprovalRequest:
    """Report progress while waiting, so that a client can tell a slow call from a hung server."""
    while True:
        with anyio.move_on_after(PROGRESS_INTERVAL):
            return await call.wait_for_event()
        elapsed_seconds = next(elapsed_times)
        message = f"running for {elapsed_seconds} s"
        await ctx.session.report_progress(elapsed_seconds, message=message)


async def _elicit_approval(ctx: _RequestContext, message: str) -> types.ElicitResult | None:
    try:
        return await ctx.session.elicit_form(message, _APPROVAL_SCHEMA, ctx.request_id)
    except MCPError, ValueError:  # The client returned an error, or a malformed reply.
        return None


def _serialize_call(params: types.CallToolRequestParams) -> str:
    """Return JSON text for an exact comparison: as Python values, 1 and true are equal."""
    return json.dumps([params.name, params.arguments or {}], sort_keys=True)

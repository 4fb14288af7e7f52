"""Approval of requests that match an ask rule. No approver, an error or a timeout denies."""

import os
from contextlib import suppress
from contextvars import ContextVar
lazy import termios

import anyio

from seamkit.capabilities.guards import Answer, Approver, Question
from seamkit.policies.callbacks import run_callback
from seamkit.policies.formatting import escape_control_characters

current_approver: ContextVar[Approver | None] = ContextVar("current_approver", default=None)
"""Overrides the sandbox's approver for the duration of one tool call."""

_ANSWER_BY_INPUT: frozendict[bytes, Answer] = frozendict(
    {b"y": True, b"yes": True, b"a": "always", b"always": "always"}
)


class ApprovalManager:
    """Calls a sandbox's approver, and remembers the requests that it answered with "always"."""

    def __init__(self, approver: Approver | None, timeout: float) -> None:
        self._approver = approver
        self._timeout = timeout
        self._always_approved_keys: set[str] = set()
        self._pending_keys: dict[anyio.CancelScope, str] = {}

    async def request_approval(self, question: Question, request_key: str) -> str | None:
        """Return the reason for denial, or None if the request is approved.

        The answer "always" applies to every request with the same `request_key`.
        """
        if request_key in self._always_approved_keys:
            return None
        with anyio.CancelScope() as scope:
            self._pending_keys[scope] = request_key
            try:
                return await self._call_approver(question, request_key)
            finally:
                del self._pending_keys[scope]
        if request_key in self._always_approved_keys:
            return None
        return "The approval request was cancelled."

    def _approve_always(self, request_key: str) -> None:
        """Remember the approval, and cancel the pending questions about the same request."""
        self._always_approved_keys.add(request_key)
        for scope in [scope for scope, key in self._pending_keys.items() if key == request_key]:
            scope.cancel()

    async def _call_approver(self, question: Question, request_key: str) -> str | None:
        approver = current_approver.get() or self._approver
        if approver is None:
            return "It needs approval, and the sandbox has no approver."
        try:
            answer = await run_callback(approver, question, self._timeout)
        except Exception as error:
            return f"It needs approval, and the approver failed: {type(error).__name__}: {error}."
        if isinstance(answer, str) and answer == "always":
            self._approve_always(request_key)
        elif answer is not True:
            return "The approver said no."
        return None


class TerminalApprover:
    """Prompts on the terminal device, so that stdin and stdout stay free for a command or MCP."""

    def __init__(self, device: str = "/dev/tty") -> None:
        self._device = device
        self._prompt_lock = anyio.Lock()

    async def __call__(self, question: Question) -> Answer:
        async with self._prompt_lock:
            fd = os.open(self._device, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            try:
                # Discard input that was typed before the prompt: it is not an answer.
                termios.tcflush(fd, termios.TCIFLUSH)
                prompt = (
                    f"\nseamkit asks ({escape_control_characters(question.rule)}):\n"
                    f"  {question.text}\n"
                    "Allow? [y]es, [a]lways until the sandbox closes, [N]o: "
                ).encode()
                while prompt:
                    await anyio.wait_writable(fd)
                    prompt = prompt[os.write(fd, prompt) :]
                await anyio.wait_readable(fd)
                return _ANSWER_BY_INPUT.get(os.read(fd, 1024).strip().lower(), False)
            except anyio.get_cancelled_exc_class():
                with suppress(OSError):  # Otherwise the prompt would still appear to be pending.
                    os.write(fd, b"withdrawn\n")
                raise
            finally:
                os.close(fd)

"""The pipeline of every call: rules, guards, approval, then the audit log and observers."""

import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from types import TracebackType

import anyio

from seamkit.capabilities.errors import Denied
from seamkit.capabilities.grant import Grant, Layout
from seamkit.capabilities.guards import (
    Approver,
    Denial,
    FileRequest,
    Guard,
    Outcome,
    Question,
    Request,
    ToolRequest,
)
from seamkit.capabilities.manifest import Manifest
from seamkit.policies.approval import ApprovalManager
from seamkit.policies.audit.records import (
    Decision,
    encode_record,
    encode_shared_fields,
    encode_sync_record,
)
from seamkit.policies.audit.writer import AuditLog
from seamkit.policies.callbacks import get_callback_name, run_callback
from seamkit.policies.evaluator import PolicyEvaluator, Violation
from seamkit.policies.formatting import (
    describe_request,
    escape_control_characters,
    summarize_request,
)
from seamkit.policies.policy import Policy
from seamkit.policies.redaction import Redactor
lazy from seamkit.policies.diagnostics import diagnose_output

_MAX_SUMMARY_LENGTH = 200

logger = logging.getLogger("seamkit")


@dataclass(frozen=True, slots=True)
class CallEvent:
    """What an observer receives after a call has ended."""

    request: Request
    decision: Decision
    rule: str
    outcome: str
    """"ok", a summary such as "exit 1", or the name of the exception class."""
    duration: float
    """In seconds."""


Observer = Callable[[CallEvent], object]


class SandboxEnforcement:
    """The state that a sandbox's enforcers share. `guards` and `observers` may change any time."""

    def __init__(
        self,
        policy: Policy,
        guards: Iterable[Guard] = (),
        approver: Approver | None = None,
        audit: AuditLog | None = None,
        sandbox_id: str = "",
        *,
        guard_timeout: float = 10,
        approval_timeout: float = 300,
    ) -> None:
        self.policy, self.audit_log, self.guard_timeout = policy, audit, guard_timeout
        self.guards: list[Guard] = list(guards)
        self.observers: list[Observer] = []
        self.redactor = Redactor()
        self.approvals = ApprovalManager(approver, approval_timeout)
        self.tool_call_counts: Counter[str] = Counter()
        """By plugin name."""
        self.call_ids = map(f"{os.urandom(4).hex()}-{{}}".format, itertools.count())
        self.audit_fields = {"sandbox": sandbox_id, "policy": policy.hash} if audit else {}

    def create_enforcer(
        self,
        grant: Grant,
        layout: Layout,
        manifest: Manifest | None = None,
        exempt_paths: Set[str] = frozenset(),
    ) -> PolicyEnforcer:
        """Create the enforcer of one plugin. See `PolicyEvaluator` for `exempt_paths`.

        The grant's secrets are redacted until the sandbox closes, because what a plugin wrote can
        outlive the plugin.
        """
        if grant.secrets:
            self.redactor.add_secrets(grant.secrets)
        evaluator = PolicyEvaluator(self.policy, grant, layout, manifest, exempt_paths)
        return PolicyEnforcer(self, evaluator)

    def record_sync_event(
        self, workspace: str, home: str, event_kind: str, path: str, detail: str
    ) -> None:
        """Log that sync did not apply a change to `path`, which is relative to `workspace`."""
        if self.audit_log:
            fields = encode_shared_fields(**self.audit_fields, workspace=workspace, home=home)
            target, redact = os.path.join(workspace, path), self.redactor.redact_text
            self.write_audit_record(encode_sync_record(fields, event_kind, target, detail, redact))

    def write_audit_record(self, line: bytes) -> None:
        """Log a failure instead of raising it, because the caller must still get its result."""
        if self.audit_log:
            try:
                self.audit_log.write(line)
            except OSError as error:
                logger.error("cannot write an audit record to %s: %s", self.audit_log.path, error)

    def close(self) -> None:
        if self.audit_log:
            self.audit_log.close()


class PolicyEnforcer:
    """The `Enforcer` of one plugin."""

    def __init__(self, enforcement: SandboxEnforcement, evaluator: PolicyEvaluator) -> None:
        self.enforcement = enforcement
        self.evaluator = evaluator
        self.redactor = enforcement.redactor
        self.plugin = evaluator.manifest.name if evaluator.manifest else ""
        self.encoded_audit_fields = encode_shared_fields(
            **enforcement.audit_fields,
            workspace=evaluator.layout.workspace,
            home=evaluator.grant.home,
        )

    def authorize_request(self, request: Request) -> CallAuthorization:
        return CallAuthorization(self, request)

    async def is_allowed(self, request: Request, *, approved: bool = False) -> bool:
        violation = await self.find_violation(request)
        return violation is None or (approved and violation.requires_approval)

    def diagnose_failure(self, output: str, cwd: str) -> str | None:
        message = diagnose_output(self.evaluator, output, cwd)
        return message and self.redact(message)

    def redact(self, text: str) -> str:
        return self.redactor.redact_text(text)

    async def find_violation(self, request: Request) -> Violation | None:
        """Check the call limit, the rules and the guards. Any deny precedes an ask rule."""
        violation = self._check_call_limit(request) or self.evaluator.authorize_request(request)
        if violation is None or violation.requires_approval:
            for guard in tuple(self.enforcement.guards):
                if guard_violation := await self._run_guard(guard, request):
                    return guard_violation
        return violation

    async def request_approval(self, request: Request, violation: Violation) -> Violation | None:
        """Ask the approver to waive `violation`. Return None if it does."""
        text = escape_control_characters(
            self.redact(describe_request(request, self.evaluator.layout.workspace))
        )
        question = Question(request, violation.rule, text)
        denial_reason = await self.enforcement.approvals.request_approval(question, repr(request))
        return Violation(violation.rule, violation.cause, denial_reason) if denial_reason else None

    def count_tool_call(self, request: Request) -> Violation | None:
        """Count a call, after checking the limit again: others may have run while it waited."""
        violation = self._check_call_limit(request)
        if violation is None:
            self.enforcement.tool_call_counts[request.plugin] += 1
        return violation

    def create_denied_error(self, request: Request, violation: Violation) -> Denied:
        summary = self.redact(summarize_request(request, self.evaluator.layout.workspace))
        ellipsis = "..." if len(summary) > _MAX_SUMMARY_LENGTH else ""
        message = violation.format_message(
            escape_control_characters(summary[:_MAX_SUMMARY_LENGTH]) + ellipsis
        )
        return Denied(self.redact(message), rule=violation.rule)

    def _check_call_limit(self, request: Request) -> Violation | None:
        limit = self.enforcement.policy.settings.limits.calls
        if limit is None or not isinstance(request, ToolRequest):
            return None
        if self.enforcement.tool_call_counts[request.plugin] < limit:
            return None
        cause = f"all {limit} calls of limits.calls are used"
        return Violation("limits.calls", cause, "To allow more, raise policy.limits.calls.")

    async def _run_guard(self, guard: Guard, request: Request) -> Violation | None:
        name = get_callback_name(guard)
        try:
            result = await run_callback(guard, request, self.enforcement.guard_timeout)
        except Exception as error:
            result = f"The guard failed: {type(error).__name__}: {error}."
        match result:
            case None:
                return None
            case Denial(reason, rule):
                return Violation(str(rule or name), f"guard {rule or name}", str(reason))
            case str():
                return Violation(name, f"guard {name}", result)
        remedy = f"A guard must return None, a str or a Denial, not {type(result).__name__}."
        return Violation(name, f"guard {name}", remedy)


class CallAuthorization:
    """The context manager around one call: it authorizes on entry, and records on exit.

    It is a class because `asynccontextmanager` would cost more than evaluating the rules does.
    """

    __slots__ = ("_call_id", "_enforcer", "_outcome", "_request", "_rule_name", "_start_time")

    def __init__(self, enforcer: PolicyEnforcer, request: Request) -> None:
        self._enforcer, self._request = enforcer, request
        self._outcome = Outcome()
        self._rule_name = self._call_id = ""

    async def __aenter__(self) -> Outcome:
        enforcer, request = self._enforcer, self._request
        self._start_time = time.perf_counter()
        violation = await enforcer.find_violation(request)
        if violation and violation.requires_approval:
            self._rule_name = violation.rule
            try:
                violation = await enforcer.request_approval(request, violation)
            except anyio.get_cancelled_exc_class():
                await self._record_end("denied", "cancelled")
                raise
            self._outcome.approved = violation is None
        if violation is None and isinstance(request, ToolRequest):
            violation = enforcer.count_tool_call(request)
        if violation:
            self._rule_name = violation.rule
            await self._record_end("denied", "not run")
            raise enforcer.create_denied_error(request, violation)
        enforcement = enforcer.enforcement
        if enforcement.audit_log and not (
            isinstance(request, FileRequest) and request.access == "read"
        ):
            self._call_id = next(enforcement.call_ids)
            self._write_record(self._decision, "unfinished", 0, f',"begins":"{self._call_id}"')
        return self._outcome

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, FileNotFoundError) and isinstance(self._request, FileRequest):
            await self._deny_withheld_path(self._request)
        # Record only the exception's class name, because its message may quote a file.
        outcome = self._outcome.summary if error_type is None else error_type.__name__
        if error_type is not None and issubclass(error_type, anyio.get_cancelled_exc_class()):
            outcome = "cancelled"
        if isinstance(error, Denied) and not isinstance(self._request, ToolRequest):
            # The seam denied the call itself, for example by the token limit. A tool call is not
            # recorded as denied, since its seam calls have their own records.
            self._rule_name = error.rule
            await self._record_end("denied", "not run")
        else:
            await self._record_end(self._decision, outcome)

    async def _deny_withheld_path(self, request: FileRequest) -> None:
        """Raise `Denied` if a rule keeps the host's file at the missing path out of the copy."""
        if violation := self._enforcer.evaluator.authorize_missing_path(request):
            self._rule_name = violation.rule
            await self._record_end("denied", "not run")
            raise self._enforcer.create_denied_error(request, violation) from None

    @property
    def _decision(self) -> Decision:
        return "approved" if self._outcome.approved else "allowed"

    def _write_record(
        self, decision: Decision, outcome: str, duration: float, call_id_field: str
    ) -> None:
        enforcer = self._enforcer
        if enforcer.enforcement.audit_log:
            line = encode_record(
                enforcer.encoded_audit_fields,
                self._request,
                decision,
                self._rule_name,
                outcome,
                duration,
                enforcer.redactor.redact_text,
                call_id_field,
            )
            enforcer.enforcement.write_audit_record(line)

    async def _record_end(self, decision: Decision, outcome: str) -> None:
        enforcement, duration = self._enforcer.enforcement, time.perf_counter() - self._start_time
        call_id_field = self._call_id and f',"ends":"{self._call_id}"'
        self._write_record(decision, outcome, duration, call_id_field)
        for observer in tuple(enforcement.observers):
            event = CallEvent(self._request, decision, self._rule_name, outcome, duration)
            try:
                with anyio.CancelScope(shield=True):
                    await run_callback(observer, event, enforcement.guard_timeout)
            except Exception as error:
                message = enforcement.redactor.redact_text(repr(error))
                logger.error("observer %s failed: %s", get_callback_name(observer), message)

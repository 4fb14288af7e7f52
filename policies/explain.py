"""The decision on a request, the rule that makes it, and the mechanism that enforces it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from seamkit.capabilities.guards import (
    CommandRequest,
    FileRequest,
    HostRequest,
    ModelRequest,
    Request,
)
from seamkit.capabilities.settings import Protection, Rule
from seamkit.policies.enforcer import PolicyEnforcer
from seamkit.policies.evaluator import PolicyEvaluator
from seamkit.policies.formatting import summarize_request
from seamkit.policies.policy import format_rule_name
from seamkit.policies.rules.hosts import HostPattern
from seamkit.providers.portable.paths import is_within, is_within_any

_CAVEAT_BY_REQUEST_TYPE: frozendict[type[Request], str] = frozendict(
    {
        CommandRequest: "The path and host rules still apply to the running command.",
        HostRequest: "The addresses of a host name are checked too, and were not looked up.",
    }
)


@dataclass(frozen=True, slots=True)
class Explanation:
    call: str
    decision: Literal["allowed", "ask", "denied"]
    rule: str
    origin: str
    """The rule's file and line, if the user wrote it."""
    enforced_by: Literal["kernel", "guard"] | None = None
    """A guard is enforced on calls only. The kernel enforces a rule on processes too."""
    detail: str = ""


async def explain_request(enforcer: PolicyEnforcer, request: Request) -> Explanation:
    """Evaluate `request` without running it, requesting approval or writing an audit record."""
    evaluator = enforcer.evaluator
    summary = summarize_request(request, evaluator.layout.workspace)
    violation = await enforcer.find_violation(request)
    if violation is None:
        caveat = _CAVEAT_BY_REQUEST_TYPE.get(type(request), "")
        if rule := _find_allow_rule(evaluator, request):
            rule_name, origin = format_rule_name(rule), rule.origin
        else:
            rule_name, origin = _describe_default(evaluator, request), ""
        return Explanation(summary, "allowed", rule_name, origin, detail=caveat)
    protection = _find_protection(evaluator, request)
    is_kernel_enforced = (
        protection in evaluator.layout.enforced
        and protection not in evaluator.policy.settings.unenforced
    )
    detail = violation.remedy
    if violation.requires_approval and isinstance(request, FileRequest) and is_kernel_enforced:
        detail = "The file tools request approval. Processes are denied."
    return Explanation(
        summary,
        "ask" if violation.requires_approval else "denied",
        violation.rule,
        evaluator.policy.get_rule_origin(violation.rule),
        "kernel" if is_kernel_enforced else "guard",
        detail,
    )


def _find_protection(evaluator: PolicyEvaluator, request: Request) -> Protection | None:
    """Return the protection that would deny the same access to a process."""
    if isinstance(request, HostRequest):
        return "network"
    if isinstance(request, FileRequest) and (violation := evaluator.authorize_path(request)):
        if not violation.rule.startswith("allow."):
            return "masks"
        return None if is_within(request.path, "/dev") else "files"  # Processes need /dev/null.
    return None


def _find_allow_rule(evaluator: PolicyEvaluator, request: Request) -> Rule | None:
    policy, layout = evaluator.policy, evaluator.layout
    if isinstance(request, HostRequest):
        for rule in policy.get_rules("hosts", "allow"):
            if HostPattern.parse(rule.pattern).allows_host(request.host, request.port):
                return rule
    elif isinstance(request, ModelRequest):
        for rule in policy.get_rules("models", "allow"):
            if any(fnmatchcase(name, rule.pattern) for name in (request.route, request.model)):
                return rule
    elif isinstance(request, FileRequest):
        for kind in dict.fromkeys((request.access, "write")):
            for rule in policy.get_rules(kind, "allow"):
                root = policy.resolve_allowed_path(
                    rule, layout.workspace, layout.user_home, layout.real_paths
                )
                if is_within(request.path, root):
                    return rule
    return None


def _describe_default(evaluator: PolicyEvaluator, request: Request) -> str:
    """Return the default that allows a request that no allow rule names."""
    if not isinstance(request, FileRequest):
        return "no rule denies it"
    layout = evaluator.layout
    roots_by_description = {
        "the workspace": (layout.workspace, *layout.git_directories),
        "its own HOME and temporary files": evaluator.grant.private,
        "the system's programs": layout.system_paths,
        "a disposable target": ("/",) if evaluator.policy.settings.disposable else (),
    }
    for description, roots in roots_by_description.items():
        if is_within_any(request.path, roots):
            return f"default: {description}"
    return "default: its own code"

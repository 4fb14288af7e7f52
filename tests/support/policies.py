"""Policies, enforcers and requests for a target that exists only as a `Layout`."""

from dataclasses import replace
from pathlib import Path

from seamkit.capabilities.errors import Denied
from seamkit.capabilities.grant import Layout
from seamkit.capabilities.guards import CommandRequest, FileRequest
from seamkit.capabilities.settings import Rule
from seamkit.policies.enforcer import PolicyEnforcer, SandboxEnforcement
from seamkit.policies.paths import get_absolute_path
from seamkit.policies.policy import Policy
from tests.support.policy_settings import build_policy_settings

HOST_WORKSPACE = Path("/nowhere/me/project")
LAYOUT = Layout(
    workspace="/w",
    user_home="/home/u",
    system_paths=("/usr", "/etc"),
    git_directories=(),
    git_code_paths=(),
    compartments_directory="/compartments",
    has_private_tmp=True,
    env={"HOME": "/root"},
    shell="bash",
    real_paths={},
    enforced=frozenset({"files", "masks", "network"}),
)


def parse_rule(rule_name: str) -> Rule:
    """Return the rule with the displayed name `rule_name`, such as "deny.read secrets/"."""
    key, pattern = rule_name.split(" ", 1)
    return Rule(*key.split("."), pattern)


def build_policy(*rule_names, read_only_files=(), hidden_files=(), **settings) -> Policy:
    policy_settings = build_policy_settings(tuple(map(parse_rule, rule_names)), **settings)
    return Policy(policy_settings, HOST_WORKSPACE, read_only_files, hidden_files)


def resolve_layout(policy: Policy, manifest=None, layout: Layout = LAYOUT, symlinks=()) -> Layout:
    """Return `layout` with the real paths that `policy` needs. `symlinks` maps some to targets."""
    real_paths = {
        path: symlinks[path]
        if path in symlinks
        else get_absolute_path(path, layout.workspace, layout.user_home)
        for path in policy.get_literal_paths(manifest)
    }
    return replace(layout, real_paths=real_paths)


def build_enforcer(
    *rule_names,
    policy: Policy | None = None,
    manifest=None,
    exempt_paths=frozenset(),
    layout: Layout = LAYOUT,
    symlinks=(),
    secrets=None,
    **enforcement_options,
) -> PolicyEnforcer:
    policy = policy or build_policy(*rule_names)
    layout = resolve_layout(policy, manifest, layout, symlinks)
    grant = policy.create_grant(layout, manifest, secrets=secrets or {})
    enforcement = SandboxEnforcement(policy, **enforcement_options)
    return enforcement.create_enforcer(grant, layout, manifest, exempt_paths)


def build_file_request(access, path, operation=None) -> FileRequest:
    """A trailing "/" in `path` marks a directory."""
    absolute_path = get_absolute_path(path, LAYOUT.workspace, LAYOUT.user_home)
    return FileRequest("", operation or access, access, absolute_path, path.endswith("/"))


def build_command_request(command) -> CommandRequest:
    return CommandRequest("", command, LAYOUT.workspace)


def get_violated_rule(enforcer: PolicyEnforcer, request) -> str | None:
    violation = enforcer.evaluator.authorize_request(request)
    return violation and violation.rule


async def get_denied_error(enforcer: PolicyEnforcer, request) -> Denied | None:
    """Pass `request` through the whole pipeline. Return None if it is allowed."""
    try:
        async with enforcer.authorize_request(request):
            return None
    except Denied as error:
        return error

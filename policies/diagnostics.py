"""Diagnosis, from a failed command's output, of the rule that probably caused the failure."""

import re
from dataclasses import replace

from seamkit.capabilities.guards import FileRequest
from seamkit.policies.evaluator import PolicyEvaluator
from seamkit.policies.formatting import escape_control_characters
from seamkit.policies.paths import get_absolute_path, get_display_path
from seamkit.providers.portable.paths import is_within_any

_HEAD_TAIL_LENGTH = 16_384
"""How many characters are examined at each end of the output."""
_MAX_LINE_LENGTH = 2000
_MAX_ERROR_LINES = 20
_VIRTUAL_ROOTS = ("/dev", "/proc", "/sys")
_DATA_ROOTS = ("/home", "/Users", "/data", "/media", "/mnt", "/opt", "/run", "/srv", "/var")
_FILE_ERROR = re.compile(
    r"(?P<read_only>read-only file system|\bEROFS\b)"
    r"|(?P<busy>resource busy|\bEBUSY\b)"
    r"|(?P<denied>permission denied|operation not permitted|\bEACCES\b|\bEPERM\b)"
    r"|(?P<not_found>no such file or directory|directory nonexistent|\bENOENT\b)",
    re.IGNORECASE,
)
# Whole words only: "ModuleNotFoundError" contains ENOTFOUND, and bundlers "could not resolve"
# imports.
_NETWORK_ERROR = re.compile(
    r"network (?:is )?unreachable|(?:could not|unable to) resolve host|in name resolution"
    r"|name or service not known|temporary failure resolving|nodename nor servname|bad address '"
    r"|failed to lookup address|\b(?:ENETUNREACH|EAI_AGAIN|ENOTFOUND)\b",
    re.IGNORECASE,
)
_FORK_ERROR = re.compile(
    r"fork.{0,20}resource temporarily unavailable|can(?:not|'t) (?:fork|start new thread)"
    r"|spawn.{0,100} EAGAIN|pthread_create.{0,20}(?:failed|unavailable)",
    re.IGNORECASE,
)
_RENAME_ERROR = re.compile(r"cannot rename .*resource busy")
_WRITE_VERB = re.compile(
    r"(?:^|(?<= ))(?:touch|mkdir|tee|create|write|writing|remove|move|lock)[ :]"
)
_QUOTED_TEXT = re.compile(r"""(?<!\w)['"‘`]([^'"’]+)['"’]""")


def diagnose_output(evaluator: PolicyEvaluator, output: str, cwd: str) -> str | None:
    """Return a message that names the probable cause, or None if it is not the policy."""
    if len(output) > 2 * _HEAD_TAIL_LENGTH:
        output = f"{output[:_HEAD_TAIL_LENGTH]}\n{output[-_HEAD_TAIL_LENGTH:]}"
    error_matches = [
        error_match
        for line in output.splitlines()
        if (error_match := _FILE_ERROR.search(line[:_MAX_LINE_LENGTH]))
    ]
    for error_match in error_matches[-_MAX_ERROR_LINES:]:
        if message := _diagnose_file_error(evaluator, error_match, cwd):
            return message
    if _RENAME_ERROR.search(output) and "masks" in evaluator.layout.enforced:
        # As from `sed -i`, whose message names only its temporary file.
        return "The policy probably caused this: a rule denies writing the file to be replaced."
    if (limit := evaluator.policy.settings.limits.processes) and _FORK_ERROR.search(output):
        return f"The policy probably caused this: over {limit} processes (policy.limits.processes)."
    if _NETWORK_ERROR.search(output) and "network" in evaluator.layout.enforced:
        if evaluator.grant.hosts:
            return "Only policy.allow.hosts can be reached, and only through the HTTP proxy."
        return "The sandbox has no network. To allow a host, add it to policy.allow.hosts."
    return None


def _diagnose_file_error(
    evaluator: PolicyEvaluator, error_match: re.Match[str], cwd: str
) -> str | None:
    workspace, home = evaluator.layout.workspace, evaluator.grant.home
    for candidate in _extract_path_candidates(error_match.string):
        path = get_absolute_path(candidate, get_absolute_path(cwd, workspace, home), home)
        if candidate.startswith("../") and evaluator.get_access(path) == "none":
            # The command line may contain a `cd`.
            path = get_absolute_path(re.sub(r"^(\.\./)+", "", candidate), workspace, home)
        if error_match.lastgroup == "not_found" and (
            violation := evaluator.authorize_missing_path(FileRequest("", "open", "read", path))
        ):
            display_path = escape_control_characters(get_display_path(path, workspace))
            return (
                f"The policy probably caused this: {display_path} is not copied from the host "
                f"({violation.cause}). {violation.remedy}"
            )
        for request in _infer_requests(evaluator, path, error_match):
            if violation := evaluator.authorize_path(request):
                display_path = escape_control_characters(get_display_path(path, workspace))
                summary = f"{request.access} {display_path}"
                remedy = violation.remedy or "Only the file tools can ask for approval."
                return f"The policy probably caused this: {summary} ({violation.cause}). {remedy}"
    return None


def _infer_requests(
    evaluator: PolicyEvaluator, path: str, error_match: re.Match[str]
) -> list[FileRequest]:
    """Return the requests on `path` whose denial would produce the error in `error_match`."""
    error_kind, layout = error_match.lastgroup, evaluator.layout
    read, write = FileRequest("", "open", "read", path), FileRequest("", "open", "write", path)
    if is_within_any(path, _VIRTUAL_ROOTS):
        return []
    if error_kind == "not_found":
        # Most such files really are missing. Only a compartment with its own root omits any.
        is_unmounted = layout.has_private_tmp and evaluator.get_access(path) == "none"
        return (
            [read] if is_unmounted and is_within_any(path, (layout.user_home, *_DATA_ROOTS)) else []
        )
    if error_kind == "busy":
        return [replace(write, operation="move")]
    if error_kind == "read_only" or _WRITE_VERB.search(error_match.string):
        return [write, replace(write, directory=True)]
    requests = [read, replace(read, directory=True)]
    # Landlock denies a write with the same error as a read. A mount would have given EROFS.
    if not layout.has_private_tmp and not is_within_any(path, layout.system_paths):
        requests.append(write)
    return requests


def _extract_path_candidates(line: str) -> list[str]:
    """Return the substrings of an error line that may be paths. Its first field is the program."""
    if quoted_texts := _QUOTED_TEXT.findall(line):
        return quoted_texts
    fields = [
        field
        for field in re.split(r": | \(", line)[1:]
        if not _FILE_ERROR.search(field) and not re.fullmatch(r"(line )?\d+", field)
    ]
    return [path for field in fields[-2:] if field.strip() for path in (field.split()[-1], field)]

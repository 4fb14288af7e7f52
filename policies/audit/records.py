"""The format of an audit record: one line of JSON."""

import time
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quote
from typing import Literal

from seamkit.capabilities.guards import (
    CommandRequest,
    FileRequest,
    HostRequest,
    Request,
    ToolRequest,
)
from seamkit.policies.formatting import format_command

FORMAT_VERSION = 1
MAX_FIELD_LENGTH = 4096

type Decision = Literal["allowed", "approved", "denied"]


def encode_shared_fields(**fields: str) -> str:
    """Return the JSON members that are the same in all of one enforcer's records."""
    return ",".join(f'"{name}":{quote(value)}' for name, value in fields.items())


def encode_record(
    shared_fields: str,
    request: Request,
    decision: Decision,
    rule_name: str,
    outcome: str,
    duration: float,
    redact: Callable[[str], str],
    call_id_field: str = "",
) -> bytes:
    """Return one line. `call_id_field` is the last member; it pairs a call's start and end."""
    if isinstance(request, FileRequest):
        kind: str = request.access
        call, target = request.operation, request.path
    elif isinstance(request, ToolRequest):
        # Argument names only, as a value may be file content. The seam calls record the paths.
        kind, call, target = "tool", request.tool, " ".join(request.arguments)
    elif isinstance(request, CommandRequest):
        kind, call = "command", "shell" if isinstance(request.command, str) else "subprocess"
        target = _strip_heredoc(format_command(request))
    elif isinstance(request, HostRequest):
        host = f"[{request.host}]" if ":" in request.host else request.host
        kind, call, target = "host", "connect", f"{host}:{request.port}"
    else:
        kind, call, target = "model", request.route, request.model
    # An f-string, because `json_lines.encode_line` is measurably slower in benchmarks/guards.py.
    return (
        f'{{"v":{FORMAT_VERSION},"time":{time.time():.3f},{shared_fields},'
        f'"plugin":{quote(request.plugin)},"kind":"{kind}",'
        f'"call":{quote(redact(call)[:MAX_FIELD_LENGTH])},'
        f'"target":{quote(redact(target)[:MAX_FIELD_LENGTH])},"decision":"{decision}",'
        f'"rule":{quote(redact(rule_name))},"outcome":{quote(redact(outcome)[:MAX_FIELD_LENGTH])},'
        f'"ms":{duration * 1000:.3f}{call_id_field}}}\n'
    ).encode()


def encode_sync_record(
    shared_fields: str, event_kind: str, path: str, detail: str, redact: Callable[[str], str]
) -> bytes:
    """Return the line for a change that sync did not apply."""
    return (
        f'{{"v":{FORMAT_VERSION},"time":{time.time():.3f},{shared_fields},'
        f'"plugin":"","kind":"sync","call":{quote(event_kind)},'
        f'"target":{quote(redact(path)[:MAX_FIELD_LENGTH])},"decision":"denied",'
        f'"rule":"","outcome":{quote(redact(detail)[:MAX_FIELD_LENGTH])},"ms":0}}\n'
    ).encode()


def _strip_heredoc(command: str) -> str:
    operator_index = command.find("<<")
    body_index = command.find("\n", operator_index) if operator_index >= 0 else -1
    if body_index < 0:
        return command
    return f"{command[:body_index]} [{len(command) - body_index} more characters]"

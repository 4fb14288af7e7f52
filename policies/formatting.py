"""Formatting of requests for denial messages, approval prompts and the audit log."""

import json
import shlex
from collections.abc import Mapping

from seamkit.capabilities.guards import (
    CommandRequest,
    FileRequest,
    HostRequest,
    ModelRequest,
    Request,
    ToolRequest,
)
from seamkit.policies.paths import get_display_path


def escape_control_characters(text: str) -> str:
    """Escape every character that could move the cursor, reorder the line or be invisible."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_command(request: CommandRequest) -> str:
    return request.command if isinstance(request.command, str) else shlex.join(request.command)


def summarize_request(request: Request, workspace: str) -> str:
    """Return a verb and its object, such as "read .env"."""
    match request:
        case FileRequest():
            verb = request.operation if request.operation in ("move", "remove") else request.access
            return f"{verb} {get_display_path(request.path, workspace)}"
        case CommandRequest():
            return f"run {format_command(request)}"
        case ToolRequest():
            return f"call {request.tool}"
        case HostRequest():
            address_suffix = f" at {request.address}" if request.address else ""
            return f"connect to {request.host}:{request.port}{address_suffix}"
        case ModelRequest():
            return f"use model {request.model} (route {request.route})"


def describe_request(request: Request, workspace: str) -> str:
    """Return the summary with the plugin, the arguments and the cwd, for an approval prompt."""
    text = summarize_request(request, workspace)
    if isinstance(request, ToolRequest):
        text += " " + json.dumps(request.arguments, ensure_ascii=False, default=_convert_for_json)
    elif isinstance(request, CommandRequest) and request.cwd not in (workspace, "."):
        text += f" (in {get_display_path(request.cwd, workspace)})"
    return f"{request.plugin}: {text}" if request.plugin else text


def _convert_for_json(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else repr(value)

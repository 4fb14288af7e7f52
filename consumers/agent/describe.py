"""Short descriptions of tool calls, for the terminal and the report."""

import json
from typing import Any

from seamkit.consumers.agent.log import Entry


def summarize_arguments(arguments: str) -> str:
    """Return the most informative arguments of a call, for a heading."""
    values = parse_arguments(arguments)
    key_values = [
        str(values[key]) for key in ("command", "task", "pattern", "path") if key in values
    ]
    return " ".join(key_values) or ("" if "steps" in values or arguments == "{}" else arguments)


def classify_result(result: Entry) -> str:
    if result["unknown"]:
        return "unknown"
    if result["rule"]:
        return "denied"
    return "failed" if result["message"].get("is_error") else "ok"


def parse_arguments(arguments: str) -> dict[str, Any]:
    try:
        parsed = json.loads(arguments)
    except ValueError, RecursionError:
        return {}
    return parsed if isinstance(parsed, dict) else {}

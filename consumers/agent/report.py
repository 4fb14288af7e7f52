"""A self-contained HTML report of a session. All text is escaped, and there is no script."""

import difflib
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2

from seamkit.capabilities.errors import InvalidArgument
from seamkit.consumers.agent.describe import classify_result, parse_arguments, summarize_arguments
from seamkit.consumers.agent.log import Entry
from seamkit.consumers.agent.state import State


@dataclass
class TimelineItem:
    """One row of the timeline."""

    kind: str
    entry: Entry
    start: float
    seconds: float = 0
    outcome: str = ""
    call: Entry = field(default_factory=dict)


def render_report(entries: Iterable[Entry], title: str = "") -> str:
    entries = list(entries)
    state = State.from_entries(entries)
    try:
        return _render_page(entries, state, title).encode(errors="replace").decode()
    except (LookupError, TypeError, jinja2.UndefinedError) as error:
        raise InvalidArgument(f"the log has a bad entry: {error!r}") from None


def _render_page(entries: list[Entry], state: State, title: str) -> str:
    items = _build_timeline(entries)
    calls = [item for item in items if item.kind == "tool"]
    usages = [entry["reply"]["usage"] for entry in entries if "reply" in entry]
    tools: dict[str, Counter[str]] = {}
    for item in calls:
        tools.setdefault(item.call["name"], Counter())[item.outcome] += 1
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "duration": _format_duration,
        "count": "{:,}".format,
        "summarize_arguments": summarize_arguments,
    }
    environment.globals |= {"diff": _build_diff}
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        start_time=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(entries[0]["time"]))
        if entries
        else "",
        state=state,
        status=_get_status(entries),
        items=items,
        elapsed=max((item.start + item.seconds for item in items), default=0),
        tools=tools,
        outcomes=Counter(item.outcome for item in calls),
        verdicts=[item for item in items if item.kind == "verdict"],
        usage={key: sum(usage[key] for usage in usages) for key in next(iter(usages), ())},
    )


def _get_status(entries: list[Entry]) -> str:
    last_entry = next(
        (entry for entry in reversed(entries) if entry["type"] in ("end", "error", "turn", "step")),
        {},
    )
    return "error" if last_entry.get("type") == "error" else last_entry.get("status", "unfinished")


def _build_timeline(entries: list[Entry]) -> list[TimelineItem]:
    items: list[TimelineItem] = []
    clock = request_time = last_time = 0.0
    running_item: TimelineItem | None = None
    step = 0
    for entry in entries:
        kind = entry["type"]
        # Exclude the time between runs, when only these entry types are logged.
        if kind not in ("session", "workspace", "inbox"):
            clock += 0 if kind == "run" or not last_time else max(0, entry["time"] - last_time)
            last_time = entry["time"]
        step = entry.get("step", step)
        if kind == "request":
            request_time = clock
        elif kind in ("reply", "summary"):
            items.append(
                TimelineItem(kind, entry | {"step": step}, request_time, clock - request_time)
            )
        elif kind == "call":
            items.append(
                running_item := TimelineItem("tool", {}, clock, outcome="unknown", call=entry)
            )
        elif kind == "result" and running_item:
            running_item.entry, running_item.outcome = entry, classify_result(entry)
            running_item.seconds = clock - running_item.start
        elif kind == "delegated_call":
            call, result = entry["call"], entry["result"]
            seconds = result["time"] - call["time"]
            items.append(
                TimelineItem(
                    "tool", result, clock - seconds, seconds, classify_result(result), call
                )
            )
        elif kind == "verdict":
            verdict = "ok" if entry["passed"] else "failed"
            items.append(
                TimelineItem(kind, entry, clock - entry["seconds"], entry["seconds"], verdict)
            )
        elif kind in ("inbox", "trim", "overflow", "error", "delegated"):
            items.append(TimelineItem(kind, entry, clock))
    return items


def _build_diff(call: Entry) -> list[str]:
    arguments = parse_arguments(call["arguments"])
    if call["name"] == "write":
        return [f"+{line}" for line in str(arguments.get("content", "")).splitlines()]
    if call["name"] == "edit":
        old, new = (str(arguments.get(key, "")).splitlines() for key in ("old", "new"))
        lines = list(difflib.unified_diff(old, new, n=len(old), lineterm=""))
        return lines[3:]
    return []


def _format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {int(seconds % 60)} s"

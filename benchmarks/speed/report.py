"""Results as lines for the terminal, and as the tables and the chart of the performance page."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from benchmarks.speed.environment import REPOSITORY
from benchmarks.speed.formatting import classify_ratio, format_ms, format_number
from benchmarks.speed.measure import SEAMKIT_NAME, Budget, Comparison, Feature
lazy from benchmarks.speed.chart import draw_chart

PAGE = REPOSITORY / "docs/reference/performance.md"
INTERFACES = ("async", "sync", "tools", "MCP", "CLI")


def format_result(result):
    if isinstance(result, Budget):
        summary = (
            f"{result.title}: {format_number(result.value)} {result.unit}, limit {result.limit:g}"
        )
        return f"{result.name:24} {summary} {_classify_budget(result)} ({result.detail})"
    summary = ", ".join(
        f"{contender} {format_ms(seconds)}" for contender, seconds in result.times.items()
    )
    for peer, ratio, goal in result.get_ratios() if isinstance(result, Comparison) else ():
        goal_text = f", goal {goal}x" if goal else ""
        summary += f" | {format_number(ratio)}x {peer}{goal_text} {classify_ratio(ratio, goal)}"
    return f"{result.name:24} {summary}"


def _classify_budget(budget):
    return "met" if budget.value < budget.limit else "missed"


def write_page(results, load_average):
    comparisons, budgets, features = (
        [result for result in results if isinstance(result, kind)]
        for kind in (Comparison, Budget, Feature)
    )
    comparisons.sort(key=lambda comparison: comparison.name.partition("/")[0])
    parts = {
        "machine": _describe_machine(load_average),
        "races": _format_table(
            "Row|Operation|seamkit|Peer|Ratio|Goal|Others", _format_comparison_rows(comparisons)
        ),
        "budgets": _format_table(
            "Row|Measurement|Measured|Limit|Detail", map(_format_budget_row, budgets)
        ),
        "features": _format_table(
            "|".join(("Feature", *INTERFACES)), map(_format_feature_row, features)
        ),
    }
    page = PAGE.read_text()
    for name, part in parts.items():
        before, start, rest = page.partition(f"<!-- {name} -->\n")
        page = f"{before}{start}{part}\n{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(page)
    draw_chart(comparisons, PAGE.with_suffix(".svg"))


def _format_comparison_rows(comparisons):
    for comparison in comparisons:
        get_ratios = list(comparison.get_ratios())
        shown = {SEAMKIT_NAME, *(peer for peer, _, _ in get_ratios)}
        rest = ", ".join(
            f"{contender} {format_ms(time)}"
            for contender, time in comparison.times.items()
            if contender not in shown
        )
        start = [
            f"`{comparison.name}`",
            comparison.title,
            format_ms(comparison.times[SEAMKIT_NAME]),
        ]
        for peer, ratio, goal in get_ratios:
            outcome = f"{goal}x " * bool(goal) + _emphasize_failure(classify_ratio(ratio, goal))
            yield [
                *start,
                f"{peer} {format_ms(comparison.times[peer])}",
                f"{format_number(ratio)}x",
                outcome,
                rest,
            ]
            start, rest = ["", "", ""], ""


def _format_budget_row(budget):
    limit = f"{budget.limit:g} {budget.unit} {_emphasize_failure(_classify_budget(budget))}"
    measured = f"{format_number(budget.value)} {budget.unit}"
    return [f"`{budget.name}`", budget.title, measured, limit, budget.detail]


def _format_feature_row(feature):
    times = feature.times
    return [
        feature.title,
        *(format_number(times[s] * 1000) if s in times else "" for s in INTERFACES),
    ]


def _emphasize_failure(word):
    return word if word in ("", "met") else f"**{word}**"


def _format_table(head, rows):
    names = head.split("|")
    return "\n".join(f"| {' | '.join(row)} |" for row in (names, ["---"] * len(names), *rows))


def _describe_machine(load_average):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ("swe-rex", "docker", "pydantic-ai-harness", "paramiko", "asyncssh")
    programs = {
        "Docker": ["docker", "version", "--format", "{{.Server.Version}}"],
        "Node": ["node", "--version"],
        **{name: [name, "--version"] for name in ("bwrap", "grep", "rg")},
    }
    versions = [f"{name} {_get_program_version(argv)}" for name, argv in programs.items()]
    versions += [f"`{name}` {version(name)}" for name in packages]
    return (
        f"{os.cpu_count()} cores of {processor[1] if processor else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release().partition('-')[0]}, "
        f"Python {platform.python_version()}. "
        f"The load average was {load_average:.1f} when the run began.\n{', '.join(versions)}."
    )


def _get_program_version(argv):
    return re.search(r"\d+(\.\d+)+", subprocess.check_output(argv, text=True))[0]

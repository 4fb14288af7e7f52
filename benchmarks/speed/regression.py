"""Compares two versions of seamkit in one run.

Each version runs the rows in a process of its own. This process lets one of them run at a time,
and switches after every round, so that machine noise affects both equally.
"""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.speed import budgets, measure
from benchmarks.speed.formatting import format_number
from benchmarks.speed.runner import GROUPS, run_benchmarks


def compare_versions(baseline_python, patterns):
    print(f"{'Row':56} {'Baseline':>12} {'Current':>12}  Current / baseline")
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [python, "-m", __name__, *patterns],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for python in (baseline_python, sys.executable)
        ]
        while all(lines := [_run_turn(process) for process in processes]):
            for (name, unit, baseline), (_, _, current) in zip(
                *map(json.loads, lines), strict=True
            ):
                values = (f"{format_number(value)} {unit}" for value in (baseline, current))
                ratio = f"{current / baseline:.2f}" if baseline > 0 else ""
                print("{:56} {:>12} {:>12}  {}".format(name, *values, ratio), flush=True)
    if any(process.returncode for process in processes):
        raise SystemExit("A benchmark process failed.")


def _run_turn(process):
    """Return the line with which `process` ends its turn, or "" if it has exited."""
    print(file=process.stdin, flush=True)
    return process.stdout.readline()


def _end_turn(rows=()):
    print(json.dumps(rows), flush=True)
    _wait_for_turn()


def _wait_for_turn():
    if not sys.stdin.readline():
        raise SystemExit(1)


def _report_result(result):
    if isinstance(result, measure.Budget):
        _end_turn([(result.title, result.unit, result.value)])
    else:
        times = result.times.items()
        _end_turn([(f"{result.name} ({key})", "ms", seconds * 1000) for key, seconds in times])


if __name__ == "__main__":
    _wait_for_turn()
    measure.round_listeners.append(_end_turn)
    # These rows call private modules, which differ between versions.
    groups = [group for group in GROUPS if group is not budgets.measure_rules]
    asyncio.run(run_benchmarks(sys.argv[1:], _report_result, groups=groups, include_peers=False))

"""Runs the selected rows."""

import tempfile
from pathlib import Path

from benchmarks.speed import budgets, comparisons, features, tools
from benchmarks.speed.environment import BenchmarkEnvironment

GROUPS = (
    comparisons.measure_operations,
    comparisons.measure_open,
    comparisons.measure_cli,
    budgets.measure_rules,
    budgets.measure_under_load,
    tools.measure_tools,
    features.measure_features,
    features.measure_workspace_features,
    budgets.measure_large_workspace,
)


async def run_benchmarks(patterns, on_result, *, groups=GROUPS, include_peers=True):
    with (
        tempfile.TemporaryDirectory(prefix="speed-") as directory,
        BenchmarkEnvironment(Path(directory).resolve(), patterns, include_peers) as environment,
    ):
        for group in groups:
            async for result in group(environment):
                on_result(result)

"""The rows that are compared with a limit instead of a peer."""

import asyncio
import itertools
import os
import statistics
from functools import partial

import seamkit
from benchmarks.speed.comparisons import TARGET_TITLES, stream_output
from benchmarks.speed.environment import GIB, KIB, MIB, generate_text
from benchmarks.speed.measure import Budget, Trial, measure_added_memory, measure_interleaved
lazy from benchmarks import guards

FILE_COUNT = 200_000


async def _write_large_file(box):
    await box.fs.write_stream("written", itertools.repeat(os.urandom(MIB), GIB // MIB))
    size = (await box.fs.stat("written")).size
    await box.subprocess.run(["rm", "written"])
    return size


async def _read_large_file(box):
    async with box.fs.read_stream("large") as chunks:
        return sum([len(chunk) async for chunk in chunks])


LOADS = {
    "write": ("a 1 GiB write", _write_large_file),
    "read": ("a 1 GiB read", _read_large_file),
    "flood": ("1 GiB of output", partial(stream_output, size=GIB)),
}


async def measure_under_load(environment):
    for target, (verb, (title, load)) in itertools.product(
        ("local", "docker", "ssh"), LOADS.items()
    ):
        if not environment.is_selected(name := f"{target}/busy/{verb}"):
            continue
        workspace = environment.make_directory("busy")
        with open(workspace / "large", "wb") as file:
            file.truncate(GIB)
        (workspace / "small").write_bytes(small := generate_text(4 * KIB).encode())
        async with seamkit.open(environment.build_config(target, workspace)) as box:
            probe = Trial(partial(box.fs.read_bytes, "small"), small.__eq__)
            load_trial = Trial(partial(load, box), GIB.__eq__)
            latencies, seconds, memory = await _measure_probe_latency(load_trial, probe)
        p99_latency = statistics.quantiles(latencies, n=100, method="inclusive")[-1] * 1000
        target_title, median = (
            TARGET_TITLES[target],
            f"median {statistics.median(latencies) * 1000:.1f} ms",
        )
        yield Budget(
            name, f"{target_title}: 4 KiB read during {title}, p99", p99_latency, 10, "ms", median
        )
        rate = f"{GIB / MIB / seconds:,.0f} MiB/s"
        yield Budget(name, f"{target_title}: memory for {title}", memory, 64, "MiB", rate)


async def _measure_probe_latency(load_trial, probe):
    clock, latencies = asyncio.get_running_loop().time, []
    start_time, load = clock(), asyncio.create_task(measure_added_memory(load_trial))
    await asyncio.sleep(0)
    while not load.done():
        latencies.append(await probe.measure_once())
        await asyncio.sleep(0.001)
    return latencies, clock() - start_time, load.result()


async def measure_large_workspace(environment):
    for target in ("local", "docker"):
        if not environment.is_selected(name := f"{target}/large-workspace"):
            continue
        workspaces = {
            "empty": environment.make_directory("empty"),
            "large": _populate_workspace(environment.make_directory("large")),
        }
        configs = {
            size: environment.build_config(target, workspace)
            for size, workspace in workspaces.items()
        }
        open_times = await measure_interleaved(
            {size: _create_open_trial(config) for size, config in configs.items()}, 2
        )
        async with seamkit.open(configs["empty"]) as empty, seamkit.open(configs["large"]) as large:
            run_times = await measure_interleaved(
                {"empty": _create_run_trial(empty), "large": _create_run_trial(large)}
            )
        for operation_title, times, limit in (
            ("opening", open_times, 400),
            ("a command", run_times, 0.1),
        ):
            title = f"{TARGET_TITLES[target]}: {FILE_COUNT:,} files add to {operation_title}"
            added, detail = (
                times["large"] - times["empty"],
                f"empty: {times['empty'] * 1000:.3g} ms",
            )
            yield Budget(name, title, added * 1000, limit, "ms", detail)


def _create_open_trial(config):
    async def call():
        box = await seamkit.start(config)
        return box, await box.subprocess.run(["true"])

    return Trial(call, lambda opened: opened[1].exit_code == 0, lambda opened: opened[0].aclose())


def _create_run_trial(box):
    return Trial(partial(box.subprocess.run, ["true"]), lambda result: result.exit_code == 0)


def _populate_workspace(workspace):
    """Create 4,000 directories of 50 files."""
    if not any(workspace.iterdir()):
        for n in range(FILE_COUNT // 50):
            os.makedirs(directory := f"{workspace}/package_{n // 50}/part_{n}")
            for m in range(50):
                os.mknod(f"{directory}/module_{m}.py")
        os.sync()
    return workspace


async def measure_rules(environment):
    for kind, case in guards.CASES.items():
        if environment.is_selected(name := f"guards/{kind}"):
            cost = await guards.measure_overhead(
                *case, environment.make_directory("guards") / "audit.jsonl"
            )
            yield Budget(name, f"100 {kind} rules and the audit log add to a call", cost, 50, "µs")

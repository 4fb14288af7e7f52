"""The overhead of plugins, and a leak check for loading them and for swapping providers.

python -m benchmarks.plugins [--cycles 1000] [--swaps 50] [--provider JSON ...]

Exits with 1 if a resource leaks. Linux only.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

import anyio

import seamkit
from benchmarks.resource_usage import list_process_tree


@seamkit.tool
async def do_nothing(ctx: seamkit.Context) -> str:
    return ""


@seamkit.tool
async def check_exists(ctx: seamkit.Context) -> bool:
    return await ctx.fs.exists(".")


def create_confined_plugin(name: str = "confined") -> dict[str, Any]:
    """Return the config of a plugin with this file's tools."""
    access = {"permissions": ["fs.read"], "filesystem": {"read": ["."]}}
    return {"plugin": {"name": name, "entry": os.path.abspath(__file__), **access}}


def create_stateful_plugin() -> object:
    """Return a plugin that registers one resource of each kind."""

    async def setup(host: seamkit.PluginHost) -> None:
        host.add_tool(seamkit.Tool("busy", "", do_nothing.function))
        host.add_guard(lambda request: None)
        host.add_observer(lambda event: None)
        host.provide("busy", object())
        host.spawn(anyio.sleep_forever)
        await host.ctx.shell.start("sleep 1000")

    manifest = seamkit.Manifest(
        "busy", permissions=("shell.run",), network=seamkit.Network(("*",)), provides=("busy",)
    )
    return SimpleNamespace(MANIFEST=manifest, setup=setup)


async def count_resources(box: seamkit.Sandbox) -> dict[str, int]:
    await anyio.sleep(0.3)  # Killed processes are reaped asynchronously.
    enforcer, processes = box.enforcers[""].enforcement, list_process_tree(os.getpid())
    return {
        "tools": len(box.tools.list()),
        "services": len(box.services),
        "guards and listeners": len(enforcer.guards) + len(enforcer.observers),
        "tasks": len(anyio.get_running_tasks()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "processes": len(processes),
        "compartment directories": len(os.listdir(box.layout.compartments_directory)),
    }


async def measure_median_ms(action: Callable[[], Awaitable[object]], times: int) -> float:
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        await action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1000


async def measure_calls(box: seamkit.Sandbox) -> None:
    ready = []
    for _ in range(100):
        start = time.perf_counter()
        async with box.narrowed(seamkit.Manifest("narrowed")):
            ready.append(time.perf_counter() - start)
    median, best = statistics.median(ready) * 1000, min(ready) * 1000
    print(f"a further compartment      {median:8.2f} ms, {best:.2f} at best")
    for tool in (do_nothing, check_exists):
        times = []
        for plugin in (tool, create_confined_plugin()):
            name = await box.load(plugin)
            assert not (await box.tools.call(tool.name)).is_error
            times.append(await measure_median_ms(lambda tool=tool: box.tools.call(tool.name), 2000))
            await box.unload(name)
        trusted_ms, confined_ms = times
        print(
            f"{tool.name + ', confined':26} {confined_ms:8.2f} ms, "
            f"{confined_ms - trusted_ms:.2f} more than trusted"
        )


async def check_for_leaks(
    box: seamkit.Sandbox, title: str, action: Callable[[], Awaitable[object]], times: int
) -> bool:
    await action()  # The first time imports modules and starts pools.
    before = await count_resources(box)
    duration_ms = await measure_median_ms(action, times)
    leaked = {name: count - before[name] for name, count in (await count_resources(box)).items()}
    leaked = {name: count for name, count in leaked.items() if count > 0}
    print(f"{f'{times} {title}':26} {duration_ms:8.2f} ms each; leaked: {leaked or 'nothing'}")
    return not leaked


async def main(options: argparse.Namespace) -> bool:
    providers = itertools.cycle([*options.provider, "local"])
    provider_count = len(options.provider) + 1

    async def load_and_unload(plugin: object) -> None:
        await box.unload(await box.load(plugin))

    async def swap_through_providers() -> None:
        for provider in itertools.islice(providers, provider_count):
            await box.swap(provider)
            assert not (await box.tools.call("check_exists")).is_error

    with tempfile.TemporaryDirectory() as workspace:
        config = {"workspace": workspace, "policy": {"allow": {"hosts": ["example.test"]}}}
        async with seamkit.open(config | {"audit": False}) as box:
            await measure_calls(box)
            results = [
                await check_for_leaks(
                    box,
                    "trusted loads",
                    lambda: load_and_unload(create_stateful_plugin()),
                    options.cycles,
                ),
                await check_for_leaks(
                    box,
                    "confined loads",
                    lambda: load_and_unload(create_confined_plugin()),
                    options.confined_cycles,
                ),
            ]
            await box.load(create_stateful_plugin())
            await box.load(create_confined_plugin())
            rounds = -(-options.swaps // provider_count)
            results.append(
                await check_for_leaks(
                    box, f"rounds of {provider_count} swaps", swap_through_providers, rounds
                )
            )
    return all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--confined-cycles", type=int, default=50)
    parser.add_argument("--swaps", type=int, default=50)
    parser.add_argument("--provider", type=json.loads, action="append", default=[])
    sys.exit(not anyio.run(main, parser.parse_args()))

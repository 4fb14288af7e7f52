"""Many Docker sandboxes from one process: concurrently, and then sequentially.

python -m benchmarks.fleet [--concurrent 64] [--sequential 300]
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import anyio
import docker

import seamkit
from benchmarks import resource_usage

MAX_WORKER_MIB = 15


async def write_and_read(box):
    await box.fs.write_text("id", box.id)
    assert (await box.shell.run("cat id")).stdout == box.id.encode()


async def open_concurrently(config, count, ids):
    supervisor_pids, all_open, measured = [], anyio.Event(), anyio.Event()

    async def use_sandbox():
        async with seamkit.open(config) as box:
            ids.append(box.id)
            await write_and_read(box)
            supervisor_pids.append(await resource_usage.find_supervisor_pid(box))
            if len(supervisor_pids) == count:
                all_open.set()
            await measured.wait()
            await write_and_read(box)

    started = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(use_sandbox)
        await all_open.wait()
        print(f"{count} sandboxes opened and worked in {time.perf_counter() - started:.1f} s")
        memory = [
            resource_usage.get_worker_usage(supervisor_pid).mib
            for supervisor_pid in supervisor_pids
        ]
        print(f"worker memory: median {statistics.median(memory):.1f} MiB, most {max(memory):.1f}")
        print(f"client: {resource_usage.get_client_usage()}")
        measured.set()
    return [f"a worker took {max(memory):.1f} MiB"] if max(memory) >= MAX_WORKER_MIB else []


async def open_sequentially(config, count, ids):
    samples, started = [], time.perf_counter()
    for number in range(1, count + 1):
        async with seamkit.open(config) as box:
            ids.append(box.id)
            await write_and_read(box)
        if number in (max(count // 10, 1), count):
            gc.collect()
            samples.append(resource_usage.get_client_usage())
            print(f"client after {number:3}: {samples[-1]}")
    print(f"{count} opened, worked and closed in {time.perf_counter() - started:.0f} s")
    first, last = samples[0], samples[-1]
    has_grown = last.mib > 1.1 * first.mib or any(
        b > a for a, b in zip(first[1:], last[1:], strict=True)
    )
    return ["the client grew"] if has_grown else []


def find_leaked_resources(host, state, ids):
    """Match by sandbox id, because the daemon may have other users."""
    with closing(docker.APIClient(host, version="auto")) as api:
        resources = [*api.containers(all=True), *api.images(), *(api.volumes()["Volumes"] or ())]
    texts = map(str, [*resources, *state.rglob("*")])
    leaked = [text[:200] for text in texts if any(id in text for id in ids)]
    print(f"leaked: {len(leaked)} containers, images, volumes and files")
    return [f"leaked: {text}" for text in leaked]


async def main(options):
    config, ids = {"provider": resource_usage.get_provider_config("docker")}, []
    with tempfile.TemporaryDirectory() as state:
        os.environ["SEAMKIT_STATE_DIR"] = state
        failures = await open_concurrently(config, options.concurrent, ids)
        failures += await open_sequentially(config, options.sequential, ids)
        await anyio.sleep(5)  # The daemon removes a container after it has stopped.
        return failures + find_leaked_resources(config["provider"]["host"], Path(state), ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concurrent", type=int, default=64)
    parser.add_argument("--sequential", type=int, default=300)
    resource_usage.exit_with_result(anyio.run(main, parser.parse_args()))

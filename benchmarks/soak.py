"""A soak test: concurrent mixed operations, each checked, with constant resource use at both ends.
Then a scaling test: ten times the files, file size and output must cost about ten times as much.

    python -m benchmarks.soak [local docker ssh] [--operations 100000] [--concurrent 200]
"""

import argparse
import gc
import os
import random
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import anyio

import seamkit
from benchmarks import resource_usage

ROUNDS, WARM_UP = 10, 3
IDLE_SECONDS = 2.5  # The worker retires idle executors once a second.
MIB = 1 << 20


class Workload:
    """One task's directory, its expected content, and the operations on it."""

    def __init__(self, box, number):
        self.box, self.fs, self.random = box, box.fs, random.Random(number)
        self.directory = f"task{number}"
        self.file, self.word = f"{self.directory}/a.txt", ""
        self.session = box.shell.session()

    def generate_word(self):
        return f"w{self.random.getrandbits(64):x}"

    async def write(self):
        self.word = self.generate_word()
        await self.fs.write_text(self.file, f"{self.word}\n")

    async def read(self):
        assert await self.fs.read_text(self.file) == f"{self.word}\n"

    async def edit(self):
        old, self.word = self.word, self.generate_word()
        await self.fs.edit(self.file, old, self.word)

    async def stat(self):
        assert (await self.fs.stat(self.file)).size == len(self.word) + 1

    async def list(self):
        assert [info.name for info in await self.fs.list(self.directory)] == ["a.txt"]

    async def glob(self):
        assert await self.fs.glob("*.txt", self.directory) == [self.file]

    async def grep(self):
        assert [match.text for match in await self.fs.grep("^w", self.directory)] == [self.word]

    async def move(self):
        await self.fs.write_text(first := f"{self.directory}/b", word := self.generate_word())
        await self.fs.move(first, second := f"{self.directory}/c")
        assert await self.fs.read_text(second) == word
        await self.fs.remove(second)

    async def transfer_large_file(self):
        data = self.random.randbytes(MIB + self.random.randrange(MIB))
        await self.fs.write_bytes(path := f"/tmp/{self.directory}", data)
        assert await self.fs.read_bytes(path) == data
        await self.fs.remove(path)

    async def read_invalid_path(self):
        path, error = self.random.choice([(".env", seamkit.Denied), ("none", seamkit.NotFound)])
        with suppress(error):
            await self.fs.read_text(path)
            raise AssertionError(f"{path} was read")

    async def run(self):
        data = self.random.randbytes(self.random.randrange(20_000))
        assert (await self.box.subprocess.run(["cat"], input=data)).stdout == data

    async def run_shell(self):
        code = self.random.randrange(100)
        result = await self.box.shell.run(f"cat {self.file} >&2; exit {code}")
        assert (result.exit_code, result.stdout, result.stderr) == (
            code,
            b"",
            f"{self.word}\n".encode(),
        )

    async def keep_session_state(self):
        await self.session.run(f"kept={(word := self.generate_word())}")
        assert (await self.session.run("printf $kept")).stdout == word.encode()

    async def run_job(self):
        job = await self.box.shell.start("read line; echo $line")
        await job.write(line := f"{self.generate_word()}\n".encode())
        assert (await job.wait()).stdout == line

    async def time_out(self):
        assert (await self.box.shell.run("setsid sleep 600 & wait", timeout=0.05)).timed_out

    async def cancel(self):
        with anyio.move_on_after(self.random.random() / 10):
            await self.box.subprocess.run(["sleep", "600"])
            raise AssertionError("it was not cancelled")

    async def call_tool(self):
        result = await self.box.tools.call("read", {"path": self.file})
        assert not result.is_error
        assert self.word in result.text


OPERATION_WEIGHTS = {
    Workload.read: 25,
    Workload.write: 15,
    Workload.edit: 10,
    Workload.stat: 10,
    Workload.call_tool: 8,
    Workload.list: 5,
    Workload.run: 6,
    Workload.run_shell: 4,
    Workload.glob: 3,
    Workload.grep: 3,
    Workload.move: 3,
    Workload.read_invalid_path: 3,
    Workload.keep_session_state: 1,
    Workload.run_job: 1,
    Workload.time_out: 1,
    Workload.cancel: 1,
    Workload.transfer_large_file: 0.5,
}


async def run_operations(workload, count, failures):
    for operation in workload.random.choices(
        list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=count
    ):
        try:
            await operation(workload)
        except Exception as error:
            failures.append(f"{operation.__name__} in {workload.directory}: {error!r:.300}")


async def run_soak(name, workspace, operations, concurrent):
    (workspace / ".env").write_text("KEY=canary\n")
    failures, samples, seconds = [], [], 0
    operations_per_round = -(-operations // (ROUNDS * concurrent))
    async with seamkit.open(
        {"workspace": str(workspace), "provider": resource_usage.get_provider_config(name)}
    ) as box:
        supervisor_pid = await resource_usage.find_supervisor_pid(box)
        workloads = [Workload(box, number) for number in range(concurrent)]
        for workload in workloads:
            await workload.write()
        for number in range(1, ROUNDS + 1):
            started = time.perf_counter()
            async with anyio.create_task_group() as tasks:
                for workload in workloads:
                    tasks.start_soon(run_operations, workload, operations_per_round, failures)
            seconds += time.perf_counter() - started
            await anyio.sleep(IDLE_SECONDS)
            gc.collect()
            client, worker = (
                resource_usage.get_client_usage(),
                resource_usage.get_worker_usage(supervisor_pid),
            )
            samples.append((client, worker))
            print(
                f"{name:6} {number * operations_per_round * concurrent:7}  "
                f"client {client}  worker {worker}"
            )
    for workload in workloads:
        if (workspace / workload.file).read_text() != f"{workload.word}\n":
            failures.append(f"the host's {workload.file} is not the last that was written")
    print(
        f"{name}: {ROUNDS * operations_per_round * concurrent:,} operations "
        f"in {seconds:.0f} s, {len(failures)} wrong"
    )
    return failures[:10] + find_growth(samples)


def find_growth(samples):
    """Compare the minimum of the last rounds with the maximum of the first ones."""
    failures = []
    for side, usages in zip(("client", "worker"), zip(*samples, strict=True), strict=True):
        for resource, counts in zip(
            resource_usage.Usage._fields, zip(*usages, strict=True), strict=True
        ):
            before, after = max(counts[:WARM_UP]), min(counts[-WARM_UP:])
            if after > before * (1.1 if resource == "mib" else 1):
                failures.append(f"the {side}'s {resource} grew from {before:g} to {after:g}")
    return failures


def create_files(workspace, count):
    for number in range(count):
        (directory := workspace / f"d{number // 100}").mkdir(exist_ok=True)
        (directory / f"{number}.py").write_text(f"value = {number}\n" * 50)


async def search_files(box, count):
    assert len(await box.fs.glob("**/*.py")) == count
    assert len(await box.fs.grep("^value = 7$")) == 50
    await box.checkpoint()


async def stream_file(box, mib):
    chunk, sent, received = os.urandom(MIB), 0, 0
    await box.fs.write_stream("/tmp/large", (chunk for _ in range(mib)))
    for _ in range(mib):
        sent = zlib.crc32(chunk, sent)
    async with box.fs.read_stream("/tmp/large") as chunks:
        async for received_chunk in chunks:
            received = zlib.crc32(received_chunk, received)
    assert received == sent


async def produce_output(box, mib):
    result = await box.subprocess.run(["head", "-c", str(mib * MIB), "/dev/zero"])
    assert len(result.stdout) + result.stdout_omitted == mib * MIB


JOBS = {
    "files": (search_files, 5000),
    "MiB of file": (stream_file, 50),
    "MiB of output": (produce_output, 100),
}


async def measure_cost(name, job, size):
    """Return the seconds from open to close, and the peak MiB of the client and the worker."""
    with tempfile.TemporaryDirectory() as workspace:
        create_files(Path(workspace), size if job is search_files else 0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        started = time.perf_counter()
        async with seamkit.open(
            {"workspace": workspace, "provider": resource_usage.get_provider_config(name)}
        ) as box:
            await job(box, size)
            processes = resource_usage.list_process_tree(
                await resource_usage.find_supervisor_pid(box)
            )
            worker = max(
                resource_usage.read_proc_field(pid, "status", "VmHWM") for pid in processes
            )
        seconds = time.perf_counter() - started
        return (
            seconds,
            resource_usage.read_proc_field("self", "status", "VmHWM") / 1024,
            worker / 1024,
        )


async def check_scaling(name):
    failures = []
    for unit, (job, size) in JOBS.items():
        baseline, tenfold = (
            await measure_cost(name, job, size),
            await measure_cost(name, job, 10 * size),
        )
        pairs = dict(
            zip(("s", "MiB client", "MiB worker"), zip(baseline, tenfold, strict=True), strict=True)
        )
        summary = ", ".join(f"{a:.2f} -> {b:.2f} {resource}" for resource, (a, b) in pairs.items())
        print(f"{name}: {size:,} -> {10 * size:,} {unit}: {summary}")
        # A margin for a busy machine. Work that grows with the square would cost 100 times.
        failures += [
            f"{unit}: {resource} grew {b / a:.0f} times"
            for resource, (a, b) in pairs.items()
            if b > 15 * a
        ]
    return failures


async def check_provider(name, options):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SEAMKIT_STATE_DIR"] = f"{directory}/state"
        (workspace := Path(directory, "workspace")).mkdir()
        failures = []
        if options.only != "scale":
            failures += await run_soak(name, workspace, options.operations, options.concurrent)
        if options.only != "soak":
            failures += await check_scaling(name)
    return [f"{name}: {failure}" for failure in failures]


def main(options):
    # A process each, or the heap that one provider's large jobs freed counts against the next.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        runs = [pool.submit(anyio.run, check_provider, name, options) for name in options.providers]
        return [failure for run in runs for failure in run.result()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="*", default=["local", "docker", "ssh"])
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--concurrent", type=int, default=200)
    parser.add_argument("--only", choices=["soak", "scale"])
    resource_usage.exit_with_result(main(parser.parse_args()))

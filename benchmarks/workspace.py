"""What the private copy costs: opening, calls, real work and memory, at several tree sizes.

    python -m benchmarks.workspace [--files 2000 20000 200000] [--only open call ssh memory]

Each figure is a median of interleaved runs. The SSH rows need SEAMKIT_TEST_SERVICES and rsync.
"""

import argparse
import asyncio
import gc
import itertools
import os
import random
import shlex
import subprocess
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import seamkit
from benchmarks.resource_usage import get_provider_config
from benchmarks.speed.formatting import format_ms, format_number
from benchmarks.speed.measure import Trial, measure_interleaved
from tests.targets.command import build_openssh_command

FILES_PER_DIRECTORY = 20
IN_PLACE = {"type": "local", "mount": True}
_unique_ids = itertools.count()


def create_tree(root, file_count):
    """File sizes have a median of 2 KiB and a long tail, like those of source code."""
    generator = random.Random(file_count)
    for index in range(file_count):
        directory = root / f"package{index // 1000}/module{index // FILES_PER_DIRECTORY}"
        if not index % FILES_PER_DIRECTORY:
            directory.mkdir(parents=True)
        size = min(int(generator.lognormvariate(7.6, 1.2)), 1 << 20)
        (directory / f"{index}.py").write_bytes(generator.randbytes(size))
    os.sync()


def print_row(title, seconds, reference_title, reference_seconds):
    ratio = format_number(seconds / reference_seconds)
    print(
        f"  {title}: {format_ms(seconds)}; {reference_title} {format_ms(reference_seconds)}; "
        f"{ratio}x, {(seconds - reference_seconds) * 1000:+.3f} ms",
        flush=True,
    )


def create_process_trial(build_argv):
    async def run_process():
        return subprocess.run(build_argv(), stdin=subprocess.DEVNULL).returncode

    return Trial(run_process, lambda exit_code: exit_code == 0, flush_disk)


async def flush_disk(_):
    os.sync()


def create_open_trial(config, *, use_cache):
    async def open_and_list():
        # Copies are cached by their deny rules, so a new rule forces a first copy.
        rule = "absent" if use_cache else f"absent{next(_unique_ids)}"
        box = await seamkit.start(config | {"policy": {"deny": {"read": [f"./{rule}"]}}})
        return box, await box.fs.exists("package0/module0/0.py")

    async def close_sandbox(result):
        await result[0].aclose()
        os.sync()

    return Trial(open_and_list, lambda result: result[1], close_sandbox)


async def measure_open(tree, output_directory):
    config = {"workspace": tree}
    trials = {
        "cp": create_process_trial(
            lambda: ["cp", "-a", tree, output_directory / str(next(_unique_ids))]
        ),
        "in place": create_open_trial(config | {"provider": IN_PLACE}, use_cache=True),
        "first": create_open_trial(config, use_cache=False),
        "later": create_open_trial(config, use_cache=True),
    }
    times = await measure_interleaved(trials, 2)
    for name in ("in place", "first", "later"):
        print_row(f"local open, {name}", times[name], "cp -a", times["cp"])


def create_write_trial(box, tree):
    async def write_file():
        await box.fs.write_text("changed.txt", content := str(next(_unique_ids)))
        return content

    return Trial(write_file, lambda content: (tree / "changed.txt").read_text() == content)


def create_command_trial(box, tree):
    return Trial(partial(box.subprocess.run, ["true"]), lambda result: result.exit_code == 0)


async def measure_calls(tree, output_directory):
    (other_tree := output_directory / "in-place").mkdir()
    async with (
        seamkit.open({"workspace": tree}) as copy,
        seamkit.open({"workspace": other_tree, "provider": IN_PLACE}) as in_place,
    ):
        for title, create_trial in (
            ("a command that changes nothing", create_command_trial),
            ("a write of one file", create_write_trial),
        ):
            trials = {"copy": create_trial(copy, tree), "mount": create_trial(in_place, other_tree)}
            times = await measure_interleaved(trials)
            print_row(title, times["copy"], "in place", times["mount"])


async def measure_ssh(tree, output_directory):
    provider = get_provider_config("ssh")
    config = {"workspace": tree, "provider": provider}
    *ssh_argv, host = build_openssh_command(provider)

    def build_rsync_argv(name):
        destination = f"{host}:{output_directory}/{name}"
        return ["rsync", "-a", "-e", shlex.join(ssh_argv), f"{tree}/", destination]

    trials = {
        "seamkit": create_open_trial(config, use_cache=False),
        "rsync": create_process_trial(lambda: build_rsync_argv(next(_unique_ids))),
    }
    times = await measure_interleaved(trials, 2)
    print_row("SSH, first copy", times["seamkit"], "rsync -a", times["rsync"])

    def change_file():
        (tree / "changed.txt").write_text(
            content := f"{next(_unique_ids)} " * random.randint(1, 99)
        )
        return content

    def change_file_and_build_argv():
        change_file()
        return build_rsync_argv("repeated")

    async with seamkit.open(config) as box:

        async def change_and_read_file():
            return change_file() == await box.fs.read_text("changed.txt")

        subprocess.run(build_rsync_argv("repeated"), check=True)
        trials = {
            "seamkit": Trial(change_and_read_file, bool),
            "rsync": create_process_trial(change_file_and_build_argv),
        }
        times = await measure_interleaved(trials)
    print_row("SSH, one changed file", times["seamkit"], "rsync -a", times["rsync"])


async def measure_memory(tree, output_directory):
    file_count = sum(len(names) for _, _, names in tree.walk())
    (empty_tree := output_directory / "empty").mkdir()
    async with seamkit.open({"workspace": empty_tree}):
        pass  # Imports the modules.
    tracemalloc.start()
    async with seamkit.open({"workspace": tree}) as box:
        await box.sync()
        gc.collect()
        held, peak = (size / file_count for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    print(f"  client memory for each file: {held:.0f} bytes, {peak:.0f} at the peak", flush=True)


MEASUREMENTS = {
    "open": measure_open,
    "call": measure_calls,
    "ssh": measure_ssh,
    "memory": measure_memory,
}


async def main(options):
    for file_count in options.files:
        print(f"{file_count:,} files")
        with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
            directory = Path(name)
            os.environ["SEAMKIT_STATE_DIR"] = str(directory / "state")
            create_tree(directory / "tree", file_count)
            for measurement in options.only:
                with tempfile.TemporaryDirectory(dir=directory) as output_directory:
                    await MEASUREMENTS[measurement](directory / "tree", Path(output_directory))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[2000, 20_000, 200_000])
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=MEASUREMENTS)
    asyncio.run(main(parser.parse_args()))

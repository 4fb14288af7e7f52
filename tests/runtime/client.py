"""A program that uses a sandbox. Usage: client.py MODE CONFIG_JSON JOB_COMMAND."""

import asyncio
import json
import os
import sys
import warnings

import trio

import seamkit

mode, config, job_command = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]


def print_sandbox_id(box):
    print(box.id, flush=True)


def fork_idle_child():
    """Fork a child that keeps the inherited descriptors open until the test closes stdin."""
    # The event loop has helper threads, so `fork` warns, and `-W error` would raise that. The
    # child takes no lock that such a thread could hold.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        pid = os.fork()
    if not pid:
        os.close(1)
        os.close(2)
        sys.stdin.read()
        os._exit(0)


async def start_work(box):
    await box.fs.write_text("work", "done")
    await box.shell.start(job_command)
    if mode == "forked":
        fork_idle_child()
    print_sandbox_id(box)


def start_work_sync(box):
    box.fs.write_text("work", "done")
    box.shell.start(job_command)
    print_sandbox_id(box)


async def run_until_interrupted():
    async with seamkit.open(config) as box:
        await start_work(box)
        await box.shell.run("sleep 600")


async def run_in_background_task():
    task = asyncio.create_task(run_until_interrupted())
    await asyncio.to_thread(sys.stdin.readline)
    assert not task.done()


async def run_without_closing():
    await start_work(await seamkit.start(config))
    sys.stdin.readline()


match mode:
    case "asyncio" | "forked":
        asyncio.run(run_until_interrupted())
    case "trio":
        trio.run(run_until_interrupted)
    case "background":
        asyncio.run(run_in_background_task())
    case "unclosed-asyncio":
        asyncio.run(run_without_closing())
    case "unclosed-trio":
        trio.run(run_without_closing)
    case "unclosed-blocking":
        manager = seamkit.open_sync(config)
        start_work_sync(manager.__enter__())
        sys.stdin.readline()
    case "blocking":
        with seamkit.open_sync(config) as box:
            start_work_sync(box)
            box.shell.run("sleep 600")

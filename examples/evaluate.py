"""Run an agent in each task's image, concurrently, and save its changes as a patch.

python examples/evaluate.py TASKS.jsonl PATCHES/

One task per line: {"id": "a-1", "image": "task:a-1", "directory": "/testbed", "test": "pytest"}
"""

import json
import sys
from pathlib import Path
from urllib.parse import quote

import anyio

import seamkit

CONCURRENCY_LIMIT = anyio.Semaphore(4)


async def solve_task(box: seamkit.Sandbox) -> None:
    """Replace this with your agent. This stub always makes the same change."""
    await box.tools.call("write", {"path": "answer.txt", "content": "42\n"})


async def evaluate_task(task: dict[str, str], output_directory: Path) -> None:
    provider = {"type": "docker", "image": task["image"], "directory": task["directory"]}
    # The id is quoted because it may contain a slash.
    patch_path = output_directory / f"{quote(str(task['id']), safe='')}.patch"
    async with CONCURRENCY_LIMIT:
        try:
            async with seamkit.open({"provider": provider}, profile="container") as box:
                checkpoint = await box.checkpoint()
                await solve_task(box)
                # Diff before the test runs, to exclude the files that the test creates.
                patch_path.write_bytes((await box.diff(checkpoint)).encode())
                completed = await box.shell.run(task["test"], timeout=600)
                outcome = "passed" if completed.exit_code == 0 else "failed"
        except seamkit.SeamkitError as error:  # One broken image must not abort the run.
            outcome = f"error: {error}"
    print(task["id"], outcome)


async def main(tasks_path: Path, output_directory: Path) -> None:
    tasks = [json.loads(line) for line in tasks_path.read_bytes().splitlines() if line.strip()]
    output_directory.mkdir(parents=True, exist_ok=True)
    async with anyio.create_task_group() as task_group:
        for task in tasks:
            task_group.start_soon(evaluate_task, task, output_directory)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    anyio.run(main, *map(Path, sys.argv[1:]))

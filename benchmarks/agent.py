"""The overhead of the agent, without its model and tools: a step, and resuming a long log.

The model and the tool return immediately. The log, the context, the LLM seam, the guards and the
audit log are the real ones. Run it with: python -m benchmarks.agent
"""

import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import anyio

import seamkit
from seamkit.agent import Agent, Settings
from seamkit.capabilities.llm import Message, Reply, ToolCall, Usage
from seamkit.capabilities.tools import ToolResult


class InstantModel:
    name = "instant"

    async def generate(self, prompt, emit):
        calls = (ToolCall("call", "read", '{"path": "src/module.py"}'),) if prompt.tools else ()
        return Reply(Message("assistant", "Reading it.", tool_calls=calls), usage=Usage(100, 10))


class InstantTools:
    """The sandbox, with its tools' schemas but not their work."""

    def __init__(self, box, result_size):
        self.llm, self.shell, self.tools, self.list = box.llm, box.shell, self, box.tools.list
        self._result = ToolResult("x" * result_size)

    async def call(self, name, arguments):
        return self._result


async def measure_steps(box, log, steps):
    starts = []

    def record_step_start(event):
        if isinstance(event, dict) and event["type"] == "step":
            starts.append(time.perf_counter())

    with Agent(box, log, Settings(max_steps=steps), on_event=record_step_start) as agent:
        await agent.run("Read the module again and again.")
    return [(end - start) * 1000 for start, end in pairwise(starts)]


def measure_resume(box, log):
    started = time.perf_counter()
    with Agent(box, log) as agent:
        agent.state.build_prompt()
        return time.perf_counter() - started


async def main(directory):
    config = {
        "workspace": str(directory / "workspace"),
        "llm": {"default": InstantModel()},
        "audit": str(directory / "audit.jsonl"),
    }
    async with seamkit.open(config) as sandbox:
        for size in (100, 2000):
            box, log = InstantTools(sandbox, size), directory / f"{size}.jsonl"
            times = await measure_steps(box, log, 20_000)
            events = log.read_bytes().count(b"\n")
            print(f"tool results of {size:,} characters")
            for step in (10, 1000):
                print(f"  step {step:,}: {statistics.median(times[step - 5 : step + 6]):.2f} ms")
            print(f"  mean of 20,000 steps, with compaction: {statistics.mean(times):.2f} ms")
            resume = statistics.median(measure_resume(box, log) for _ in range(5))
            print(f"  resume {events:,} events, {log.stat().st_size / 1e6:.0f} MB: {resume:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "workspace").mkdir()
        anyio.run(main, Path(temporary))

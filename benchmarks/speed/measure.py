"""Interleaved timing, so that machine noise affects every contender equally."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

SEAMKIT_NAME, FLOOR_NAME = "seamkit", "floor"
TURN_SECONDS = 0.02
"""Seconds for which a contender repeats its call before the next one's turn."""
ROUNDS, MIN_SAMPLES = 15, 3

round_listeners: list[Callable[[], None]] = []
"""Called after each round of `measure_interleaved`."""


@dataclass
class Trial:
    """Only `call` is timed. `check` gets its result, and must return something true."""

    call: Callable[[], Awaitable]
    check: Callable[[object], object]
    cleanup: Callable[[object], Awaitable] | None = None

    async def measure_once(self):
        start_time = time.perf_counter()
        result = await self.call()
        seconds = time.perf_counter() - start_time
        try:
            if not self.check(result):
                raise AssertionError(f"unexpected result: {result!r:.400}")
        finally:
            if self.cleanup:
                await self.cleanup(result)
        return seconds


@dataclass
class Comparison:
    """Seconds for each contender. A goal is a ratio to the best of the peers that it names."""

    name: str
    title: str
    times: dict[str, float]
    goals: list[tuple[float, tuple[str, ...]]] = field(default_factory=list)

    def get_ratios(self):
        """Yield (best peer, ratio, goal). A goal that names no peer applies to all of them."""
        for goal, peers in self.goals:
            best = min(peers or self.times.keys() - {SEAMKIT_NAME, FLOOR_NAME}, key=self.times.get)
            yield best, self.times[best] / self.times[SEAMKIT_NAME], goal


@dataclass
class Budget:
    name: str
    title: str
    value: float
    limit: float
    unit: str
    detail: str = ""


@dataclass
class Feature:
    """Seconds for each interface."""

    name: str
    title: str
    times: dict[str, float]


async def measure_interleaved(trials, seconds=1.0):
    """Return the median time of each trial. A trial is skipped once it has used `seconds`."""
    samples = {name: [] for name in trials}
    for name, trial in trials.items():
        if (warm_up_seconds := await trial.measure_once()) > 2 * seconds:
            samples[name] = [warm_up_seconds] * MIN_SAMPLES
    order = list(trials)
    gc.collect()
    for _ in range(ROUNDS):
        for name in order:
            durations, turn_deadline = samples[name], time.perf_counter() + TURN_SECONDS
            if len(durations) < MIN_SAMPLES or sum(durations) < seconds:
                durations.append(await trials[name].measure_once())
                while time.perf_counter() < turn_deadline:
                    durations.append(await trials[name].measure_once())
        order.append(order.pop(0))
        for listener in round_listeners:
            listener()
    return {name: statistics.median(durations) for name, durations in samples.items()}


async def measure_added_memory(trial):
    """Return the MiB by which the call raises this process's resident size at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _read_status_mib("VmRSS")
    result = await trial.call()
    added = _read_status_mib("VmHWM") - before
    assert trial.check(result)
    return added


def _read_status_mib(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

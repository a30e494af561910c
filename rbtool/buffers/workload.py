"""The data and the stopwatch of the buffer benchmark.

This needs only NumPy, so that the scripts which time other libraries can do the very same work.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np

from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    Array,
    Steps,
    outcome_fields,
)

Calls = dict[str, Callable[[], object]]

ROWS = 1_000_000
BATCH_SIZE = 256
OBSERVATION_SIZE, ACTION_SIZE = 17, 6
EPISODE_LENGTH = 200
SLICE_LENGTH = 32
SMALL_WRITE, LARGE_WRITE = 32, 1000
ALPHA, BETA = 0.6, 0.4

WORK = {
    "uniform": "Uniform sample",
    "memmap": "Uniform sample, memmap",
    "prioritized": "Prioritized sample and update",
    "slices": "8 slices of 32",
    "slices_and_write": "8 slices of 32, after a write of 32",
    "add": "Add one step",
    "extend": "Extend by 1,000",
}


def make_steps(start: int, count: int) -> Steps:
    """Return `count` random steps of HalfCheetah's shapes, numbered from `start`."""
    rng, number = np.random.default_rng(start), np.arange(start, start + count)
    truncated = number % EPISODE_LENGTH == EPISODE_LENGTH - 1
    return {
        OBSERVATION: rng.random((count, OBSERVATION_SIZE), np.float32),
        ACTION: rng.random((count, ACTION_SIZE), np.float32),
        NEXT_OBSERVATION: rng.random((count, OBSERVATION_SIZE), np.float32),
        **outcome_fields(rng.random(count, np.float32), np.zeros(count, bool), truncated),
        EPISODE_ID: number // EPISODE_LENGTH,
    }


def make_errors() -> Array:
    return np.random.default_rng(0).random(BATCH_SIZE, np.float32)


def fill_ranges(rows: int) -> list[tuple[int, int]]:
    """Return the start and count of each write that fills a buffer."""
    return [(start, min(100_000, rows - start)) for start in range(0, rows, 100_000)]


def small_write_ranges(rows: int) -> list[tuple[int, int]]:
    """Return writes that add up to whole episodes, so that they can be repeated in a cycle."""
    first = -(-rows // EPISODE_LENGTH) * EPISODE_LENGTH
    return [(first + SMALL_WRITE * n, SMALL_WRITE) for n in range(EPISODE_LENGTH)]


def time_all(calls: Calls, seconds: float = 0.5) -> dict[str, float]:
    """Return the microseconds that each call takes."""
    return {name: _microseconds(call, seconds) for name, call in calls.items()}


def _microseconds(work: Callable[[], object], seconds: float) -> float:
    """Return the median time of a call over five spells, after one more spell to warm up."""
    work()  # The first call compiles kernels and builds indexes.
    means = []
    for _ in range(6):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds / 5:
            work()
            calls += 1
        means.append(elapsed / calls * 1e6)
    return statistics.median(means[1:])

"""Samples of 20-bit flipping from a ring that has wrapped, with hindsight and without."""

import itertools
import json
import statistics
import sys
import time
from typing import Any

import numpy as np

from rbtool import LazyTensorStorage, ReplayBuffer
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.buffers.workload import BATCH_SIZE
from rbtool.data.steps import ACTION, EPISODE_ID, NEXT_OBSERVATION, OBSERVATION, outcome_fields

BITS, SAMPLES = 20, 2000


class Goals:
    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved: Any, desired: Any, info: Any) -> Any:
        return (achieved == desired).all(-1)


def make_steps(start: int, count: int, length: int, envs: int) -> Any:
    rng, (step, env) = np.random.default_rng(start), np.divmod(start + np.arange(count), envs)
    steps = {
        (*root, name): rng.integers(0, 2, (count, BITS), np.int8)
        for root in (OBSERVATION, NEXT_OBSERVATION)
        for name in ("observation", "achieved_goal", "desired_goal")
    }
    if envs > 1:  # As from workers that each go at their own pace.
        env = rng.integers(envs, size=count)
    truncated = step % length == length - 1
    steps |= outcome_fields(np.full(count, -1, np.float32), np.zeros(count, bool), truncated)
    steps |= {ACTION: rng.integers(0, BITS, count), EPISODE_ID: step // length * envs + env}
    return steps_to_tensordict(steps)


def measure(rows: int, length: int, envs: int, writes: bool) -> dict[str, float]:
    """Return the median time of a sample. The two buffers share their rows, and take turns."""
    storage, written = LazyTensorStorage(rows), rows + rows // 2
    buffers = {
        "plain": ReplayBuffer(storage=storage, batch_size=BATCH_SIZE, seed=0),
        "hindsight": ReplayBuffer(
            storage=storage, batch_size=BATCH_SIZE, seed=1, hindsight=Goals()
        ),
    }
    for start in range(0, written, 50_000):
        buffers["plain"].writer.extend(make_steps(start, 50_000, length, envs))
    starts, times = itertools.count(written, envs), {name: list[float]() for name in buffers}
    for _ in range(SAMPLES):
        for name, buffer in buffers.items():
            if writes:
                buffer.writer.extend(make_steps(next(starts), envs, length, envs))
            began = time.perf_counter()
            buffer.sample()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(own) * 1e6 for name, own in times.items()}


cases = {"short": (20, 1, False), "long": (1000, 16, False), "written": (1000, 16, True)}
figures = {name: measure(int(sys.argv[1]), *case) for name, case in cases.items()}
print(json.dumps({f"{name} {kind}": one[kind] for name, one in figures.items() for kind in one}))

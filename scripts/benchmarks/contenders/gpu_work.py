"""The work of the GPU suite, and its stopwatch. Sizes and batches are update_work.py's."""

import time
from collections.abc import Callable

# Each has the name of rbtool's class, and whether its actions are discrete.
AGENTS = {
    "Continuous CQL": ("CQL", False),
    "Discrete CQL": ("CQL", True),
    "IQL": ("IQL", False),
    "TD3+BC": ("TD3BC", False),
    "SAC": ("SAC", False),
}
# rbtool's continuous CQL with another precision or penalty gradient.
VARIANTS = {
    "Continuous CQL, float32": ("float32", "sampled"),
    "Continuous CQL, exact gradient, float32": ("float32", "exact"),
}
RUNS = {
    "Default": (),
    "`device.storage=cuda`": ("device.storage=cuda",),
    "`sampler=prioritized`": ("sampler=prioritized",),
}
WARM_UP_CALLS = 30  # Enough for every library to compile and record.
TIMED_SECONDS = 1.0


def updates_per_second(update: Callable[[], object]) -> float:
    """The clock stops only once the GPU has finished."""
    import torch

    for _ in range(WARM_UP_CALLS):
        update()
    torch.cuda.synchronize()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < TIMED_SECONDS:
        update()
        calls += 1
    torch.cuda.synchronize()
    return calls / (time.perf_counter() - start)

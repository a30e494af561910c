"""The stopwatch that every contender uses."""

import time
from collections.abc import Callable

WARM_UP_SECONDS = 0.5
WARM_UP_CALLS = 3
TIMED_SECONDS = 2.0


def calls_per_second(work: Callable[[], object]) -> float:
    for _ in range(WARM_UP_CALLS):
        work()
    _repeat(work, WARM_UP_SECONDS)
    return _repeat(work, TIMED_SECONDS)


def _repeat(work: Callable[[], object], seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        work()
        calls += 1
    return calls / elapsed

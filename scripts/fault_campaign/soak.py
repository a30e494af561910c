"""Async workers, prioritized sampling and periodic saves, long enough for a leak to show."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from rbtool import LazyTensorStorage, MultiAsyncCollector, PrioritizedSampler, ReplayBuffer
from scripts.benchmarks.report import table
from scripts.fault_campaign.clock import Clock, check_rows
from scripts.fault_campaign.scenarios.base import read_rows, require_strict

DEFAULT_COUNT = 10_000_000
_READINGS, _SAVES = 10, 100
_RING_SHARE = 25
"""The ring holds this fraction of the frames, so it is full long before the first reading."""
_WORKERS, _ENVS_EACH, _BATCH_FRAMES, _SAMPLES_PER_BATCH = 2, 16, 1_000, 2
_MEMORY_SLACK, _TIME_SLACK = 1.05, 1.25


class Usage(NamedTuple):
    memory: int
    """Bytes of its own and of shared memory, without the files that the system caches."""
    descriptors: int
    threads: int
    cpu_seconds: float


class Reading(NamedTuple):
    frames: int
    owner: Usage
    workers: Usage
    disk: int
    """The most bytes that a save had since the reading before."""
    yardstick: float
    """The mean CPU seconds of some fixed work since then. Other programs slow that too."""


def run(seed: int, frames: int) -> bool:
    readings = measure(seed, frames)
    print(_table(readings))
    problems = [*growth(readings), *slowing(readings)]
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "\nNothing grew.")
    return not problems


def measure(seed: int, frames: int) -> list[Reading]:
    """Return one reading for each tenth of the frames, and check the last save row by row."""
    torch.manual_seed(seed)
    policy, readings = _Policy(), []
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(frames // _RING_SHARE),
        sampler=PrioritizedSampler(alpha=0.6, beta=0.4),
        batch_size=256,
        seed=seed,
    )
    before, saves, sizes, yardsticks = _children(), 0, [], []
    # The collector has no end, so that its workers are still there for the last reading.
    with (
        tempfile.TemporaryDirectory(prefix="rbtool-faults-") as folder,
        MultiAsyncCollector(
            [Clock] * _WORKERS,
            policy,
            num_envs=_ENVS_EACH,
            frames_per_batch=_BATCH_FRAMES,
            replay_buffer=buffer,
            seed=seed,
        ) as collector,
    ):
        for _ in collector:
            for _ in range(_SAMPLES_PER_BATCH):
                batch = buffer.sample()
                assert batch["priority_weight"].isfinite().all()
                batch["td_error"] = 10 ** torch.empty(len(batch)).uniform_(-4, 4)
                buffer.update_tensordict_priority(batch)
            collector.update_policy_weights_()
            yardsticks.append(_time_fixed_work())
            if collector.frames * _SAVES >= (saves + 1) * frames:
                buffer.dumps(folder)
                saves += 1
                sizes.append(sum(path.stat().st_size for path in Path(folder).iterdir()))
                if collector.frames * _READINGS >= (len(readings) + 1) * frames:
                    owner, workers = _usage([os.getpid()]), _usage(_children() - before)
                    yardstick = statistics.mean(yardsticks)
                    readings.append(
                        Reading(collector.frames, owner, workers, max(sizes), yardstick)
                    )
                    sizes, yardsticks = [], []
            if len(readings) == _READINGS:
                break
        require_strict(Path(folder))
        spans = check_rows(read_rows(Path(folder))).values()
        assert sum(map(len, spans)) == buffer.storage.max_size
    return readings


def growth(readings: Sequence[Reading]) -> Iterator[str]:
    """Yield what grew from the first third of the readings to the last.

    Medians are compared, since a reading may catch a passing peak.
    """
    for who in ("owner", "workers"):
        for what, slack in (("memory", _MEMORY_SLACK), ("descriptors", 1), ("threads", 1)):
            early, late = _thirds([getattr(getattr(one, who), what) for one in readings])
            if late > early * slack:
                yield f"the {what} of the {who} grew from {early:,} to {late:,}"
    sizes = [reading.disk for reading in readings]
    if max(sizes) > 2 * min(sizes):  # Dead rows may at most equal the live ones.
        yield f"the save grew from {min(sizes):,} bytes to {max(sizes):,}"


def slowing(readings: Sequence[Reading]) -> Iterator[str]:
    for who in ("owner", "workers"):
        times = zip(_microseconds(readings, who), readings[1:], strict=True)
        early, late = _thirds([spent / reading.yardstick for spent, reading in times])
        if late > early * _TIME_SLACK:
            yield f"the CPU time of the {who} grew by {late / early - 1:.0%} against the yardstick"


class _Policy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return (self.layer(observations).sin() > 0).long().squeeze(-1)


def _time_fixed_work() -> float:
    started = time.thread_time()
    sorted(map(str, range(1000)))
    return time.thread_time() - started


def _thirds(values: Sequence[float]) -> tuple[float, float]:
    count = len(values) // 3
    return statistics.median(values[:count]), statistics.median(values[-count:])


def _microseconds(readings: Sequence[Reading], who: str) -> list[float]:
    """Return the microseconds of CPU time for each frame, from each reading to the next."""
    return [
        1e6
        * (getattr(new, who).cpu_seconds - getattr(old, who).cpu_seconds)
        / (new.frames - old.frames)
        for old, new in itertools.pairwise(readings)
    ]


def _children() -> set[int]:
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if int(_stat(int(process.name))[1]) == os.getpid():
                found.add(int(process.name))
        except OSError:  # It has ended.
            continue
    return found


def _stat(pid: int) -> list[str]:
    """Return the fields of proc_pid_stat(5), from the third on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _usage(pids: Sequence[int] | set[int]) -> Usage:
    memory = descriptors = threads = ticks = 0
    for pid in pids:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = {name: value for name, _, value in (line.partition(":") for line in lines)}
        memory += sum(int(status[name].split()[0]) * 1024 for name in ("RssAnon", "RssShmem"))
        descriptors += len(list(Path(f"/proc/{pid}/fd").iterdir()))
        threads += int(status["Threads"])
        ticks += sum(map(int, _stat(pid)[11:13]))
    return Usage(memory, descriptors, threads, ticks / os.sysconf("SC_CLK_TCK"))


def _table(readings: Sequence[Reading]) -> str:
    # The first stretch has the imports in it.
    times = [
        ["", *(f"{one:.2f}" for one in _microseconds(readings, who))]
        for who in ("owner", "workers")
    ]
    rows = [
        [
            f"{frames:,}",
            f"{owner.memory / 1e6:.1f} + {workers.memory / 1e6:.1f}",
            f"{owner.descriptors} + {workers.descriptors}",
            f"{owner.threads} + {workers.threads}",
            owner_time and f"{owner_time} + {workers_time}",
            f"{yardstick * 1e6:.0f}",
            f"{disk / 1e6:.1f}",
        ]
        for (frames, owner, workers, disk, yardstick), owner_time, workers_time in zip(
            readings, *times, strict=True
        )
    ]
    header = [
        "Frames",
        "Memory, MB",
        "Descriptors",
        "Threads",
        "CPU, µs a frame",
        "Yardstick, µs",
        "Save, MB",
    ]
    return f"Each sum is the buffer's owner + its {_WORKERS} workers.\n\n{table(header, rows)}"

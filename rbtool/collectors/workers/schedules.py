"""Which worker is asked for which frames, and whose steps make the next batch."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rbtool.collectors.workers.pool import Job, Pool
from rbtool.collectors.workers.process import MOST_OPEN_ORDERS
from rbtool.data.steps import Array
from rbtool.errors import InputError, require_number

Wait = Callable[[Callable[[], bool]], None]


class Demand(NamedTuple):
    """Counts of frames, when a batch is due."""

    now: int
    per_batch: int
    delivered: int
    left: float
    random_left: int
    room_ahead: float
    """How many may be on order at once."""
    resets: bool
    """Whether each batch starts new episodes."""


class Schedule(ABC):
    stacks_parts = False
    runs_ahead = False
    cuts_short = False

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        """Those whose steps have not been taken yet, oldest first."""

    def attach(self, pool: Pool, widths: Array) -> None:
        """`widths` counts each worker's environments."""
        self._pool, self._widths = pool, widths

    @abstractmethod
    def share(self, worker: int) -> float:
        """The worker's part of the frames that pass during one of its jobs."""

    @abstractmethod
    def restart(self, delivered: int | None = None) -> None:
        """Workers have been reset, or have begun anew and been told this count of frames."""

    @abstractmethod
    def gather(self, demand: Demand, before_orders: Callable[[], None], wait: Wait) -> None: ...

    @abstractmethod
    def take(self) -> list[Job]:
        """The jobs that make the gathered batch."""


class Together(Schedule):
    """Each batch is the joint work of all workers."""

    def __init__(self, cat_results: Any, preemptive_threshold: float | None) -> None:
        super().__init__()
        if cat_results not in ("stack", 0, -1, None) or cat_results is False:
            raise InputError(f"cat_results must be 'stack', 0 or -1, not {cat_results!r}.")
        if preemptive_threshold is not None:
            require_number("preemptive_threshold", preemptive_threshold, 0, 1)
        self._threshold = 1.0 if preemptive_threshold is None else preemptive_threshold
        self.stacks_parts, self.cuts_short = cat_results in ("stack", None), self._threshold < 1
        self._dealt = self._frames_expected = 0
        self._out_of_step: set[int] = set()
        """The workers that cannot tell the count of frames from their own steps."""

    def share(self, worker: int) -> float:
        return self._widths[worker] / self._widths.sum()

    def restart(self, delivered: int | None = None) -> None:
        self._dealt = 0
        if delivered is None:
            self._out_of_step = set(range(len(self._widths)))
        else:
            self._out_of_step, self._frames_expected = set(), delivered

    def gather(self, demand: Demand, before_orders: Callable[[], None], wait: Wait) -> None:
        if not self.jobs:  # Or an interrupt has left a batch half made.
            before_orders()
            self._order(demand)
        jobs = [job for job in self.jobs if job.frames]
        enough = max(1, math.ceil(round(self._threshold * len(jobs), 6)))
        wait(lambda: sum(job.finished_at is not None for job in jobs) >= enough)
        self._pool.cut(range(len(self._widths)))
        wait(lambda: all(job.finished_at is not None for job in jobs))

    def take(self) -> list[Job]:
        jobs, self.jobs = self.jobs, []
        return jobs

    def _order(self, demand: Demand) -> None:
        frames, delivered = demand.now, demand.delivered
        if self.cuts_short and demand.random_left > 0:  # No worker knows how many the others make.
            frames = min(frames, demand.random_left)
        if delivered != self._frames_expected:
            self._out_of_step = set(range(len(self._widths)))
            if demand.random_left > 0:  # Workers deal what is left of the warm-up from the first.
                self._dealt = 0
        round_began = delivered - self._dealt % int(self._widths.sum())
        counts = self._deal(self._dealt + frames) - self._deal(self._dealt)
        self._dealt, self._frames_expected = self._dealt + frames, delivered + frames
        for worker, count in enumerate(counts.tolist()):
            clock = max(round_began, 0) if worker in self._out_of_step else None
            self.jobs.append(self._pool.submit(Job(worker, count, clock)))
        self._out_of_step -= set(np.flatnonzero(counts).tolist())

    def _deal(self, frames: int) -> Array:
        """Each worker's part of the first frames, dealt to all environments in turn."""
        rounds, rest = divmod(frames, int(self._widths.sum()))
        before = np.cumsum(self._widths) - self._widths
        return rounds * self._widths + np.clip(rest - before, 0, self._widths)


class FirstCome(Schedule):
    """Each batch is one worker's, and every worker has its next orders already."""

    runs_ahead = True

    def share(self, worker: int) -> float:
        return 1.0

    def restart(self, delivered: int | None = None) -> None:
        """Every order carries its own count of frames."""
        self._made_ahead = np.zeros_like(self._widths)
        """For each worker, how many steps it has made beyond those that were ordered."""

    def gather(self, demand: Demand, before_orders: Callable[[], None], wait: Wait) -> None:
        self._whole = demand.per_batch
        before_orders()
        self._order_ahead(demand)
        wait(lambda: self._first_finished() is not None)

    def take(self) -> list[Job]:
        job = self._first_finished()
        assert job is not None
        self.jobs.remove(job)
        return [job]

    def _order_ahead(self, demand: Demand) -> None:
        ordered = sum(job.frames for job in self.jobs)
        open_jobs = Counter(job.worker for job in self.jobs)
        for depth in range(MOST_OPEN_ORDERS):
            for worker in range(len(self._widths)):
                if open_jobs[worker] > depth:
                    continue
                frames = int(min(demand.per_batch, demand.left - ordered))
                if frames <= 0 or (ordered and ordered + frames > demand.room_ahead):
                    return
                ahead = self._made_ahead
                clock = demand.delivered + ordered + int(ahead.sum() - ahead[worker])
                if not demand.resets:
                    ahead[worker] = (ahead[worker] - frames) % self._widths[worker]
                job = Job(worker, frames, clock, demand.resets)
                self.jobs.append(self._pool.submit(job))
                ordered += frames
                open_jobs[worker] += 1

    def _first_finished(self) -> Job | None:
        """A worker's jobs go out in order, and the run's one short batch goes last."""
        oldest = {job.worker: job for job in reversed(self.jobs)}.values()
        whole = [job for job in oldest if job.frames == self._whole]
        finished = [job for job in whole or oldest if job.finished_at is not None]
        return min(finished, key=lambda job: job.finished_at or 0, default=None)

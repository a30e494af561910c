"""Which worker is asked for which frames, and whose steps make the next batch."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np

from rbtool.collectors.workers.pool import WorkerJob, WorkerPool
from rbtool.collectors.workers.worker import MOST_OPEN_ORDERS
from rbtool.data.steps import Array
from rbtool.options import Fraction, OptionError, check, checked


class BatchDemand(NamedTuple):
    """The collector's counts of frames at the moment when a batch is due."""

    now: int
    per_batch: int
    delivered: int
    left: float
    random_left: int
    room_ahead: float
    """How many frames may be on order at once."""
    resets: bool
    """Whether each batch starts new episodes."""


class WorkSchedule(ABC):
    """Orders jobs from a pool's workers, and picks those that make each batch.

    Attributes:
        stacks_parts: Whether a batch has a row for each worker.
        runs_ahead: Whether workers go on while a batch is being used.
        cuts_short: Whether a batch may be short, since slow workers are not waited for.
        jobs: The jobs whose steps have not been taken yet, oldest first.
    """

    stacks_parts = runs_ahead = cuts_short = False

    def __init__(self) -> None:
        self.jobs: list[WorkerJob] = []

    def attach(self, pool: WorkerPool, widths: Array) -> None:
        """Start on a pool. `widths` counts each worker's environments."""
        self._pool, self._widths = pool, widths

    def salvage(self, seconds: float) -> list[WorkerJob]:
        """Cut all jobs short, wait only so long, and return them with what steps they have."""
        self._pool.wind_down(seconds)
        # A worker that is still busy keeps its job, in case collecting goes on.
        still_open = {job for seat in self._pool.seats for job in seat.jobs}
        jobs, self.jobs = self.jobs, [job for job in self.jobs if job in still_open]
        return jobs

    def drop(self, workers: Collection[int]) -> list[WorkerJob]:
        """End these workers' jobs, and return them. No batch will be made of them."""
        self._pool.cut(workers)
        self._pool.wait(lambda: not any(self._pool.seats[worker].jobs for worker in workers))
        dropped = [job for job in self.jobs if job.worker in workers]
        self.jobs = [job for job in self.jobs if job.worker not in workers]
        return dropped

    @abstractmethod
    def share(self, worker: int) -> float:
        """Return the worker's part of the frames that pass during one of its jobs."""

    @abstractmethod
    def restart(self, delivered: int | None = None) -> None:
        """Note that workers were reset, or that all began anew and were told this count."""

    @abstractmethod
    def gather(self, demand: BatchDemand) -> None:
        """Place the orders that are due, and wait until a batch is ready."""

    @abstractmethod
    def take(self) -> list[WorkerJob]:
        """Remove and return the jobs that make the gathered batch."""


class JointBatches(WorkSchedule):
    """Each batch is the joint work of all workers."""

    @checked
    def __init__(self, cat_results: object, preemptive_threshold: Fraction | None) -> None:
        super().__init__()
        if cat_results is False:  # It would pass for 0.
            raise OptionError("cat_results", "must be stack, 0 or -1, not False.")
        check("cat_results", cat_results, Literal["stack", 0, -1] | None)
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

    def gather(self, demand: BatchDemand) -> None:
        if not self.jobs:  # An interrupt may have left a batch half made.
            self._order(demand)
        jobs = [job for job in self.jobs if job.frames]
        enough = max(1, math.ceil(round(self._threshold * len(jobs), 6)))
        self._pool.wait(lambda: sum(job.finished_at is not None for job in jobs) >= enough)
        self._pool.cut(range(len(self._widths)))
        self._pool.wait(lambda: all(job.finished_at is not None for job in jobs))

    def take(self) -> list[WorkerJob]:
        jobs, self.jobs = self.jobs, []
        return jobs

    def _order(self, demand: BatchDemand) -> None:
        """Deal the batch's frames to the workers, going on from where the last deal ended."""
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
            self.jobs.append(self._pool.submit(WorkerJob(worker, count, clock)))
        self._out_of_step -= set(np.flatnonzero(counts).tolist())

    def _deal(self, frames: int) -> Array:
        """Return each worker's part of the first frames, dealt to all environments in turn."""
        rounds, rest = divmod(frames, int(self._widths.sum()))
        before = np.cumsum(self._widths) - self._widths
        return rounds * self._widths + np.clip(rest - before, 0, self._widths)


class FirstComeBatches(WorkSchedule):
    """Each batch is one worker's, and every worker has its next orders already."""

    runs_ahead = True

    def share(self, worker: int) -> float:
        return 1.0

    def restart(self, delivered: int | None = None) -> None:
        # The count is not needed, since every order carries its own.
        self._made_ahead = np.zeros_like(self._widths)
        """For each worker, how many steps it has made beyond those that were ordered."""

    def gather(self, demand: BatchDemand) -> None:
        self._batch_frames = demand.per_batch
        self._order_ahead(demand)
        self._pool.wait(lambda: self._first_finished() is not None)

    def take(self) -> list[WorkerJob]:
        job = self._first_finished()
        assert job is not None
        self.jobs.remove(job)
        return [job]

    def _order_ahead(self, demand: BatchDemand) -> None:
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
                # These frames come after all that were ordered, and all that others made ahead.
                clock = demand.delivered + ordered + int(ahead.sum() - ahead[worker])
                if not demand.resets:
                    ahead[worker] = (ahead[worker] - frames) % self._widths[worker]
                job = WorkerJob(worker, frames, clock, demand.resets)
                self.jobs.append(self._pool.submit(job))
                ordered += frames
                open_jobs[worker] += 1

    def _first_finished(self) -> WorkerJob | None:
        """Find the next batch. A worker's jobs go in order, and the one short job goes last."""
        oldest = {job.worker: job for job in reversed(self.jobs)}.values()
        whole = [job for job in oldest if job.frames == self._batch_frames]
        finished = [job for job in whole or oldest if job.finished_at is not None]
        return min(finished, key=lambda job: job.finished_at or 0, default=None)

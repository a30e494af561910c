"""A collector's workers: their open orders, their failures and their replacements."""

import itertools
import logging
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import gymnasium

from rbtool.buffers.tally import Tally
from rbtool.collectors.numbering import IdExchange, Reserve
from rbtool.collectors.plan import Plan
from rbtool.collectors.source import Source
from rbtool.collectors.workers import messages
from rbtool.collectors.workers.hosting import Host, Worker
from rbtool.collectors.workers.messages import Failure, Reply
from rbtool.data.steps import EPISODE_ID, Key, Steps, concatenate, count_rows
from rbtool.envs.making import EnvSource
from rbtool.errors import InputError, WorkerError, describe_file_limit, one_line

logger = logging.getLogger(__name__)

_LEAST_SECONDS_TO_START = 120.0


@dataclass(eq=False)
class Job:
    """Frames wanted from one worker. If that fails, its replacement supplies the rest."""

    worker: int
    frames: int
    clock: int | None = None
    reset_first: bool = False
    was_cut: bool = False
    finished_at: int | None = None
    """Its place in the order in which jobs finished."""
    replies: list[tuple[IdExchange, Reply]] = field(default_factory=list)
    """Those whose steps have not been taken yet."""
    received: int = 0
    written: Tally = field(default_factory=Tally)
    """What its worker has put into the buffer itself, and the collector has yet to count."""


@dataclass
class _Seat:
    """A place in the pool, and the process that now holds it."""

    start: bytes
    process: Worker
    ids: IdExchange
    written: Tally = field(default_factory=Tally)
    """By that process, as far as it is known."""
    source: Source | None = None
    is_started: bool = False
    begin: messages.Begin | None = None
    transform_state: Mapping[str, Any] | None = None
    jobs: deque[Job] = field(default_factory=deque)


class Pool:
    def __init__(
        self,
        plan: Plan,
        sources: Sequence[EnvSource],
        reserve: Reserve,
        *,
        make_host: Callable[[], Host],
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        specs = _pickled_specs()
        starts = [_pickled(messages.Start(plan, source, specs)) for source in sources]
        self._reserve, self._timeout, self._max_restarts = reserve, timeout, max_restarts
        self.restarts = 0
        self.clock = 0
        """The count of frames at which a replacement's schedules start."""
        self.altered: set[Key] = set()
        self._events: queue.SimpleQueue[tuple[int, Worker, Any]] = queue.SimpleQueue()
        self._host = make_host()
        self._numbers, self._finishes = itertools.count(), itertools.count()
        self._error: Exception | None = None
        self._owner = os.getpid()
        self.seats: list[_Seat] = []
        try:
            for worker, start in enumerate(starts):
                self.seats.append(_Seat(start, self._launch(worker, start), IdExchange(reserve)))
        except BaseException as error:
            self.close(0)
            if advice := describe_file_limit(error):
                started = f"Only {len(self.seats)} of {len(starts)} workers could start."
                raise WorkerError(f"{started} {advice}") from None
            raise

    def sources(self) -> list[Source]:
        """Waits until every worker has made its environments."""
        self.wait(lambda: all(seat.source for seat in self.seats))
        return [seat.source for seat in self.seats if seat.source]

    def begin(self, worker: int, begin: messages.Begin) -> None:
        seat = self.seats[worker]
        seat.begin, self.clock = begin, begin.clock
        seat.process.send(begin)

    def reset(self, worker: int) -> None:
        self.seats[worker].process.send(messages.Reset())

    def submit(self, job: Job) -> Job:
        seat = self.seats[job.worker]
        if not job.frames:
            job.finished_at = next(self._finishes)
            return job
        seat.process.last_heard = time.monotonic()  # It may have been idle until now.
        seat.jobs.append(job)
        self._order(seat, job)
        return job

    def cut(self, workers: Sequence[int]) -> None:
        """Have these workers answer their open orders now."""
        message = messages.Cut(next(self._numbers))
        for seat in (self.seats[worker] for worker in workers):
            for job in seat.jobs:
                job.was_cut = True
            if seat.jobs:
                seat.process.send(message)

    def steps_of(self, job: Job) -> Steps:
        """Take a job's steps, under their final episode ids. Go in each worker's order."""
        parts, replies, job.replies = [], job.replies, []
        for ids, reply in replies:
            if reply.is_last:
                self.seats[job.worker].transform_state = reply.transform_state
            self.altered |= reply.altered
            if reply.steps:
                exchanged = ids.exchange(reply.steps[EPISODE_ID], reply.open_episodes)
                parts.append({**reply.steps, EPISODE_ID: exchanged})
        return concatenate(parts) if parts else {}

    def push(self, weights: Any) -> None:
        self._host.push(_pickled(weights))

    def wait(self, is_enough: Callable[[], bool]) -> None:
        """Take in replies until the condition holds. Raises if a worker fails for good."""
        while self._error is None and not is_enough():
            self._take_in_events(0.05)
        if self._error is not None:
            raise self._error

    def wind_down(self, seconds: float) -> None:
        """Take in what the workers that are still sound have made, waiting only so long."""
        self.cut(range(len(self.seats)))
        deadline = time.monotonic() + seconds
        while any(s.jobs and s.is_started for s in self.seats) and time.monotonic() < deadline:
            self._take_in_events(0.05)

    def close(self, timeout: float) -> None:
        if os.getpid() != self._owner:  # A fork's copy must leave the workers alone.
            return
        self._error = self._error or RuntimeError("The collector has been shut down.")
        for seat in self.seats:
            seat.process.ask_to_stop()
        deadline = time.monotonic() + timeout
        for seat in self.seats:
            seat.process.end(deadline - time.monotonic() if seat.is_started else 0)
        for seat in self.seats:
            self._credit_writes(seat, seat.process.stop_writing())
        self._host.close()

    def _launch(self, worker: int, start: bytes) -> Worker:
        put = self._events.put
        process = self._host.launch(
            worker, lambda process, message: put((worker, process, message))
        )
        process.send(start)
        return process

    def _order(self, seat: _Seat, job: Job) -> None:
        clock = None if job.clock is None else job.clock + job.received
        frames = 0 if job.was_cut else job.frames - job.received
        seat.process.send(messages.Order(next(self._numbers), frames, clock, job.reset_first))

    def _take_in_events(self, seconds: float) -> None:
        # All of them, or a worker whose reply waits here would be taken for hung.
        with suppress(queue.Empty):
            while True:
                worker, process, message = self._events.get(timeout=seconds)
                seconds = 0
                if self.seats[worker].process is process:
                    self._receive(worker, message)
        for worker, seat in enumerate(self.seats):
            if self._error is None and (seat.jobs or not seat.is_started):
                self._check_alive(worker)

    def _receive(self, worker: int, message: Any) -> None:
        seat = self.seats[worker]
        if isinstance(message, Source):
            seat.source, seat.is_started = message, True
        elif isinstance(message, Reply) and seat.jobs:
            seat.jobs[0].replies.append((seat.ids, message))
            seat.jobs[0].received += count_rows(message.steps)
            if message.written is not None:
                self._credit_writes(seat, message.written)
            if message.failure is not None:
                self._fail(worker, message.failure)
            elif message.is_last:
                seat.jobs.popleft().finished_at = next(self._finishes)
        elif isinstance(message, Failure):
            self._fail(worker, message)
        elif isinstance(message, EOFError):
            self._fail(worker, seat.process.explain_end())

    def _credit_writes(self, seat: _Seat, written: Tally) -> None:
        """Share what the worker has written since it was last known among its open jobs."""
        new = written - seat.written
        steps, episodes = new.steps, new.episodes
        if steps <= 0:
            return
        seat.written = written
        for job in seat.jobs:
            own = min(steps, job.frames - job.received)
            job.received += own
            job.written += Tally(own, episodes)
            steps, episodes = steps - own, 0

    def _check_alive(self, worker: int) -> None:
        seat = self.seats[worker]
        process, heard = seat.process, seat.process.last_heard
        silence = time.monotonic() - heard
        if silence > 1 and process.has_ended():
            process.end(0)  # What it started may be keeping its pipe open.
        if self._timeout is None:
            return
        limit = self._timeout if seat.is_started else max(self._timeout, _LEAST_SECONDS_TO_START)
        if silence > limit and not process.has_ended():
            failure = process.explain_silence(limit, seat.is_started)
            if process.last_heard == heard:  # Or it was this process that had been paused.
                process.end(0)
                self._fail(worker, failure)

    def _fail(self, worker: int, failure: Failure) -> None:
        seat = self.seats[worker]
        # It may have been lost between a write and its report.
        self._credit_writes(seat, seat.process.stop_writing())
        is_final = failure.is_bad_input or seat.begin is None or self.restarts >= self._max_restarts
        if self._error is None and not is_final:
            self.restarts += 1
            logger.warning(
                f"Worker {worker} {failure.summary}. It is being replaced "
                f"({self.restarts} of {self._max_restarts} restarts)."
            )
            self._replace(worker)
            return
        seat.jobs.clear()
        if self._error is None and failure.is_bad_input:
            self._error = InputError(failure.summary)
            self._error.add_note(f"In worker {worker}:\n{failure.traceback}")
        elif self._error is None:
            spent = f" All {self.restarts} restarts are used up." if self.restarts else ""
            message = f"Worker {worker} {failure.summary}.{spent}\n{failure.traceback}"
            self._error = WorkerError(message.strip())

    def _replace(self, worker: int) -> None:
        seat = self.seats[worker]
        assert seat.begin is not None
        seat.process.ask_to_stop()
        seat.process.end(1)
        seat.process, seat.written = self._launch(worker, seat.start), Tally()
        seat.ids, seat.is_started = IdExchange(self._reserve), False
        streams = replace(seat.begin.streams, restarts=self.restarts)
        begin = replace(seat.begin, streams=streams, clock=self.clock)
        seat.process.send(replace(begin, transform_state=seat.transform_state))
        for job in seat.jobs:
            self._order(seat, job)


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"The environment, policy or transform cannot be sent to a worker: {one_line(error)}. "
            "Make what cannot be pickled inside the environment's factory, or at first use."
        ) from error


def _pickled_specs() -> list[bytes]:
    specs = []
    for spec in list(gymnasium.registry.values()):
        with suppress(Exception):
            specs.append(cloudpickle.dumps(spec))
    return specs

"""A collector's workers: their open orders, their failures and their replacements.

The pool reaches its workers through a `WorkerHost`, so it does not know where they run.
"""

import itertools
import logging
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import cloudpickle
import gymnasium

from rbtool.collectors.episodes import IdExchange, Reserve, StepTally
from rbtool.collectors.rollout import EnvDescription, RolloutPlan
from rbtool.collectors.workers.worker import Begin, Cut, Order, Reply, Reset, Setup, WorkerFailure
from rbtool.data.steps import EPISODE_ID, Key, Steps, concatenate, count_rows
from rbtool.envs.recipes import EnvSource
from rbtool.errors import InputError, WorkerError, describe_file_limit, one_line

logger = logging.getLogger(__name__)

_LEAST_SECONDS_TO_START = 120.0
_SECONDS_BETWEEN_LOOKS = 0.05


class WorkerHandle(Protocol):
    """The collector's hold on one worker. `last_heard` is a time of `time.monotonic`."""

    last_heard: float

    def send(self, message: Any) -> None:
        """Send a message without waiting. Bytes are taken to be a pickled message."""

    def has_ended(self) -> bool: ...

    def explain_end(self) -> WorkerFailure: ...

    def explain_silence(self, seconds: float, is_started: bool) -> WorkerFailure:
        """Find out where a silent worker is stuck, which takes a moment."""

    def ask_to_stop(self) -> None: ...

    def end(self, seconds: float) -> None:
        """Wait this long for the worker to stop, and then kill it."""

    def stop_writing(self) -> StepTally:
        """End any writing that the worker does to a buffer itself, and return all that it wrote."""


OnMessage = Callable[[WorkerHandle, Any], None]
"""Is called with a worker and each of its messages, and with an `EOFError` after the last."""


class WorkerHost(Protocol):
    """The place where workers run."""

    def launch(self, number: int, on_message: OnMessage) -> WorkerHandle:
        """Start the worker of this number, or its replacement. It gets the latest weights."""

    def push(self, pickled_weights: bytes) -> None:
        """Make these weights hold for every later order. Any thread may call this."""

    def close(self) -> None:
        """Free what the workers shared, once they have ended."""


@dataclass(eq=False)
class WorkerJob:
    """Frames wanted from one worker. If that worker fails, its replacement supplies the rest."""

    worker: int
    frames: int
    clock: int | None = None
    reset_first: bool = False
    was_cut: bool = False
    finished_at: int | None = None
    """The job's place in the order in which jobs finished, or None while it is open."""
    replies: list[tuple[IdExchange, Reply]] = field(default_factory=list)
    """The replies whose steps have not been taken yet, each with its sender's exchange."""
    received: int = 0
    written: StepTally = field(default_factory=StepTally)
    """What its worker has put into the buffer itself, and the collector has yet to count."""


@dataclass
class _Seat:
    """A place in the pool, and the worker that now holds it."""

    setup: bytes
    handle: WorkerHandle
    ids: IdExchange
    written: StepTally = field(default_factory=StepTally)
    """What that worker is known to have written to the buffer itself."""
    envs: EnvDescription | None = None
    is_started: bool = False
    begin: Begin | None = None
    transform_state: Mapping[str, Any] | None = None
    jobs: deque[WorkerJob] = field(default_factory=deque)


class WorkerPool:
    """Starts a worker for each source, and follows each job until its steps are taken.

    Replies arrive on the host's threads, but are only taken in by the thread that calls `wait`.
    """

    def __init__(
        self,
        plan: RolloutPlan,
        sources: Sequence[EnvSource],
        reserve: Reserve,
        *,
        make_host: Callable[[], WorkerHost],
        timeout: float | None,
        max_restarts: int,
    ) -> None:
        specs = _pickled_specs()
        setups = [_pickled(Setup(plan, source, specs)) for source in sources]
        self._reserve, self._timeout, self._max_restarts = reserve, timeout, max_restarts
        self.restarts = 0
        self.clock = 0
        """The count of frames at which a replacement's schedules start."""
        self.altered: set[Key] = set()
        self._events: queue.SimpleQueue[tuple[int, WorkerHandle, Any]] = queue.SimpleQueue()
        self._host = make_host()
        self._numbers, self._finishes = itertools.count(), itertools.count()
        self._error: Exception | None = None
        self._is_interrupted = False
        self._owner = os.getpid()
        self.seats: list[_Seat] = []
        try:
            for worker, setup in enumerate(setups):
                self.seats.append(_Seat(setup, self._launch(worker, setup), IdExchange(reserve)))
        except BaseException as error:
            self.close(0)
            if advice := describe_file_limit(error):
                started = f"Only {len(self.seats)} of {len(setups)} workers could start."
                raise WorkerError(f"{started} {advice}") from None
            raise

    def describe_envs(self) -> list[EnvDescription]:
        """Wait until every worker has made its environments, and return what they are."""
        self.wait(lambda: all(seat.envs for seat in self.seats))
        return [seat.envs for seat in self.seats if seat.envs]

    def begin(self, worker: int, begin: Begin) -> None:
        seat = self.seats[worker]
        seat.begin, self.clock = begin, begin.delivered
        seat.handle.send(begin)

    def reset(self, worker: int) -> None:
        self.seats[worker].handle.send(Reset())

    def submit(self, job: WorkerJob) -> WorkerJob:
        seat = self.seats[job.worker]
        if not job.frames:
            job.finished_at = next(self._finishes)
            return job
        seat.handle.last_heard = time.monotonic()  # It may have been idle until now.
        seat.jobs.append(job)
        self._order(seat, job)
        return job

    def cut(self, workers: Collection[int]) -> None:
        """Have these workers answer their open orders now."""
        message = Cut(next(self._numbers))
        for seat in (self.seats[worker] for worker in workers):
            for job in seat.jobs:
                job.was_cut = True
            if seat.jobs:
                seat.handle.send(message)

    def steps_of(self, job: WorkerJob) -> Steps:
        """Take a job's steps, under their final episode ids. Take a worker's jobs in order."""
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
        """Take in replies until the condition holds. Raise if a worker fails for good."""
        while self._error is None and not (self._is_interrupted or is_enough()):
            self._take_in_events()
        if self._error is not None:
            raise self._error

    def interrupt(self) -> None:
        """Make every `wait` return early from now on. Any thread may call this."""
        self._is_interrupted = True

    def wind_down(self, seconds: float) -> None:
        """Take in what the workers that are still sound have made, waiting only so long."""
        self.cut(range(len(self.seats)))
        deadline = time.monotonic() + seconds
        while any(s.jobs and s.is_started for s in self.seats) and time.monotonic() < deadline:
            self._take_in_events()

    def close(self, timeout: float) -> None:
        if os.getpid() != self._owner:  # A fork's copy must leave the workers alone.
            return
        self._error = self._error or RuntimeError("The collector has been shut down.")
        for seat in self.seats:
            seat.handle.ask_to_stop()
        deadline = time.monotonic() + timeout
        for seat in self.seats:
            seat.handle.end(deadline - time.monotonic() if seat.is_started else 0)
        for seat in self.seats:
            self._credit_writes(seat, seat.handle.stop_writing())
        self._host.close()

    def _launch(self, worker: int, setup: bytes) -> WorkerHandle:
        put = self._events.put
        handle = self._host.launch(worker, lambda sender, message: put((worker, sender, message)))
        handle.send(setup)
        return handle

    def _order(self, seat: _Seat, job: WorkerJob) -> None:
        clock = None if job.clock is None else job.clock + job.received
        frames = 0 if job.was_cut else job.frames - job.received
        seat.handle.send(Order(next(self._numbers), frames, clock, job.reset_first))

    def _take_in_events(self) -> None:
        # Take them all, or a worker whose reply waits here would be taken for hung.
        seconds = _SECONDS_BETWEEN_LOOKS
        with suppress(queue.Empty):
            while True:
                worker, handle, message = self._events.get(timeout=seconds)
                seconds = 0
                if self.seats[worker].handle is handle:
                    self._receive(worker, message)
        for worker, seat in enumerate(self.seats):
            if self._error is None and (seat.jobs or not seat.is_started):
                self._check_alive(worker)

    def _receive(self, worker: int, message: Any) -> None:
        seat = self.seats[worker]
        if isinstance(message, EnvDescription):
            seat.envs, seat.is_started = message, True
        elif isinstance(message, Reply) and seat.jobs:
            seat.jobs[0].replies.append((seat.ids, message))
            seat.jobs[0].received += count_rows(message.steps)
            if message.written is not None:
                self._credit_writes(seat, message.written)
            if message.failure is not None:
                self._fail(worker, message.failure)
            elif message.is_last:
                seat.jobs.popleft().finished_at = next(self._finishes)
        elif isinstance(message, WorkerFailure):
            self._fail(worker, message)
        elif isinstance(message, EOFError):
            self._fail(worker, seat.handle.explain_end())

    def _credit_writes(self, seat: _Seat, written: StepTally) -> None:
        """Share what the worker has written since it was last known among its open jobs."""
        new = written - seat.written
        steps, episodes = new.steps, new.episodes
        if steps <= 0:
            return
        seat.written = written
        for job in seat.jobs:
            own = min(steps, job.frames - job.received)
            job.received += own
            job.written += StepTally(own, episodes)
            steps, episodes = steps - own, 0

    def _check_alive(self, worker: int) -> None:
        seat = self.seats[worker]
        handle, heard = seat.handle, seat.handle.last_heard
        silence = time.monotonic() - heard
        if silence > 1 and handle.has_ended():
            handle.end(0)  # A process that it started may be keeping its pipe open.
        if self._timeout is None:
            return
        limit = self._timeout if seat.is_started else max(self._timeout, _LEAST_SECONDS_TO_START)
        if silence > limit and not handle.has_ended():
            failure = handle.explain_silence(limit, seat.is_started)
            if handle.last_heard == heard:  # Otherwise it was we who had been paused.
                handle.end(0)
                self._fail(worker, failure)

    def _fail(self, worker: int, failure: WorkerFailure) -> None:
        """Replace the worker if that is allowed, and else keep the error for `wait` to raise."""
        seat = self.seats[worker]
        # It may have been lost between a write and its report.
        self._credit_writes(seat, seat.handle.stop_writing())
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
        seat.handle.ask_to_stop()
        seat.handle.end(1)
        seat.handle, seat.written = self._launch(worker, seat.setup), StepTally()
        seat.ids, seat.is_started = IdExchange(self._reserve), False
        streams = replace(seat.begin.streams, restarts=self.restarts)
        seat.handle.send(Begin(streams, self.clock, seat.begin.share, seat.transform_state))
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

"""Jobs with time limits, in worker processes that have one thread each.

The processes are those that collectors use, so they need no main guard and end with their parent.
The parent's side comes first, and then the worker's.
"""

import logging
import math
import os
import queue
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import cloudpickle

from rbtool.collectors.workers.process import ChildProcess, WorkerProcess
from rbtool.collectors.workers.worker import Stop, WorkerFailure
from rbtool.interrupts import uninterrupted
from rbtool.training.budget import part_way

_GRACE_SECONDS = 0.5
"""So long after its limit a job is interrupted, and as long after that it is given up."""
_SECONDS_TO_STOP = 3.0
_SECONDS_BETWEEN_LOOKS = 0.2


class OutOfTime(BaseException):
    """Interrupts a job that has passed its limit. Like Ctrl-C, it is no `Exception`."""


def usable_cores() -> int:
    """Count the cores that this process may run on, up to any OMP_NUM_THREADS."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit) or cores) if limit.isdecimal() else cores


@dataclass(eq=False)
class TimedJob:
    """Some work for a worker, and what came of it."""

    label: str
    work: Callable[[Any, float], Any]
    """Is called with the worker's copy of the shared object, and the moment to stop by."""
    limit: float
    worker: int | None = None
    """The worker that must do it. A job without one leaves half its time to others that wait."""
    is_spare: bool = False
    """Whether it goes after all other jobs, even those that are submitted later."""

    state: Literal["waiting", "running", "done", "failed", "late"] = "waiting"
    result: Any = None
    failure: WorkerFailure | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in ("waiting", "running")


class _Assignment(NamedTuple):
    work: Callable[[Any, float], Any]
    stop_by: float
    limit: float


class _Answer(NamedTuple):
    state: Literal["done", "failed", "late"]
    result: Any = None
    failure: WorkerFailure | None = None


class JobPool:
    """Does jobs in the order of their submission. A worker starts once it is needed.

    Args:
        shared: Each worker gets a copy of this, in which jobs may keep things for later ones.
    """

    def __init__(self, shared: Any, size: int) -> None:
        self.size, self._shared = size, cloudpickle.dumps(shared)
        self.jobs: list[TimedJob] = []
        self._workers: dict[int, WorkerProcess] = {}
        self._running: dict[int, TimedJob] = {}
        self._inbox: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """End the workers. After an interrupt, they first get a moment to save."""
        patience = _SECONDS_TO_STOP if error_type is KeyboardInterrupt else 0
        with uninterrupted():
            for worker in self._workers.values():
                worker.ask_to_stop()
            end = time.monotonic() + patience
            for worker in self._workers.values():
                worker.end(end - time.monotonic())

    def submit(self, job: TimedJob) -> TimedJob:
        self.jobs.append(job)
        return job

    def wait(self, jobs: Collection[TimedJob], on_look: Callable[[], None]) -> None:
        """Keep the workers busy until these jobs are over. `on_look` is called now and then."""
        self._expire()
        while not all(job.is_over for job in jobs):
            self._assign()
            with suppress(queue.Empty):
                self._receive(*self._inbox.get(timeout=_SECONDS_BETWEEN_LOOKS))
            self._expire()
            on_look()

    def _expire(self) -> None:
        for job in self.jobs:
            patience = 2 * _GRACE_SECONDS if job.state == "running" else 0
            if not job.is_over and time.monotonic() > job.limit + patience:
                job.state = "late"

    def _assign(self) -> None:
        waiting = [job for job in self.jobs if job.state == "waiting"]
        started = []
        for job in sorted(waiting, key=lambda job: job.is_spare):
            allowed = reversed(range(self.size)) if job.worker is None else [job.worker]
            if (number := next((n for n in allowed if n not in self._running), None)) is not None:
                job.state, self._running[number] = "running", job
                started.append(number)
        others_wait = any(job.state == "waiting" and job.worker is None for job in waiting)
        for number in started:
            job = self._running[number]
            stop_by = part_way(job.limit, 0.5) if others_wait and job.worker is None else job.limit
            self._worker(number).send(_Assignment(job.work, stop_by, job.limit))

    def _worker(self, number: int) -> WorkerProcess:
        if number not in self._workers:
            with uninterrupted():
                worker = WorkerProcess(lambda *sent: self._inbox.put(sent), None, JobProcess)
                self._workers[number] = worker
            worker.send(self._shared)
        return self._workers[number]

    def _receive(self, worker: WorkerProcess, message: Any) -> None:
        number = next((n for n, one in self._workers.items() if one is worker), None)
        if number is None:
            return
        if not isinstance(message, _Answer):  # The worker is lost, and the next job starts another.
            failure = message if isinstance(message, WorkerFailure) else worker.explain_end()
            message = _Answer("failed", failure=failure)
            self._workers.pop(number).end(0)
        job = self._running.pop(number, None)
        if job is not None and not job.is_over:
            job.state, job.result, job.failure = message


class JobProcess(ChildProcess):
    """A worker process that does jobs in place of rollouts."""

    def make_loop(self, posted_weights: Callable[[], Any] | None) -> "_JobLoop":
        return _JobLoop(self._send)


class _JobLoop:
    """Takes the shared object, and then one assignment after another."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_stopping = False
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # The parent has warned about the data already, and its table says how each job went.
        logging.getLogger("rbtool").addHandler(logging.NullHandler())

    def accept(self, message: Any) -> None:
        if not isinstance(message, Stop):
            self._inbox.put(message)
        elif not self._is_stopping:
            self._is_stopping = True
            self._inbox.put(KeyboardInterrupt())
            signal.raise_signal(signal.SIGTERM)  # A job that trains saves, as after Ctrl-C.

    def run(self) -> None:
        try:
            shared = self._next()
            while True:
                self._send(_answer(self._next(), shared))
        except Exception as error:
            with suppress(OSError):
                self._send(WorkerFailure.of(error))
        finally:
            os._exit(0)  # Nothing is left to save, and unloading torch takes a while.

    def _next(self) -> Any:
        if isinstance(message := self._inbox.get(), BaseException):
            raise message
        return message


def _answer(assignment: _Assignment, shared: Any) -> _Answer:
    moment = assignment.limit + _GRACE_SECONDS
    try:
        with _interrupted_at(moment):
            return _Answer("done", assignment.work(shared, assignment.stop_by))
    except OutOfTime:
        return _Answer("late")
    except (Exception, SystemExit) as error:
        if time.monotonic() >= moment:  # A library may have made its own error of the interrupt.
            return _Answer("late")
        return _Answer("failed", failure=WorkerFailure.of(error))


@contextmanager
def _interrupted_at(moment: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    if not (math.isfinite(moment) and hasattr(signal, "setitimer")):  # Windows has no such timer.
        yield
        return
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(moment - time.monotonic(), 1e-3))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)

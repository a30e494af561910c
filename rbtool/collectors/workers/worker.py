"""A worker's side of the work, and the messages between it and its collector.

Nothing here knows what carries the messages.
"""

import pickle
import queue
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium
import numpy as np

from rbtool.collectors.episodes import IdCounter, StepTally
from rbtool.collectors.randomness import RandomStreams
from rbtool.collectors.rollout import Rollout, RolloutPlan
from rbtool.data.steps import Array, Key, Steps, count_rows
from rbtool.envs.recipes import EnvSource
from rbtool.errors import InputError, one_line

MOST_OPEN_ORDERS = 2
"""How many orders a worker may have whose steps the collector has not taken."""

# A worker carries these out in the order in which they come.


@dataclass(frozen=True)
class Setup:
    """Make the rollout, and answer with its `EnvDescription`."""

    plan: RolloutPlan
    source: EnvSource
    env_specs: list[bytes]
    """The parent's Gymnasium registry, since some ids are registered at run time."""


@dataclass(frozen=True)
class Begin:
    """Start the rollout anew. The first three fields are the arguments of `Rollout.begin`."""

    streams: RandomStreams
    delivered: int
    share: float
    transform_state: Mapping[str, Any] | None


class Reset:
    """Start new episodes."""


@dataclass(frozen=True)
class Order:
    """Make some frames, and answer with a `Reply`, or with several where that takes long."""

    number: int
    frames: int
    clock: int | None
    """How many frames come before these, where the worker cannot tell that itself."""
    reset_first: bool


# A worker acts on these at once.


@dataclass(frozen=True)
class Cut:
    """Answer the orders up to this number with whatever steps there are."""

    last_order: int


@dataclass(frozen=True)
class NewWeights:
    """Act with these weights from the next order on."""

    pickled: bytes


class Stop:
    """Close the environments and end."""


# A worker sends these.


@dataclass(frozen=True)
class WorkerFailure:
    """Why a worker cannot go on. The summary completes a sentence that begins "Worker 3"."""

    summary: str
    traceback: str
    is_bad_input: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, InputError):
            return cls(one_line(error), trace, is_bad_input=True)
        return cls(f"raised {type(error).__name__}: {one_line(error).rstrip('.')}", trace)

    @classmethod
    def hang(cls, seconds: float, stack: str) -> Self:
        return cls(f"hung, with no step for {seconds:g} s (worker_timeout)", stack)


@dataclass(frozen=True)
class Reply:
    """Steps for the oldest open order, under the worker's own episode ids."""

    steps: Steps
    open_episodes: Array
    altered: set[Key]
    is_last: bool
    """Whether it ends its order. Only such a reply has the transform's state."""
    transform_state: dict[str, Any] | None = None
    failure: WorkerFailure | None = None
    written: StepTally | None = None
    """All that the worker has written so far, if it writes to a buffer itself."""


class WorkerLoop:
    """A worker's main loop. One thread calls `run`, and another `accept`. A third reports progress.

    Args:
        send: Takes a message for the collector, or None as a sign of life.
        posted_weights: Gives any new weights, where they do not come as messages.
    """

    def __init__(
        self,
        send: Callable[[Any], None],
        seconds_between_reports: float,
        posted_weights: Callable[[], Any] | None = None,
    ) -> None:
        self._send, self._seconds_between_reports = send, seconds_between_reports
        self._new_weights = posted_weights or self._sent_weights
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._rollout: Rollout | None = None
        self._weights: list[bytes] = []
        self._order = self._last_cut = -1
        self._frames_owed = 0
        self._handover_error: Exception | None = None

    def accept(self, message: Any) -> None:
        """Take a message from the collector. An exception stands for one that could not be read."""
        if isinstance(message, Stop):
            self._stopping.set()
            self._cut(sys.maxsize)
        if isinstance(message, Cut):
            self._cut(message.last_order)
        elif isinstance(message, NewWeights):
            self._weights[:] = [message.pickled]
        else:
            self._inbox.put(message)

    def run(self) -> None:
        """Carry out messages until one says to stop, or something fails."""
        reporter = threading.Thread(target=self._report, daemon=True)
        reporter.start()
        try:
            while not self._stopping.is_set():
                message = self._inbox.get()
                if not self._stopping.is_set():
                    self._handle(message)
        except BaseException as error:
            with suppress(OSError):
                self._send(WorkerFailure.of(error))
        finally:
            self._stopping.set()
            if self._rollout is not None:
                self._rollout.envs.close()
            # What a daemon thread holds is never freed, and ale-py reports that as a leak at exit.
            self._rollout = None
            reporter.join(self._seconds_between_reports)

    def _handle(self, message: Any) -> None:
        if isinstance(message, BaseException):
            raise message
        if isinstance(message, Setup):
            _register(message.env_specs)
            self._rollout = Rollout(message.plan, message.source, IdCounter(), in_worker=True)
            self._send(self._rollout.description)
        rollout = self._rollout
        assert rollout is not None
        if isinstance(message, Begin):
            random.seed(message.streams.global_seed())
            np.random.seed(message.streams.global_seed())
            if message.transform_state is not None:
                rollout.plan.transform.load_state_dict(message.transform_state)
            rollout.begin(message.streams, message.delivered, message.share)
        elif isinstance(message, Reset):
            rollout.reset()
        elif isinstance(message, Order):
            self._fulfil(rollout, message)

    def _fulfil(self, rollout: Rollout, order: Order) -> None:
        if (pickled := self._new_weights()) is not None:
            assert rollout.actor is not None
            rollout.actor.load(pickle.loads(pickled))
        if order.reset_first:
            rollout.reset()
        if order.clock is not None:
            rollout.set_clock(order.clock)
        self._frames_owed, self._order = order.frames, order.number
        # Clear the flag before looking for a cut, so that none from the other thread is missed.
        rollout.cut_short = False
        if order.number <= self._last_cut:
            rollout.cut_short = True
        failure = None
        try:
            rollout.fill(order.frames)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            failure = WorkerFailure.of(error)
        with rollout.lock:
            if self._handover_error is not None:
                raise self._handover_error
            reply = self._reply(rollout, is_last=True)
            state = rollout.plan.transform.state_dict()
            self._send(replace(reply, transform_state=state, failure=failure))
        if failure is not None:
            self._stopping.set()

    def _reply(self, rollout: Rollout, is_last: bool) -> Reply:
        steps = rollout.take(self._frames_owed) if self._frames_owed else {}
        self._frames_owed -= count_rows(steps)
        return Reply(steps, rollout.open_episodes(), rollout.altered, is_last)

    def _cut(self, last_order: int) -> None:
        self._last_cut = last_order
        if (rollout := self._rollout) is not None and self._order <= last_order:
            rollout.cut_short = True

    def _sent_weights(self) -> bytes | None:
        return self._weights.pop() if self._weights else None

    def _report(self) -> None:
        """Hand over the steps made so far, and give a sign of life if there has been a step."""
        reported = 0
        while not self._stopping.wait(self._seconds_between_reports):
            if (rollout := self._rollout) is not None:
                self._hand_over(rollout)
                if rollout.steps_begun != reported:
                    reported = rollout.steps_begun
                    with suppress(OSError):
                        self._send(None)

    def _hand_over(self, rollout: Rollout) -> None:
        """Send an order's finished steps early, so that a hang or a kill spares them."""
        with rollout.lock:
            if rollout.emit_finished() and rollout.waiting and self._frames_owed:
                try:
                    self._send(self._reply(rollout, is_last=False))
                except Exception as error:
                    self._frames_owed = 0  # Later steps would follow a hole.
                    self._handover_error, rollout.cut_short = error, True


def _register(env_specs: list[bytes]) -> None:
    # Importing a package registers its ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for pickled in env_specs:
        with suppress(Exception):  # It then fails by name, if it is the one to be made.
            spec = pickle.loads(pickled)
            gymnasium.registry[spec.id] = spec

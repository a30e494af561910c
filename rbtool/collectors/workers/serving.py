"""A worker's side of the work, whatever carries its messages."""

import pickle
import random
import traceback
import warnings
from contextlib import suppress

import gymnasium
import numpy as np

from rbtool.collectors.numbering import IdCounter
from rbtool.collectors.rollout import Rollout
from rbtool.collectors.source import Source, altered_roots
from rbtool.collectors.workers.messages import Begin, Failure, Order, Reply, Start
from rbtool.data.steps import Key
from rbtool.errors import InputError, one_line


class Server:
    def __init__(self, start: Start) -> None:
        # Importing a package registers its ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for pickled in start.env_specs:
            with suppress(Exception):  # It then fails by name, if it is the one to be made.
                spec = pickle.loads(pickled)
                gymnasium.registry[spec.id] = spec
        self.rollout = Rollout(start.plan, start.source, IdCounter())
        self.source = Source.of(self.rollout.simulator, start.source)
        if self.rollout.actor is not None:
            self.rollout.actor.is_users = False
        self._altered: set[Key] | None = None
        self._order = self._last_cut = -1

    def begin(self, begin: Begin) -> None:
        random.seed(begin.streams.global_seed())
        np.random.seed(begin.streams.global_seed())
        if begin.transform_state is not None:
            self.rollout.plan.transform.load_state_dict(begin.transform_state)
        self.rollout.begin(begin.streams, begin.clock, begin.share)

    def load(self, pickled_weights: bytes) -> None:
        assert self.rollout.actor is not None
        self.rollout.actor.load(pickle.loads(pickled_weights))

    def cut(self, last_order: int) -> None:
        """Safe to call from another thread."""
        self._last_cut = last_order
        if self._order <= last_order:
            self.rollout.cut_short = True

    def fulfil(self, order: Order) -> Reply:
        rollout, failure = self.rollout, None
        if order.reset_first:
            rollout.reset()
        if order.clock is not None:
            rollout.clock = order.clock + rollout.waiting
        self._order, rollout.cut_short = order.number, False
        if order.number <= self._last_cut:
            rollout.cut_short = True
        try:
            rollout.fill(order.frames)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            failure = describe_failure(error)
        if self._altered is None and rollout.waiting:
            self._altered = altered_roots(rollout.simulator)
        steps = rollout.take(order.frames)
        state = rollout.plan.transform.state_dict()
        return Reply(steps, rollout.open_episodes(), state, self._altered or set(), failure)


def describe_failure(error: BaseException) -> Failure:
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, InputError):
        return Failure(one_line(error), trace, is_bad_input=True)
    return Failure(f"raised {type(error).__name__}: {one_line(error).rstrip('.')}", trace)

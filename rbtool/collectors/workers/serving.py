"""A worker's side of the work, whatever carries its messages."""

import pickle
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import gymnasium
import numpy as np

from rbtool.collectors.numbering import IdCounter
from rbtool.collectors.rollout import Rollout
from rbtool.collectors.source import Source
from rbtool.collectors.transformed import altered_roots
from rbtool.collectors.workers.messages import Begin, Failure, Order, Reply, Start
from rbtool.data.steps import count_rows


class Server:
    def __init__(self, start: Start, send: Callable[[Reply], None]) -> None:
        self._send = send
        # Importing a package registers its ids again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for pickled in start.env_specs:
            with suppress(Exception):  # It then fails by name, if it is the one to be made.
                spec = pickle.loads(pickled)
                gymnasium.registry[spec.id] = spec
        self.rollout = Rollout(start.plan, start.source, IdCounter())
        self.rollout.owns_process = True
        self.source = Source.of(self.rollout.simulator, start.source)
        if self.rollout.actor is not None:
            self.rollout.actor.is_users_policy = False
        self._order = self._last_cut = -1
        self._frames_owed = 0
        self._error: Exception | None = None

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

    def fulfil(self, order: Order) -> bool:
        """False if the rollout has failed."""
        rollout, failure = self.rollout, None
        self._frames_owed = order.frames
        if order.reset_first:
            rollout.reset()
        if order.clock is not None:
            rollout.set_clock(order.clock)
        self._order, rollout.cut_short = order.number, False
        if order.number <= self._last_cut:
            rollout.cut_short = True
        try:
            rollout.fill(order.frames)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            failure = Failure.of(error)
        with rollout.lock:
            if self._error is not None:
                raise self._error
            reply = self._reply(is_last=True)
            state = rollout.plan.transform.state_dict()
            self._send(replace(reply, transform_state=state, failure=failure))
        return failure is None

    def hand_over(self) -> None:
        """From another thread, send the steps made so far, so that a hang or a kill spares them."""
        with self.rollout.lock:
            if self.rollout.emit_finished() and self.rollout.waiting and self._frames_owed:
                try:
                    self._send(self._reply(is_last=False))
                except Exception as error:
                    self._frames_owed = 0  # Later steps would follow a hole.
                    self._error, self.rollout.cut_short = error, True

    def _reply(self, is_last: bool) -> Reply:
        rollout = self.rollout
        steps = rollout.take(self._frames_owed) if self._frames_owed else {}
        self._frames_owed -= count_rows(steps)
        return Reply(steps, rollout.open_episodes(), altered_roots(rollout.simulator), is_last)

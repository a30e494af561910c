"""The collector that runs in the calling process."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rbtool.collectors import weights
from rbtool.collectors.base import BaseCollector
from rbtool.collectors.options import check_names
from rbtool.collectors.rollout import Rollout
from rbtool.collectors.source import Source
from rbtool.collectors.streams import Streams
from rbtool.collectors.transformed import altered_roots
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.making import EnvSource, with_kwargs


class Collector(BaseCollector):
    """Runs a policy in one or many environments, a batch of steps at a time.

    Args:
        create_env_fn: A Gymnasium id, environment or vector environment, or a function that
            returns one. The collector closes it.
        policy: A module or function from observations to actions, or a `TensorDictModule`.
            None acts at random.
        create_env_kwargs: Arguments for the id or the function.
        options: `frames_per_batch` and the rest that all collectors take.
    """

    def __init__(
        self,
        create_env_fn: EnvSource,
        policy: Callable[..., Any] | None = None,
        *,
        create_env_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_names(type(self), options)
        super().__init__(policy, **options)
        self._batch_seconds: float | None = None
        source = with_kwargs(create_env_fn, create_env_kwargs)
        self._rollout = Rollout(self._plan, source, self._reserve)
        self._reset_choices = self._rollout.width
        self._pushed: weights.Weights | None = None
        self._loaded: weights.Weights | None = None
        try:
            self._started([Source.of(self._rollout.simulator, source)])
        except BaseException:
            self._rollout.simulator.close()
            raise

    def _begin(self, first_frame: int) -> None:
        members, width = range(self._plan.num_envs), self._rollout.width
        streams = Streams(self._seed, members, range(width), width, first_frame)
        self._rollout.begin(streams, self.frames)

    def _gather(self, frames: int) -> None:
        if (pushed := self._pushed) is not self._loaded:
            assert self._rollout.actor is not None and pushed is not None
            self._rollout.actor.load(pushed)
            self._loaded = pushed
        self._rollout.set_clock(self.frames)  # Dropped steps do not count.
        self._rollout.fill(frames, None if self.reset_at_each_iter else self._batch_seconds)

    def _take(self, frames: int) -> list[Steps]:
        return [self._rollout.take(frames)]

    _salvage = _take

    def _must_fill_batch(self) -> bool:
        return False  # It is full, unless `limit_batch_seconds` asked for less.

    def _altered(self) -> set[Key]:
        return altered_roots(self._rollout.simulator)

    def _reset(self, mask: Array) -> None:
        self._rollout.reset(mask)

    def _push(self, source: Any) -> None:
        actor = self._rollout.actor
        is_live = actor is not None and actor.policy is source and self._pushed is self._loaded
        if not is_live:
            self._pushed = weights.snapshot(source, self.policy)

    def _leave_policy_to_learner(self) -> None:
        if self._rollout.actor is not None:
            self._rollout.actor.take_copy()

    def _acting_weights(self) -> weights.Weights:
        assert self._rollout.actor is not None
        is_pending = self._pushed is not self._loaded
        source = self._pushed if is_pending else self._rollout.actor.policy
        return weights.snapshot(source, self.policy)

    def _transform_states(self) -> list[dict[str, Any]]:
        return [self._plan.transform.state_dict()]

    def _load_transform_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._plan.transform.load_state_dict(states[0])

    def _interrupt(self) -> None:
        self._rollout.cut_short = True

    def _close(self, timeout: float) -> None:
        self._rollout.simulator.close()

    def _close_while_busy(self) -> None:
        def close_after_the_step() -> None:
            with self._lock:
                self._rollout.simulator.close()

        threading.Thread(target=close_after_the_step, daemon=True).start()


def limit_batch_seconds(collector: object, seconds: float) -> None:
    """Have a `Collector` deliver a batch short where it takes longer than about this."""
    if isinstance(collector, Collector):
        collector._batch_seconds = seconds

"""Drawing the random actions and the noise of a block of steps."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rbtool.collectors.masks import MaskAt, pick_allowed
from rbtool.collectors.streams import ACTIONS, ALLOWED, NOISE, Streams
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import Array, Steps, concatenate, count_rows, take_rows
from rbtool.envs.base import leaves_of

_MANY_MEMBERS, _STEPS_AHEAD = 16, 256


class Chance:
    """Draws for some steps of every environment, time first. How they are cut up is no matter."""

    def __init__(self, streams: Streams, action_space: Space, batch_shape: tuple[int, ...]) -> None:
        self._streams, self.action_space, self._batch_shape = streams, action_space, batch_shape
        self._width = math.prod(batch_shape) // len(streams.members)
        self._ahead: Steps = {}

    def actions(self, length: int) -> Steps:
        if len(self._streams.members) < _MANY_MEMBERS:
            return self._draw_actions(length)
        # A large batch has short blocks, and visiting each stream would cost more than stepping.
        if not self._ahead:
            self._ahead = self._draw_actions(length + _STEPS_AHEAD)
        elif count_rows(self._ahead) < length:
            self._ahead = concatenate([self._ahead, self._draw_actions(length + _STEPS_AHEAD)])
        drawn, self._ahead = self._ahead, take_rows(self._ahead, slice(length, None))
        return take_rows(drawn, slice(length))

    def actions_by_step(self, length: int, mask_at: MaskAt | None) -> Callable[[int], Steps]:
        """From a step's number to a random action, among those that its mask allows."""
        if mask_at is None:
            drawn = self.actions(length)
            return lambda t: {key: rows[t] for key, rows in drawn.items()}
        assert isinstance(self.action_space, spaces.Discrete)
        start, draws = self.action_space.start, self._uniform(self._allowed_rngs, length)
        return lambda t: {(): start + pick_allowed(mask_at(t), draws[t])}

    def uniform(self, length: int) -> Array:
        return self._uniform(self._rngs, length)

    def normal(self, length: int, shape: tuple[int, ...]) -> Array:
        size = (length * self._width, *shape)
        return self._joined([rng.standard_normal(size) for rng in self._rngs], length)

    @cached_property
    def _action_streams(self) -> list["_ActionStream"]:
        seeds = self._streams.of(ACTIONS)
        return [_ActionStream(self.action_space, self._width, one) for one in seeds]

    @cached_property
    def _rngs(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seeds) for seeds in self._streams.of(NOISE)]

    @cached_property
    def _allowed_rngs(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seeds) for seeds in self._streams.of(ALLOWED)]

    def _draw_actions(self, length: int) -> Steps:
        drawn = [stream.take(length * self._width) for stream in self._action_streams]
        return {key: self._joined([one[key] for one in drawn], length) for key in drawn[0]}

    def _uniform(self, rngs: Sequence[np.random.Generator], length: int) -> Array:
        return self._joined([rng.random(length * self._width) for rng in rngs], length)

    def _joined(self, members: Sequence[Array], length: int) -> Array:
        rows = members[0] if len(members) == 1 else np.stack(members, axis=1)
        return rows.reshape(length, *self._batch_shape, *members[0].shape[1:])


class _ActionStream:
    def __init__(self, space: Space, width: int, seeds: np.random.SeedSequence) -> None:
        leaves = leaf_spaces(space).values()
        size = sum(256 if leaf.shape is None else math.prod(leaf.shape) for leaf in leaves)
        self._space, self._at_once = space, max(1, 4096 // size, 16 * width)
        self._batched = batch_space(space, self._at_once)
        # Leaf by leaf, since a Dict or Tuple would pass only 31 bits on to each.
        batched_leaves = leaf_spaces(self._batched).values()
        states = seeds.generate_state(len(batched_leaves), np.uint64).tolist()
        for leaf, state in zip(batched_leaves, states, strict=True):
            leaf.seed(state)
        self._drawn = self._draw()

    def take(self, count: int) -> Steps:
        draws = -(-max(0, count - count_rows(self._drawn)) // self._at_once)
        drawn = concatenate([self._drawn, *(self._draw() for _ in range(draws))])
        self._drawn = take_rows(drawn, slice(count, None))
        return take_rows(drawn, slice(count))

    def _draw(self) -> Steps:
        return leaves_of(self._space, self._batched.sample(), (self._at_once,))

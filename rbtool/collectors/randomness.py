"""A rollout's randomness: its environments' seeds, its random actions and its noise.

Each stream depends on the collector's seed and the environment's number alone. So the same
environments give the same steps, however they are divided among workers or cut into batches.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import Array, Steps, concatenate, count_rows, take_rows
from rbtool.envs.base import leaves_of

MaskAt: TypeAlias = Callable[[int], Array]
"""Gives the action mask of a block's step, from the step's number."""

_ENV, _ACTIONS, _NOISE, _ALLOWED = range(4)  # What a stream is for.
_ENV_SEED_BITS = 30
_GOLDEN_SHARE = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio.
_MANY_MEMBERS, _STEPS_AHEAD = 16, 256


@dataclass(frozen=True)
class RandomStreams:
    """Says which random streams belong to one rollout.

    Attributes:
        members: The numbers of its `num_envs` environments, counted over all workers.
        places: The same, but counting each member of a vector environment.
        all_places: How many places all workers have together.
        first_frame, restarts: The frame at which collecting resumed, and how many workers have
            been replaced. These keep a stream from being used twice.
    """

    seed: int
    members: range
    places: range
    all_places: int
    first_frame: int = 0
    restarts: int = 0

    def member_seeds(self, purpose: int) -> list[np.random.SeedSequence]:
        key = (purpose, self.first_frame, self.restarts)
        return [np.random.SeedSequence(self.seed, spawn_key=(*key, n)) for n in self.members]

    def env_seeds(self) -> range:
        """Return the seeds of the environments' first resets.

        They count up, since some environments take only 31 bits, in which drawn seeds would
        collide. Steps of the golden ratio keep the starts of any thousand neighbouring collector
        seeds at least 400,000 apart.
        """
        shift = np.random.SeedSequence([_ENV, self.first_frame]).generate_state(1, np.uint64).item()
        start = (self.seed * _GOLDEN_SHARE + shift) % 2**64 >> (64 - _ENV_SEED_BITS)
        start += self.restarts * self.all_places
        return range(start + self.places.start, start + self.places.stop)

    def global_seed(self) -> int:
        """Return a seed for the global generators, which a policy or an environment may use."""
        return 2**31 + self.env_seeds()[0]


class RandomDraws:
    """Draws actions and noise for a block of steps, in the shape [time, *batch, ...]."""

    def __init__(
        self, streams: RandomStreams, action_space: Space, batch_shape: tuple[int, ...]
    ) -> None:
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
        """Return a function from a step's number to a random action that its mask allows."""
        if mask_at is None:
            drawn = self.actions(length)
            return lambda t: {key: rows[t] for key, rows in drawn.items()}
        assert isinstance(self.action_space, spaces.Discrete)
        start, draws = self.action_space.start, self._uniform(self._allowed_rngs, length)
        return lambda t: {(): start + _pick_allowed(mask_at(t), draws[t])}

    def uniform(self, length: int) -> Array:
        return self._uniform(self._rngs, length)

    def normal(self, length: int, shape: tuple[int, ...]) -> Array:
        size = (length * self._width, *shape)
        return self._joined([rng.standard_normal(size) for rng in self._rngs], length)

    @cached_property
    def _action_streams(self) -> list["_ActionStream"]:
        seeds = self._streams.member_seeds(_ACTIONS)
        return [_ActionStream(self.action_space, self._width, one) for one in seeds]

    @cached_property
    def _rngs(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seeds) for seeds in self._streams.member_seeds(_NOISE)]

    @cached_property
    def _allowed_rngs(self) -> list[np.random.Generator]:
        return [np.random.default_rng(seeds) for seeds in self._streams.member_seeds(_ALLOWED)]

    def _draw_actions(self, length: int) -> Steps:
        drawn = [stream.take(length * self._width) for stream in self._action_streams]
        return {key: self._joined([one[key] for one in drawn], length) for key in drawn[0]}

    def _uniform(self, rngs: Sequence[np.random.Generator], length: int) -> Array:
        return self._joined([rng.random(length * self._width) for rng in rngs], length)

    def _joined(self, members: Sequence[Array], length: int) -> Array:
        rows = members[0] if len(members) == 1 else np.stack(members, axis=1)
        return rows.reshape(length, *self._batch_shape, *members[0].shape[1:])


class _ActionStream:
    """One member's random actions. It samples a fixed number at a time, however many are taken."""

    def __init__(self, space: Space, width: int, seeds: np.random.SeedSequence) -> None:
        leaves = leaf_spaces(space).values()
        size = sum(256 if leaf.shape is None else math.prod(leaf.shape) for leaf in leaves)
        self._space, self._at_once = space, max(1, 4096 // size, 16 * width)
        self._batched = batch_space(space, self._at_once)
        # Seed each leaf, since a Dict or Tuple would pass only 31 bits on to each.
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


def _pick_allowed(flags: Array, uniform: Array) -> Array:
    """Pick the position of a true flag by a draw from [0, 1), or of any flag if none is true."""
    # A final observation's mask is often empty, and a vector environment still wants an action.
    passed = (flags | ~flags.any(-1, keepdims=True)).cumsum(-1)
    return (passed > (uniform * passed[..., -1])[..., None]).argmax(-1)


class TorchStream:
    """A policy's own share of torch's global generators, apart from the learner's draws."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[index])
        self._states = [
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in self._generators
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for number, generator in enumerate(self._generators):
            before = generator.get_state()
            generator.set_state(self._states[number])
            self._states[number] = before

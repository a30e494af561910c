"""Exploration: noise on a policy's actions, and the random frames before the policy acts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.collectors.randomness import MaskAt, RandomDraws
from rbtool.data.spaces import Space, describe_space
from rbtool.data.steps import Array, Steps
from rbtool.errors import InputError
from rbtool.options import Count, Fraction, PositiveOrZero, check

Perturb: TypeAlias = Callable[[int, Steps], Steps]
"""Gives the action to take, from the number of a block's step and the policy's action."""


class Exploration(ABC):
    """A level of noise that moves in a straight line over `annealing_num_steps` frames."""

    def __init__(
        self, name: str, start: float, end: float | None, frames: int | None, levels: object
    ) -> None:
        start = check(f"{name}_init", start, levels)
        if end is not None or frames is not None:
            end = check(f"{name}_end", end, levels)
            frames = check("annealing_num_steps", frames, Count)
        self._schedule = [0, frames or 1], [start, start if end is None else end]

    def level(self, frames: Array) -> Array:
        return np.interp(frames, *self._schedule)

    def require_suitable(self, action_space: Space) -> None:  # noqa: B027
        """Refuse a space that this noise makes no sense in."""

    @abstractmethod
    def for_block(self, draws: RandomDraws, frames: Array, mask_at: MaskAt | None) -> Perturb:
        """Draw the noise for a block, given the count of frames before each of its steps."""


class EpsilonGreedy(Exploration):
    """Takes a random allowed action in place of the policy's, with probability epsilon."""

    def __init__(
        self,
        eps_init: float = 0.1,
        eps_end: float | None = None,
        annealing_num_steps: int | None = None,
    ) -> None:
        super().__init__("eps", eps_init, eps_end, annealing_num_steps, Fraction)

    def for_block(self, draws: RandomDraws, frames: Array, mask_at: MaskAt | None) -> Perturb:
        uniform, random = draws.uniform(len(frames)), draws.actions_by_step(len(frames), mask_at)
        explores = uniform < _leading(self.level(frames), uniform.ndim)

        def perturb(t: int, action: Steps) -> Steps:
            if not explores[t].any():
                return action
            return choose(explores[t], random(t), action)

        return perturb


class GaussianNoise(Exploration):
    """Adds noise to a Box action, and clips it to its bounds.

    Sigma is a share of half the action's range, or in the action's units where it has no bounds.
    """

    def __init__(
        self,
        sigma_init: float = 0.1,
        sigma_end: float | None = None,
        annealing_num_steps: int | None = None,
    ) -> None:
        super().__init__("sigma", sigma_init, sigma_end, annealing_num_steps, PositiveOrZero)

    def require_suitable(self, action_space: Space) -> None:
        if not _is_continuous(action_space):
            raise InputError(
                f"GaussianNoise needs a Box of floats, and the actions are "
                f"{describe_space(action_space)}. Use EpsilonGreedy."
            )

    def for_block(self, draws: RandomDraws, frames: Array, mask_at: MaskAt | None) -> Perturb:
        box = draws.action_space
        assert isinstance(box, spaces.Box)
        radius = np.where(box.bounded_below & box.bounded_above, box.high / 2 - box.low / 2, 1)
        noise = draws.normal(len(frames), box.shape) * radius
        noise *= _leading(self.level(frames), noise.ndim)
        return lambda t, action: {(): (action[()] + noise[t]).clip(box.low, box.high)}


def noise_for(
    action_space: Space, start: float, end: float | None = None, frames: int | None = None
) -> Exploration:
    """Return Gaussian noise for continuous actions, and epsilon-greedy for any others."""
    return (GaussianNoise if _is_continuous(action_space) else EpsilonGreedy)(start, end, frames)


class FrameClock:
    """One rollout's view of the count of frames over all workers.

    Noise follows that count, and its first `random_frames` are the warm-up. Those are dealt to all
    environments in turn, so in the warm-up's last round only the first few may act at random.

    Args:
        places: The numbers of the rollout's environments, among those of all workers.
        share: The rollout's part of all frames. With 1, it counts as the only one.
    """

    def __init__(self, random_frames: int, places: range, share: float) -> None:
        self._random_frames, self._width, self._share = random_frames, len(places), share
        self._first_place = places.start if share < 1 else 0
        self.set(delivered=0, waiting=0)

    def set(self, delivered: int, waiting: int) -> None:
        """Set the count, from all frames that were delivered and the rollout's waiting ones."""
        self._frames = float(delivered + waiting)
        all_places = round(self._width / self._share)
        # Beside other workers, the waiting steps belong to a round that has yet to be dealt.
        made_ahead = waiting if all_places > self._width else 0
        left = self._random_frames - delivered - waiting + made_ahead
        rounds, rest = divmod(max(left, 0), all_places)
        own_rest = min(max(rest - self._first_place, 0), self._width)
        self._random_left = max(rounds * self._width + own_rest - made_ahead, 0)
        # Every worker takes a partial round, even one with no random frame in it, so that the
        # streams stay those of one process.
        self._in_partial_round = own_rest if rest else None

    def advance(self, rows: int) -> None:
        self._frames += rows / self._share
        self._random_left = max(self._random_left - rows, 0)

    def frames_before(self, steps: int) -> Array:
        """Return, for each of the next steps, how many frames will have been collected by then."""
        return self._frames + self._width / self._share * np.arange(steps)

    @property
    def random_steps(self) -> int:
        """How many steps are left in which every environment acts at random."""
        return max((self._random_left - (self._in_partial_round or 0)) // self._width, 0)

    @property
    def is_warming_up(self) -> bool:
        return self._random_left > 0 or self._in_partial_round is not None

    def take_partial_round(self, idle: Array) -> Array:
        """Return which environments act at random in this step. An idle one gives no frame."""
        self._in_partial_round = None
        return ~idle & ((~idle).cumsum() <= self._random_left)


def choose(is_random: Array, drawn: Steps, action: Steps) -> Steps:
    """Return the drawn action for each environment whose flag is set, and else the policy's."""
    return {
        key: np.where(_leading(is_random, leaf.ndim), drawn[key], leaf)
        for key, leaf in action.items()
    }


def _is_continuous(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def _leading(values: Array, dimensions: int) -> Array:
    """Add trailing axes, so that the values broadcast along an array's leading ones."""
    return np.reshape(values, np.shape(values) + (1,) * (dimensions - np.ndim(values)))

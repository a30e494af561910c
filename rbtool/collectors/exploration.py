"""Noise on a policy's actions, on a schedule of frames."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.collectors.chance import Chance
from rbtool.collectors.counts import frame_count
from rbtool.collectors.masks import MaskAt
from rbtool.data.spaces import Space, describe_space
from rbtool.data.steps import Array, Steps
from rbtool.errors import InputError, require_number

Perturb: TypeAlias = Callable[[int, Steps], Steps]
"""From a block's step number and the policy's action to the action to take."""


class Exploration(ABC):
    """A level of noise that moves in a straight line over `annealing_num_steps` frames."""

    def __init__(
        self, name: str, start: float, end: float | None, frames: int | None, most: float
    ) -> None:
        require_number(f"{name}_init", start, 0, most)
        if end is not None or frames is not None:
            require_number(f"{name}_end", end, 0, most)
            frames = frame_count("annealing_num_steps", frames)
        self._schedule = [0, frames or 1], [start, start if end is None else end]

    def level(self, frames: Array) -> Array:
        return np.interp(frames, *self._schedule)

    def check(self, action_space: Space) -> None:  # noqa: B027
        """Refuse a space that this noise makes no sense in."""

    @abstractmethod
    def plan(self, chance: Chance, frames: Array, mask_at: MaskAt | None) -> Perturb:
        """Draw the noise for a block, whose steps are taken after these many frames."""


class EpsilonGreedy(Exploration):
    """Takes a random allowed action in place of the policy's, with probability epsilon."""

    def __init__(
        self,
        eps_init: float = 0.1,
        eps_end: float | None = None,
        annealing_num_steps: int | None = None,
    ) -> None:
        super().__init__("eps", eps_init, eps_end, annealing_num_steps, most=1)

    def plan(self, chance: Chance, frames: Array, mask_at: MaskAt | None) -> Perturb:
        draws, random = chance.uniform(len(frames)), chance.actions_by_step(len(frames), mask_at)
        explores = draws < _leading(self.level(frames), draws.ndim)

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
        super().__init__("sigma", sigma_init, sigma_end, annealing_num_steps, most=np.inf)

    def check(self, action_space: Space) -> None:
        if not _is_continuous(action_space):
            raise InputError(
                f"GaussianNoise needs a Box of floats, and the actions are "
                f"{describe_space(action_space)}. Use EpsilonGreedy."
            )

    def plan(self, chance: Chance, frames: Array, mask_at: MaskAt | None) -> Perturb:
        box = chance.action_space
        assert isinstance(box, spaces.Box)
        radius = np.where(box.bounded_below & box.bounded_above, box.high / 2 - box.low / 2, 1)
        noise = chance.normal(len(frames), box.shape) * radius
        noise *= _leading(self.level(frames), noise.ndim)
        return lambda t, action: {(): (action[()] + noise[t]).clip(box.low, box.high)}


def noise_for(
    action_space: Space, start: float, end: float | None = None, frames: int | None = None
) -> Exploration:
    """Gaussian noise where that is possible, and else epsilon-greedy."""
    return (GaussianNoise if _is_continuous(action_space) else EpsilonGreedy)(start, end, frames)


def choose(is_random: Array, drawn: Steps, action: Steps) -> Steps:
    """For each environment, the drawn action where its flag is set, and else the policy's."""
    return {
        key: np.where(_leading(is_random, leaf.ndim), drawn[key], leaf)
        for key, leaf in action.items()
    }


def _is_continuous(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def _leading(values: Array, dimensions: int) -> Array:
    return np.reshape(values, np.shape(values) + (1,) * (dimensions - np.ndim(values)))

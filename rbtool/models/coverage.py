"""How far the states of a log reach, and what a simulator does beyond them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rbtool.models.system import SystemSteps

_LINEAR_REACH = 0.25
"""A linear column counts as covered this share of its range beyond it, if the reward is known."""
_SIMULATED_REACH = 0.5
"""Without terminals, a state may be simulated this share of its range beyond it."""
_MARGIN, _LOST = 0.05, 0.25
_WALL_SHARE, _WALL_TIES = 0.01, 5


class Placement(NamedTuple):
    """Where a simulated step has led, in tensors of [members, runs, ...]."""

    state: Tensor
    held_back: Tensor
    """How far each column would have gone on, as a share of its range, had it not been held."""
    is_outside: Tensor
    """Whether the state is beyond what the log covers."""
    is_lost: Tensor
    """Whether it is so far beyond that the run counts as terminated."""


class Coverage:
    """The range of each column of a log.

    A simulator's best guess goes somewhat beyond it. But where episodes terminate, the range may
    well be that in which they survive. A state is then held inside it, and a run that pushes far
    beyond it is lost, unless ending would be to its gain.

    Args:
        is_linear: Which columns a linear fit predicts as well as a network.
    """

    def __init__(self, steps: SystemSteps, is_linear: Tensor) -> None:
        reached, outward = steps.successor[steps.continues], torch.tensor([[-1.0], [1.0]])
        ends = torch.stack(torch.cat([steps.state, reached]).aminmax(dim=0))
        self._size = (ends[1] - ends[0]).clamp(min=1e-200)
        # Where many steps lead to the very end of a range, that is a wall, such as an empty tank.
        ties = (reached[:, None] == ends).sum(dim=0)
        is_fine = steps.distinct_values > len(steps) / 10
        is_wall = (ties >= _WALL_SHARE * len(steps)) | (ties >= _WALL_TIES) & is_fine

        can_end = bool(steps.terminated.any())
        covered = _LINEAR_REACH * is_linear * (steps.formula is not None)
        simulated = covered if can_end else _SIMULATED_REACH
        self._covered = tuple(ends + outward * self._size * covered)
        self._limits = tuple(ends + outward * self._size * simulated * ~is_wall)
        self._walls = tuple(ends.where(is_wall, outward * math.inf))
        self._lost_beyond = (
            _LOST if can_end and steps.reward @ steps.weight.double() > 0 else math.inf
        )

        low, high = steps.reward[steps.weight > 0].aminmax()
        beyond = 0 if can_end else _SIMULATED_REACH * (high - low)
        self.reward_range = low - beyond, high + beyond

    def place(self, moved: Tensor, held_back: Tensor) -> Placement:
        """Place the states that steps would lead to, given how far they were held back before."""
        moved = moved.clamp(*self._walls)
        state = moved.clamp(*self._limits)
        overshoot = (moved - state).abs() / self._size
        held_back = (held_back + overshoot) * (overshoot > 0)
        beyond = ((state - state.clamp(*self._covered)).abs() / self._size + held_back).amax(dim=-1)
        return Placement(state, held_back, beyond > _MARGIN, beyond > self._lost_beyond)

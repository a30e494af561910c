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
_PAYING_CORRELATION = 0.5
_FRINGE_SHARE = 0.01


class Placement(NamedTuple):
    """Where a simulated step has led, in tensors of [members, runs, ...]."""

    state: Tensor
    held_back: Tensor
    """How far each column would have gone on, as a share of its range, had it not been held."""
    is_outside: Tensor
    """Whether the state is beyond what the log covers."""
    is_lost: Tensor
    """Whether it is so far beyond that the run counts as terminated."""
    overreach: Tensor
    """How far the state presses on where the reward rises. It is 0 for all but the log's last
    hundredth on that side, and 1 at the furthest logged state."""


class Coverage:
    """The range of each column of a log.

    A simulator's best guess goes somewhat beyond it. But where episodes terminate, the range may
    well be that in which they survive. A state is then held inside it, and a run that pushes far
    beyond it is lost, unless ending would be to its gain.

    Where the reward rises with a column, the logged controller had a reason to go no further than
    it did. That may be a limit whose cost the log never shows, so coming near it is measured too.

    Args:
        is_linear: Which columns a linear fit predicts as well as a network.
        angles: The columns that are sines and cosines, and so have no beyond.
    """

    def __init__(self, steps: SystemSteps, is_linear: Tensor, angles: Tensor) -> None:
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

        is_open = ~is_wall
        is_open[:, angles] = False
        self._fringe = _paying_fringe(steps, ends, is_open)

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
        columns, begins, widths = self._fringe
        overreach = ((moved[..., columns] - begins) / widths).clamp(0, 2).square().sum(dim=-1)
        return Placement(state, held_back, beyond > _MARGIN, beyond > self._lost_beyond, overreach)


def _paying_fringe(
    steps: SystemSteps, ends: Tensor, is_open: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the columns with which the reward rises, where their fringes begin, and their widths.

    A width is negative if the reward rises as the column falls.

    Args:
        ends: The lowest and the highest value of each column, as [2, columns].
        is_open: Which of those a state could pass.
    """
    reached, rewards = steps.successor[steps.continues], steps.reward[steps.continues]
    if len(reached) < 1 / _FRINGE_SHARE:  # So few steps have no fringe.
        return torch.empty(0, dtype=torch.long), ends.new_empty(0), ends.new_empty(0)
    correlations = torch.cat([reached, rewards[:, None]], dim=1).T.corrcoef()[-1, :-1]
    pays = torch.stack([-correlations, correlations]) > _PAYING_CORRELATION
    begins = reached.quantile(reached.new_tensor([_FRINGE_SHARE, 1 - _FRINGE_SHARE]), dim=0)
    sides, columns = (pays & is_open & (begins != ends)).nonzero().T
    return columns, begins[sides, columns], (ends - begins)[sides, columns]

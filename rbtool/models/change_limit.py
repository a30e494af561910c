"""A schema's `max_change`, which keeps each action near the one that was applied before it."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space, describe_space, lenient_bounds
from rbtool.errors import InputError
from rbtool.options import Positive

MaxChange: TypeAlias = Sequence[Positive | None]
"""The most by which each of an action's values may change in a step, or None for no limit."""

_FEWEST_ROUNDINGS = 20
"""A limit must be so many times the rounding of its action, or little would be left of it."""


class ChangeLimit(nn.Module):
    """Moves actions from the last ones by no more than `max_change`, even after rounding.

    The limit comes before the bounds: an actuator that stands outside them is led back by steps.
    """

    largest: Tensor
    is_limited: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: Space, max_change: MaxChange) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box) or space.low.size != len(max_change):
            raise InputError(
                f"max_change is for amounts, with one entry for each, and the actions are "
                f"{describe_space(space)}. Remove it, or give the action's low and high."
            )
        self.max_change = list(max_change)
        _require_resolvable(space, max_change)
        largest = np.array([change or 0 for change in max_change], np.float64)
        low, high = lenient_bounds(space)
        buffers = {
            "largest": largest if space.dtype.kind == "f" else np.floor(largest),
            "is_limited": largest > 0,
            "low": low.ravel(),
            "high": high.ravel(),
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, actions: Tensor, last: Tensor) -> Tensor:
        """Limit a batch of actions, given the [B, values] last ones, which are NaN if unknown."""
        wanted, reach = actions.reshape(last.shape).to(last.dtype), self.largest.to(last.dtype)
        if actions.is_floating_point():
            # The last action, the limit and their sum may each have been rounded outward.
            rounding = 2 * torch.finfo(actions.dtype).eps * (last.abs() + reach)
            reach = (reach - rounding).clamp(min=0)
            low, high = last - reach, last + reach
        else:
            low, high = (last - reach).ceil(), (last + reach).floor()
        applies = self.is_limited & ~last.isnan()
        limited = wanted.maximum(low).minimum(high).where(applies, wanted)
        return limited.to(actions.dtype).reshape(actions.shape)

    def are_in_bounds(self, actions: Tensor) -> Tensor:
        values = actions.reshape(-1, len(self.low)).to(self.low.dtype)
        return ((values >= self.low) & (values <= self.high)).all(dim=1)


def _require_resolvable(space: spaces.Box, max_change: MaxChange) -> None:
    sizes = np.maximum(np.abs(space.low.astype(float)), np.abs(space.high.astype(float))).ravel()
    for change, size in zip(max_change, sizes, strict=True):
        is_float = space.dtype.kind == "f"
        least = _FEWEST_ROUNDINGS * float(np.finfo(space.dtype).eps) * size if is_float else 1
        if (change or math.inf) < least:
            raise InputError(
                f"max_change is {change:g}, and an action in {describe_space(space)} cannot move "
                f"by so little. Make it at least {least:.2g}."
            )

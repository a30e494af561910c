"""A schema's `max_change`, which keeps each action near the one that was applied before it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space, describe_space, leaf_value, nest_value, value_bounds
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.models.action_columns import ActionColumns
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
    low: Tensor
    high: Tensor

    def __init__(self, space: Space, max_change: MaxChange) -> None:
        super().__init__()
        self.max_change, self._columns = list(max_change), ActionColumns(space)
        if len(max_change) != self._columns.width:
            raise InputError(
                f"max_change needs an entry for each value of {describe_space(space)}."
            )
        largest = np.array([change or 0 for change in max_change], np.float64)
        low, high, self._limited_keys = np.empty_like(largest), np.empty_like(largest), []
        for key, leaf in self._columns.leaves.items():
            place = self._columns.places[key]
            low[place], high[place] = map(np.ravel, value_bounds(leaf))
            if largest[place].any():
                _require_suitable(leaf, largest[place])
                self._limited_keys.append(key)
            if np.dtype(leaf.dtype).kind != "f":
                largest[place] = np.floor(largest[place])
        for name, values in {"largest": largest, "low": low, "high": high}.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, actions: Any, last: Tensor) -> Any:
        """Limit a batch of actions, given the [B, values] last ones, which are NaN if unknown."""
        leaves = {key: leaf_value(actions, key) for key in self._columns.leaves}
        for key in self._limited_keys:
            place = self._columns.places[key]
            leaves[key] = _limited(leaves[key], last[:, place], self.largest[place])
        return nest_value(self._columns.space, leaves)

    def are_in_bounds(self, actions: Any) -> Tensor:
        values = self._columns.join(actions, self.low.dtype)
        return ((values >= self.low) & (values <= self.high)).all(dim=1)


def _limited(amounts: Tensor, last: Tensor, largest: Tensor) -> Tensor:
    """Limit one leaf, in which a `largest` change of 0 stands for no limit."""
    wanted = amounts.reshape(last.shape).to(last.dtype)
    if amounts.is_floating_point():
        # The last action, the limit and their sum may each have been rounded outward.
        rounding = 2 * torch.finfo(amounts.dtype).eps * (last.abs() + largest)
        reach = (largest - rounding).clamp(min=0)
        low, high = last - reach, last + reach
    else:
        low, high = (last - largest).ceil(), (last + largest).floor()
    limited = wanted.maximum(low).minimum(high).where((largest > 0) & ~last.isnan(), wanted)
    return limited.to(amounts.dtype).reshape(amounts.shape)


def _require_suitable(leaf: Space, changes: Array) -> None:
    if not isinstance(leaf, spaces.Box):
        raise InputError(
            f"max_change is for amounts, and {describe_space(leaf)} is a choice. Remove it, or "
            "give the action's low and high."
        )
    sizes = np.abs(np.array([leaf.low, leaf.high], np.float64)).max(axis=0).ravel()
    for change, size in zip(changes, sizes, strict=True):
        is_float = leaf.dtype.kind == "f"
        least = _FEWEST_ROUNDINGS * float(np.finfo(leaf.dtype).eps) * size if is_float else 1
        if 0 < change < least:
            raise InputError(
                f"max_change is {change:g}, and an action in {describe_space(leaf)} cannot move "
                f"by so little. Make it at least {least:.2g}."
            )

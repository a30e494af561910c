"""What the two ways of valuing a policy share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from rbtool.data.steps import Array

MEMBERS = 8
"""Each is fitted on a resample of its own."""

OnProgress: TypeAlias = Callable[[str, int, int], None]
"""Told what is being done, the parts that are finished, and how many are expected."""


class Values(NamedTuple):
    """Each member's value of the policy, and of the data's own behaviour."""

    policy: Array
    data: Array
    converged: bool
    policy_error: float = 0.0
    """What is known of an error that the members share, which their spread cannot show."""
    data_error: float = 0.0
    outside_share: float | None = None
    """Of the policy's discounted time, that spent beyond the logged states. None if unknown."""


@dataclass(frozen=True)
class Scaling:
    """Standardises columns. `Log` has already dealt with their stray cells."""

    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, values: Tensor) -> Self:
        std, mean = torch.std_mean(values, dim=0, correction=0)
        # Rare values would otherwise become huge.
        std = torch.maximum(std, (values - mean).abs().amax(dim=0) / 10)
        rounding = 8 * torch.finfo(values.dtype).eps * mean.abs()
        return cls(mean, std.where(std > rounding, 1.0))

    def __call__(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).float()

    def undo(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean


def evenly_drawn(weights: Tensor, count: int) -> Tensor:
    """[members, count] row numbers, each about as often as its weight says."""
    edges = weights.double().cumsum(dim=1)
    quantiles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    return torch.searchsorted(edges, quantiles * edges[:, -1:], out_int32=True)

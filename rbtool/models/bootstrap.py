"""Small ensembles whose members each learn from a resample of the data.

The members then differ about as much as fits to other such data would. A resample is given as a
weight for each row. Inputs and outputs are [members, rows, features] throughout.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.networks import MLP
from rbtool.models.optimizers import Adam

OnUpdate: TypeAlias = Callable[[int, int], None]
"""A function that is told how much of a fit is done, and how much is expected in all."""

_POOL_ROWS = 1 << 19
_BATCH_SIZE = 128
_LEARNING_RATE = 1e-2
_WARM_UP_UPDATES = 50
_PRIOR_ROWS = 500
"""Divided by the number of rows, this is the weight decay. It matters only with little data."""


@dataclass(frozen=True)
class Scaling:
    """Standardises columns, which must be free of stray cells."""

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


class Resamples:
    """Draws a batch for each member, by the [members, rows] weights."""

    def __init__(self, weights: Tensor) -> None:
        self._pool = evenly_drawn(weights, _POOL_ROWS)

    def draw(self, size: int, generator: torch.Generator) -> Tensor:
        """Return [members, size] row numbers."""
        places = torch.randint(_POOL_ROWS, (len(self._pool), size), generator=generator)
        return self._pool.gather(1, places)


class EnsembleFit:
    """Trains a smooth network with two hidden layers on each resample, in stages of any length."""

    def __init__(
        self, inputs: int, width: int, outputs: int, weights: Tensor, generator: torch.Generator
    ) -> None:
        members, rows = weights.shape
        self._network = MLP([inputs, width, width, outputs], members, activation=functional.silu)
        for weight, _ in self._network.layers:
            initialise_normal(weight, generator)
        self._network.layers[-1][0].mul_(0.1)
        decay = min(1.0, _PRIOR_ROWS / rows)
        self._optimizer = Adam(self._network.flat, _LEARNING_RATE, decay)
        self._resamples, self._generator = Resamples(weights), generator

    @torch.enable_grad()
    def train(
        self, loss: Callable[[MLP, Tensor], Tensor], updates: int, on_update: OnUpdate
    ) -> MLP:
        """Train for one more stage, in which the rate falls to 0, and return a copy of the network.

        Args:
            loss: Takes the network and [members, batch] row numbers.
        """
        for done in range(updates):
            share = min((done + 1) / _WARM_UP_UPDATES, 1 - done / updates)
            self._optimizer.set_rate(share * _LEARNING_RATE)
            rows = self._resamples.draw(_BATCH_SIZE, self._generator)
            self._optimizer.minimise(loss(self._network, rows))
            on_update(done + 1, updates)
        return copy.deepcopy(self._network)


def evenly_drawn(weights: Tensor, count: int) -> Tensor:
    """Return [members, count] row numbers, each about as often as its weight says."""
    edges = weights.double().cumsum(dim=1)
    quantiles = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    return torch.searchsorted(edges, quantiles * edges[:, -1:], out_int32=True)


def initialise_normal(weight: Tensor, generator: torch.Generator) -> None:
    """Fill a layer's weights so that its outputs vary as much as its inputs."""
    members, outputs, inputs = weight.shape
    weight.mT.copy_(torch.randn(members, inputs, outputs, generator=generator) / math.sqrt(inputs))


def squashed(values: Tensor, low: float, high: float) -> Tensor:
    """Squash values smoothly into (low, high), mapping 0 to 0."""
    return low + (high - low) * (values + math.log(-low / high)).sigmoid()


def draw_category(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return [members, rows] indices, drawn from the softmax of the logits."""
    edges = logits.softmax(dim=2)[..., :-1].cumsum(dim=2)
    return (edges < torch.rand(*logits.shape[:2], 1, generator=generator)).sum(dim=2)

"""Small ensembles whose members each learn from a resample of the data.

The members then differ about as much as fits to other such data would. A resample is given as a
weight for each row. Inputs and outputs are [members, rows, features] throughout.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.cpu_graph import replayed
from rbtool.models.networks import MLP, Activation
from rbtool.models.optimizers import Adam

OnUpdate: TypeAlias = Callable[[int, int], None]
"""A function that is told how much of a fit is done, and how much is expected in all."""

_POOL_ROWS = 1 << 19
_SMALL_SYSTEM = 8
_BATCH_SIZE = 128
_BETA2 = 0.95
"""Adam must forget the size of its gradients quickly, since they grow as a fit sharpens."""
_WARM_UP_UPDATES = 50
_PRIOR_ROWS = 500
"""Divided by the number of rows, this is the weight decay. It matters only with little data."""
_GROUPS_PER_MEMBER = 10
_NEXT_TO_NOTHING = 1e-9
"""The weight of a row that a member is to leave alone, unless it has no others."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_ANCHORS = 800
_RIDGE = 1e-7
_MOST_STRETCH = 10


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


@dataclass(frozen=True)
class Folds:
    """Resamples in which each row is held out by one member, whose predictions of it are a test.

    Rows are resampled in groups, since neighbouring steps are alike.
    """

    group: Tensor
    """The group of each row. Member m holds out the groups m, m + members and so on."""
    group_weights: Tensor
    """How much each group counts, as [members, groups]."""

    @classmethod
    def draw(cls, blocks: Tensor, members: int, generator: torch.Generator) -> Self:
        """Resample blocks, such as episodes, given the number of each row's block."""
        group = blocks.unique(return_inverse=True)[1] % (_GROUPS_PER_MEMBER * members)
        groups = torch.arange(int(group.max()) + 1)
        weights = torch.empty(members, len(groups)).exponential_(generator=generator)
        is_held_out = groups % members == torch.arange(members)[:, None]
        return cls(group, weights.masked_fill(is_held_out, _NEXT_TO_NOTHING))

    @property
    def members(self) -> int:
        return len(self.group_weights)

    @property
    def weights(self) -> Tensor:
        """How much each row counts, as [members, rows]."""
        return self.group_weights[:, self.group]

    def held_out(self, chances: Tensor, most: int) -> Tensor:
        """Return [members, count] rows that each member has not seen, drawn by their chances."""
        is_own = self.group % self.members == torch.arange(self.members)[:, None]
        count = max(1, min(most, int(chances.count_nonzero())) // self.members)
        return evenly_drawn(chances * (is_own + _NEXT_TO_NOTHING), count).long()

    def fit_linearly(self, inputs: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        """Return each member's [inputs, targets] coefficients, by weighted least squares."""
        products = group_products(torch.cat([inputs, targets], 1), self.group, weight)
        weights = self.group_weights.double()
        return solve_ridge(torch.einsum("mg,gij->mij", weights, products), inputs.shape[1])


class Resamples:
    """Draws a batch for each member, by the [members, rows] weights."""

    def __init__(self, weights: Tensor) -> None:
        self._pool = evenly_drawn(weights, _POOL_ROWS)

    def draw(self, size: int, generator: torch.Generator) -> Tensor:
        """Return [members, size] row numbers."""
        places = torch.randint(_POOL_ROWS, (len(self._pool), size), generator=generator)
        return self._pool.gather(1, places)


class Recipe(NamedTuple):
    """The size of a network, and how it is trained."""

    hidden_sizes: tuple[int, ...]
    learning_rate: float = 0.02
    least_decay: float = 0.0

    @classmethod
    def for_system(cls, columns: int) -> Self:
        # A log fills little of a large space, and only small weights predict well beside it.
        return cls((64, 64)) if columns <= _SMALL_SYSTEM else cls((128, 128, 128), 0.007, 0.08)


class EnsembleFit:
    """Trains a network on each resample, in stages of any length."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        recipe: Recipe,
        weights: Tensor,
        generator: torch.Generator,
        activation: Activation = functional.silu,
    ) -> None:
        members, rows = weights.shape
        self._network = MLP([inputs, *recipe.hidden_sizes, outputs], members, activation=activation)
        for weight, _ in self._network.layers:
            initialise_normal(weight, generator)
        self._network.layers[-1][0].mul_(0.1)
        self._rate, decay = recipe.learning_rate, min(1.0, recipe.least_decay + _PRIOR_ROWS / rows)
        self._optimizer = Adam(self._network.flat, self._rate, decay, _BETA2)
        self._resamples, self._generator = Resamples(weights), generator

    @torch.enable_grad()
    def train(
        self, loss: Callable[[MLP, Tensor], Tensor], updates: int, on_update: OnUpdate
    ) -> MLP:
        """Train for one more stage, in which the rate falls to 0, and return a copy of the network.

        Args:
            loss: Takes the network and [members, batch] row numbers. It is recorded, so any Python
                in it runs only once.
        """

        @replayed
        def update() -> None:
            rows = self._resamples.draw(_BATCH_SIZE, self._generator)
            self._optimizer.minimise(loss(self._network, rows))

        for done in range(updates):
            share = min((done + 1) / _WARM_UP_UPDATES, 1 - done / updates)
            self._optimizer.set_rate(share * self._rate)
            update()
            on_update(done + 1, updates)
        return copy.deepcopy(self._network)


def evenly_drawn(weights: Tensor, count: int) -> Tensor:
    """Return [members, count] row numbers, each about as often as its weight says."""
    edges = weights.double().cumsum(dim=1)
    # Equal strides could keep in step with the episodes, and never meet some of their steps.
    strides = torch.arange(count, dtype=torch.float64)
    quantiles = (strides + (0.5 + strides * _GOLDEN_RATIO).frac()) / count
    return torch.searchsorted(edges, quantiles * edges[:, -1:], out_int32=True)


def rarity(states: Tensor, generator: torch.Generator) -> Tensor:
    """Return weights with a mean of 1, which give thinly logged states more attention.

    A log is mostly of where its controller settles, and another policy may be elsewhere.
    """
    anchors = states[torch.randperm(len(states), generator=generator)[:_ANCHORS]]
    groups = math.gcd(len(anchors), 4)
    parts = (torch.cdist(part, anchors).view(len(part), groups, -1) for part in states.split(4096))
    distances = torch.cat([part.amin(dim=2).mean(dim=1) for part in parts])
    relative = (distances / distances.mean().clamp(min=1e-3)).clamp(0.05, 10)
    return relative / relative.mean()


def whitening(values: Tensor) -> Tensor:
    """Return a matrix that stretches the directions in which standardised rows hardly vary."""
    variances, directions = torch.linalg.eigh(torch.atleast_2d(values.T.cov()))
    stretch: Tensor = directions / (variances + _MOST_STRETCH**-2).sqrt() @ directions.T
    return stretch


def group_products(values: Tensor, group: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted sum of the rows' outer products in each group, in float64."""
    products = []
    for rows in group.argsort(stable=True).split(group.bincount().tolist()):
        own = values[rows].double()
        products.append(own.T @ (own * weight[rows, None]))
    return torch.stack(products)


def solve_ridge(products: Tensor, inputs: int) -> Tensor:
    """Regress the later columns on the first `inputs`, given the products of them all."""
    gram, moments = products[..., :inputs, :inputs], products[..., :inputs, inputs:]
    size = gram.diagonal(dim1=-2, dim2=-1).mean(dim=-1).clamp(min=1e-30)[..., None, None]
    solution: Tensor = torch.linalg.solve(gram + _RIDGE * size * torch.eye(inputs), moments)
    return solution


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

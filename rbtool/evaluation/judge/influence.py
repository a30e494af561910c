"""Values that are sums of their steps' influences, and so can be resampled without refitting.

Both kinds of doubly robust estimate are such sums. They report their `Findings` in these terms, and
a `LinearBootstrap` turns those into a thousand resamples at next to no cost.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import Risk
from rbtool.evaluation.judge.steps import Choices, JudgedSteps
from rbtool.models.policy import Policy

_DRAWS = 1000
_MOST_GROUPS = 1000


class LinearValue(NamedTuple):
    """An estimated value, and how it would change with the weights of the log's steps."""

    value: float
    influence: Array
    """What each group of steps adds to the value's error. These sum to 0."""
    unseen_variance: float = 0.0
    """The variance that the influences cannot show, because too few steps were logged."""


class Findings(NamedTuple):
    """What a log shows of one policy."""

    policy: LinearValue
    data: LinearValue
    second: LinearValue
    """The policy's value by a second method, which does not follow the log's noise."""
    blind_error: float
    """How far the value may be off for resting on actions or states that the log lacks."""
    unsupported_share: float
    outside_share: float
    risk: Risk | None


class LinearBootstrap:
    """A Bayesian bootstrap over groups of whole episodes, or of blocks of time."""

    def __init__(self, steps: JudgedSteps) -> None:
        blocks = steps.block[np.concatenate([steps.rows, steps.start_rows])]
        group = np.unique(blocks, return_inverse=True)[1] % _MOST_GROUPS
        self.row_groups, self.start_groups = np.split(group, [len(steps.rows)])
        self.groups = int(group.max()) + 1

        random = np.random.default_rng(steps.seed)
        draws = np.hstack(
            [random.exponential(size=(_DRAWS, self.groups)), random.normal(size=(_DRAWS, 2))]
        )
        draws -= draws.mean(axis=0)
        self._weights, self._noise = draws[:, :-2], draws[:, -2:]
        # Few groups tell their own spread badly. This is about what Student's interval adds.
        self._weights *= (self.groups + 1) / max(1, self.groups - 1)

    def gathered(self, influence: Array, groups: Array | None = None) -> Array:
        """Sum the influences of the judged transitions, or of other rows, in their groups."""
        return np.bincount(self.row_groups if groups is None else groups, influence, self.groups)

    def refits(self, policy: LinearValue, data: LinearValue) -> list[Array]:
        """Return both values on the same resamples."""
        return [
            one.value + self._weights @ one.influence + math.sqrt(one.unseen_variance) * noise
            for one, noise in zip((policy, data), self._noise.T, strict=True)
        ]


def surprise_variance(weights: Array, residuals: Array) -> float:
    """Return the variance that one more step would add, if it had one of the rare outcomes.

    Where few steps had a rare outcome by chance, their spread is too small just when it matters.

    Args:
        weights: How much each step counts in a value.
        residuals: How far the log's outcomes were from what could be expected.
    """
    squares = np.square(residuals)
    if not (weights.any() and squares.any()):
        return 0.0
    return float(np.average(weights, weights=weights) ** 2 * np.average(squares, weights=squares))


def situations(choices: Choices, policy: Policy) -> torch.Tensor:
    """Return what tells the states apart. A mask is no feature, but shows in a policy's choice."""
    seen = [choices.state, choices.chosen] if policy.takes_mask else [choices.state]
    return torch.cat([*seen, choices.recalled], dim=1)

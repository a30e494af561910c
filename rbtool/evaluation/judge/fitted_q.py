"""Fitted Q evaluation, once for each resample of the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.critics import TARGET_RATE, Critics
from rbtool.evaluation.judge.estimator import MEMBERS, evenly_drawn

BATCH_SIZE = 256
LEARNING_RATE = 5e-3
PRIOR_ROWS = 8000
"""Over the rows, the weight decay. Critics that fit a small log's noise feed on it, and drift."""
FEWEST_ROUNDS, MOST_ROUNDS, SETTLING_ROUNDS = 10, 50, 8
_WINDOW = 3
_POOL = 1 << 19


@dataclass(frozen=True)
class Problem:
    """Inputs are a state's features beside an action's."""

    inputs: Tensor
    next_inputs: Tensor
    reward: Tensor
    discount: Tensor
    """Gamma, or 0 on termination."""
    weights: Tensor
    """[MEMBERS, rows]: how often each member draws a row. It must not depend on the outcome."""
    start_inputs: Tensor
    start_weights: Tensor
    gamma: float
    possible: tuple[float, float]


class Fit(NamedTuple):
    values: Array
    """Each member's mean over the start states."""
    converged: bool
    error: float = 0.0
    """How far the members moved together while they settled."""


def round_length(gamma: float) -> int:
    """Updates, so that the fewest rounds make the backups that give 99% of a value."""
    backups = math.log(0.01) / math.log(gamma) if gamma else 1
    return max(100, math.ceil(backups / TARGET_RATE / FEWEST_ROUNDS))


@torch.no_grad()
def fit(problem: Problem, seed: int, on_round: Callable[[int, int], None]) -> Fit:
    """`on_round` is told the rounds done, and how many are now expected."""
    fitting = _Fitting(problem, seed)
    if fitting.is_settled:
        return Fit(fitting.values(), True)
    history: list[Array] = []
    converged = False
    while not converged and len(history) < MOST_ROUNDS:
        history.append(fitting.round(LEARNING_RATE, LEARNING_RATE))
        converged = len(history) >= FEWEST_ROUNDS and _is_steady(history, 0.005 * fitting.scale)
        on_round(len(history), max(FEWEST_ROUNDS, len(history) + (not converged)) + SETTLING_ROUNDS)
    unsettled = np.mean(history[-_WINDOW:])
    # A falling rate takes the noise of the steps out of the values.
    rates, total = np.linspace(1, 0.02, SETTLING_ROUNDS + 1), len(history) + SETTLING_ROUNDS
    for number in range(SETTLING_ROUNDS):
        history.append(fitting.round(*LEARNING_RATE * rates[number : number + 2]))
        on_round(len(history), total)
    values = history[-1]
    converged = converged and not _has_run_away(problem, values)
    return Fit(values, converged, float(abs(values.mean() - unsettled)))


def _has_run_away(problem: Problem, values: Array) -> bool:
    """Whether the members lie all over what is possible, or one rests on a limit that only an
    unbroken run of a rare reward could reach."""
    span = problem.possible[1] - problem.possible[0]
    tolerance = 1e-5 * span
    return values.std(ddof=1) > 0.1 * span or any(
        (np.abs(values - limit) <= tolerance).any()
        and (problem.reward == end).float().mean() < 0.01
        for limit, end in zip(problem.possible, problem.reward.aminmax(), strict=True)
    )


def _is_steady(history: list[Array], negligible: float) -> bool:
    """Whether the members no longer move one way together, by more than they will disagree."""
    before, latest = np.mean(np.reshape(history[-2 * _WINDOW :], (2, _WINDOW, -1)), axis=1)
    drift = latest - before
    chance = 2 * drift.std(ddof=1) / math.sqrt(MEMBERS)
    return bool(abs(drift.mean()) <= max(chance, 0.3 * latest.std(ddof=1), negligible))


class _Fitting:
    """The critics give (Q - centre) / scale, which starts at 0 and is of about size 1."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._generator = problem, torch.Generator().manual_seed(seed)
        reward, discount = problem.reward.double(), problem.discount.double()
        horizon = 1 / (1 - discount.mean().item())
        self._centre = reward.mean().item() * horizon
        surprise = reward + (discount - 1) * self._centre
        size = surprise.square().mean().sqrt().item()
        self.is_settled = size <= 1e-9 * reward.abs().max().item()
        """Whether one value fits every step, as where the reward never changes."""
        self.scale = (size or 1.0) * max(1.0, 0.15 * horizon)

        self._low, self._high = ((end - self._centre) / self.scale for end in problem.possible)
        columns = (surprise[:, None] / self.scale, discount[:, None])
        self._rows = torch.cat([problem.inputs, problem.next_inputs, *columns], dim=1).float()
        self._pool = evenly_drawn(problem.weights, _POOL)
        # Decay biases a value. Members that differ in it show by how much.
        decays = min(2.0, PRIOR_ROWS / len(reward)) * torch.logspace(-3, 0.5, MEMBERS, base=2)
        self._critics = Critics(problem.inputs.shape[1], decays, self._generator)

    def round(self, first_rate: float, last_rate: float) -> Array:
        size, critics = self._problem.inputs.shape[1], self._critics
        for rate in np.linspace(first_rate, last_rate, round_length(self._problem.gamma)).tolist():
            draws = torch.randint(_POOL, (MEMBERS, BATCH_SIZE), generator=self._generator)
            batch = self._rows.index_select(0, self._pool.gather(1, draws).view(-1))
            batch = batch.view(MEMBERS, BATCH_SIZE, -1)
            inputs, after = (batch[..., n : n + size].contiguous() for n in (0, size))
            next_value = critics.target(after).clamp_(self._low, self._high)
            critics.fit(inputs, torch.addcmul(batch[..., -2], batch[..., -1], next_value), rate)
        return self.values()

    def values(self) -> Array:
        starts, weights = self._problem.start_inputs, self._problem.start_weights
        found = self._critics.target(starts.expand(MEMBERS, -1, -1)).clamp(self._low, self._high)
        mean = (found.double() * weights).sum(dim=1) / weights.sum(dim=1)
        return (self._centre + self.scale * mean).numpy()

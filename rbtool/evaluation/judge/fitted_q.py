"""Valuing a policy by fitted Q evaluation, which takes any kind of observation.

A small critic for each resample learns Q(s, a) = r + gamma * Q(s', a'). With the policy's action
as a', that gives the policy's value. With the logged next action, it gives the data's.

The estimator comes first. It poses those two equations, and `_solve` fits critics to each.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import (
    Deadline,
    Disagreement,
    Estimate,
    Method,
    OnProgress,
    Valuation,
)
from rbtool.evaluation.judge.steps import RESAMPLES, Choices, JudgedSteps
from rbtool.evaluation.judge.support import QUERIES, Support, share_at_edge
from rbtool.models.bootstrap import OnUpdate, Resamples, Scaling, initialise_normal, rarity
from rbtool.models.networks import MLP
from rbtool.models.optimizers import Adam
from rbtool.models.policy import Policy

MOST_ROUNDS = 50

_FEWEST_ROUNDS = 10
_SETTLING_ROUNDS = 8
_COMPARED_ROUNDS = 3
_WIDTH = 64
_BATCH_SIZE = 256
_LEARNING_RATE = 5e-3
_TARGET_RATE = 0.2
"""An update moves the targets this share of the way, so five make about one Bellman backup."""
_PRIOR_ROWS = 8000
"""Divided by the rows, this is the weight decay. It keeps critics from fitting a log's noise."""
_ANCHORS = 8000


@dataclass(frozen=True)
class _BellmanEquation:
    """What a critic is fitted to. An input is a state's features beside an action's."""

    inputs: Tensor
    next_inputs: Tensor
    """These and `inputs` have a row for each of the judged transitions."""
    attention: Tensor
    """How often to draw each transition. It must not depend on the outcome."""
    start_inputs: Tensor


class _Solution(NamedTuple):
    value: Valuation
    converged: bool
    critic: Callable[[Tensor], Array]
    """Gives the critics' mean value of some inputs."""


class FittedQEstimator:
    """Values policies on their own features. The first of each view serves for the data too."""

    method: Method = "fqe"

    def __init__(self, steps: JudgedSteps, on_progress: OnProgress, deadline: Deadline) -> None:
        self._steps, self._on_progress, self._deadline = steps, on_progress, deadline
        self._of_data: dict[object, tuple[_Solution, Disagreement]] = {}

    def estimate(self, policy: Policy, name: str, was_trained_on: bool = False) -> Estimate:
        steps, view = self._steps, policy.view
        now, starts = steps.choices(policy, steps.rows), steps.choices(policy, steps.start_rows)
        after = steps.choices(policy, steps.rows, successors=True)
        scale_state, scale_action = Scaling.of(now.state), Scaling.of(now.logged)

        def state_of(choices: Choices) -> Tensor:
            return torch.cat([scale_state(choices.state), choices.recalled], dim=1)

        states, next_states, actions = state_of(now), state_of(after), scale_action(now.logged)

        def solve(what: str, attention: Tensor, following: Tensor, first: Tensor) -> _Solution:
            equation = _BellmanEquation(
                inputs=torch.cat([states, actions], dim=1),
                next_inputs=torch.cat([next_states, scale_action(following)], dim=1),
                attention=attention,
                start_inputs=torch.cat([state_of(starts), scale_action(first)], dim=1),
            )
            on_round = partial(self._on_progress, f"Valuing {what}")
            return _solve(equation, steps, on_round, self._deadline)

        generator = torch.Generator().manual_seed(steps.seed)
        attention = rarity(states, generator)
        if view not in self._of_data:
            # A step that was cut off has no next action, so it borrows one from a like state.
            # Leaving such steps out, but not those that terminate, would overstate ending.
            is_cut = steps.continues & ~steps.has_next_action
            after.logged[is_cut] = now.logged[_nearest(next_states[is_cut], states, generator)]
            data = solve("the data", attention, after.logged, starts.logged)

            def logged_value(rows: Array) -> Array:
                found = steps.choices(policy, rows)
                return data.critic(torch.cat([state_of(found), scale_action(found.logged)], dim=1))

            self._of_data[view] = data, _miss_of_log(steps, logged_value)
        data, miss = self._of_data[view]
        closeness = _closeness(actions, scale_action(now.chosen))
        attention = attention * closeness * steps.randomising_weights(steps.rows)
        own = solve(name, attention, after.chosen, starts.chosen)

        support = Support(now.state, now.logged, generator, amounts=steps.signature.actions.amounts)
        sample = torch.randperm(len(states), generator=generator)[:QUERIES]
        return Estimate(
            policy=own.value.widened(miss.beyond(1)),
            data=data.value.widened(miss.beyond(1)),
            converged=own.converged and data.converged,
            outside_share=share_at_edge(steps, now, after, starts),
            unsupported_share=support.untried_share(now.state[sample], now.chosen[sample]),
            log_check=miss,
        )


def _miss_of_log(steps: JudgedSteps, logged_value: Callable[[Array], Array]) -> Disagreement:
    """Compare the data's value at each start with the logged rewards, and its value after them."""
    length, later = steps.runs.opening_steps - 1, steps.start_rows
    if not length:
        return Disagreement()
    logged = steps.runs.outcomes(steps.start_rows, length)
    for _ in range(length):
        later = steps.links.next_rows(later)
    rest = steps.gamma**length * ~logged.terminated * logged_value(later)
    return logged.exceed(logged_value(steps.start_rows) - rest, steps.block[steps.start_rows])


def _nearest(queries: Tensor, states: Tensor, generator: torch.Generator) -> Tensor:
    """Return, for each query, the row of the nearest state among a random sample of them."""
    rows = torch.randperm(len(states), generator=generator)[:_ANCHORS]
    parts = [torch.cdist(part, states[rows]).argmin(dim=1) for part in queries.split(1024)]
    return rows[torch.cat(parts)]


def _closeness(logged: Tensor, chosen: Tensor) -> Tensor:
    """Return weights that favour the steps whose standardised action is near the policy's."""
    return (-(logged - chosen).square().mean(dim=1) / 2).exp() + 0.02


@torch.no_grad()
def _solve(
    equation: _BellmanEquation, steps: JudgedSteps, on_round: OnUpdate, deadline: Deadline
) -> _Solution:
    """Train critics in rounds until their values are steady, and then let them settle."""
    critics = _Critics(equation, steps)
    if critics.have_nothing_to_learn:
        return _Solution(Valuation(critics.values()), True, critics.mean_values)

    rounds: list[Array] = []
    is_steady = False
    while not is_steady and len(rounds) < MOST_ROUNDS:
        if len(rounds) >= _FEWEST_ROUNDS and not deadline.allows(0):
            break
        rounds.append(critics.train_round(_LEARNING_RATE, _LEARNING_RATE))
        is_steady = len(rounds) >= _FEWEST_ROUNDS and _is_steady(rounds, 0.005 * critics.scale)
        expected = max(_FEWEST_ROUNDS, len(rounds) + (not is_steady)) + _SETTLING_ROUNDS
        on_round(len(rounds), expected)
    unsettled = np.mean(rounds[-_COMPARED_ROUNDS:])

    # A falling rate takes the noise of the updates out of the values.
    rates = _LEARNING_RATE * np.linspace(1, 0.02, _SETTLING_ROUNDS + 1)
    for number in range(1, len(rates)):
        values = critics.train_round(rates[number - 1], rates[number])
        on_round(len(rounds) + number, len(rounds) + _SETTLING_ROUNDS)
    moved_together = float(abs(values.mean() - unsettled))
    converged = is_steady and not _has_run_away(values, steps)
    return _Solution(Valuation(values, moved_together), converged, critics.mean_values)


def round_length(gamma: float) -> int:
    """Return the updates in a round, such that the fewest rounds back up 99% of a value."""
    backups = math.log(0.01) / math.log(gamma) if gamma else 1
    return max(100, math.ceil(backups / _TARGET_RATE / _FEWEST_ROUNDS))


def _is_steady(rounds: list[Array], negligible: float) -> bool:
    """Return whether the critics no longer move one way together, by more than they disagree."""
    before = np.mean(rounds[-2 * _COMPARED_ROUNDS : -_COMPARED_ROUNDS], axis=0)
    latest = np.mean(rounds[-_COMPARED_ROUNDS:], axis=0)
    drift = latest - before
    chance = 2 * drift.std(ddof=1) / math.sqrt(RESAMPLES)
    return bool(abs(drift.mean()) <= max(chance, 0.3 * latest.std(ddof=1), negligible))


def _has_run_away(values: Array, steps: JudgedSteps) -> bool:
    """Return whether the values lie all over what is possible, or one rests on an unlikely limit.

    A limit is unlikely if only an unbroken run of a rare reward could reach it.
    """
    lowest, highest = steps.possible_values
    span = highest - lowest
    for limit, reward in zip((lowest, highest), steps.reward.aminmax(), strict=True):
        is_reached = (np.abs(values - limit) <= 1e-5 * span).any()
        if is_reached and (steps.reward == reward).float().mean() < 0.01:
            return True
    return bool(values.std(ddof=1) > 0.1 * span)


class _Critics:
    """One critic for each resample. They give (Q - centre) / scale, which starts at 0."""

    def __init__(self, equation: _BellmanEquation, steps: JudgedSteps) -> None:
        self._generator = torch.Generator().manual_seed(steps.seed)
        self._updates = round_length(steps.gamma)
        self._starts, self._start_weights = equation.start_inputs, steps.weights(steps.start_rows)
        self._resamples = Resamples(steps.weights(steps.rows) * equation.attention)

        discount = steps.gamma * steps.continues.double()
        horizon = 1 / (1 - discount.mean().item())
        self._centre = steps.reward.mean().item() * horizon
        surprise = steps.reward + (discount - 1) * self._centre
        size = surprise.square().mean().sqrt().item()
        self.have_nothing_to_learn = size <= 1e-9 * steps.reward.abs().max().item()
        """Whether one value fits every step, as where the reward never changes."""
        self.scale = (size or 1.0) * max(1.0, 0.15 * horizon)
        self._limits = [(end - self._centre) / self.scale for end in steps.possible_values]
        # With one table, a batch is a single lookup.
        outcomes = torch.stack([surprise / self.scale, discount], dim=1).float()
        self._table = torch.cat([equation.inputs, equation.next_inputs, outcomes], dim=1)

        self._network = MLP([equation.inputs.shape[1], _WIDTH, _WIDTH, 1], RESAMPLES)
        for weight, _ in self._network.layers[:-1]:
            initialise_normal(weight, self._generator)
        first_bias = self._network.layers[0][1]
        first_bias.copy_(0.5 * torch.randn(first_bias.shape, generator=self._generator))
        self._target = copy.deepcopy(self._network)
        self._optimizer = Adam(self._network.weights, _LEARNING_RATE)

        # Weight decay biases a value. Critics that differ in it show by how much.
        decays = torch.logspace(-3, 0.5, RESAMPLES, base=2)[:, None, None]
        self._decay = torch.zeros_like(self._network.weights)
        for of_weight, _ in self._network.split(self._decay):
            of_weight.copy_(min(2.0, _PRIOR_ROWS / len(steps.rows)) * decays)

    def train_round(self, first_rate: float, last_rate: float) -> Array:
        """Train with a learning rate that goes from the first to the last, and return `values`."""
        for rate in np.linspace(first_rate, last_rate, self._updates).tolist():
            self._update(rate)
        return self.values()

    def values(self) -> Array:
        """Return each critic's mean value of the start states."""
        found, weights = self._target_values(self._starts).double(), self._start_weights
        mean = (found.squeeze(2) * weights).sum(dim=1) / weights.sum(dim=1)
        return (self._centre + self.scale * mean).numpy()

    @torch.no_grad()
    def mean_values(self, inputs: Tensor) -> Array:
        return (
            self._centre + self.scale * self._target_values(inputs).double().mean(0)[:, 0]
        ).numpy()

    def _update(self, rate: float) -> None:
        network, features = self._network, self._network.sizes[0]
        rows = self._resamples.draw(_BATCH_SIZE, self._generator)
        batch = self._table.index_select(0, rows.view(-1)).unflatten(0, rows.shape)
        inputs, next_inputs, reward, discount = batch.split([features, features, 1, 1], dim=2)
        wanted = torch.addcmul(reward, discount, self._target_values(next_inputs.contiguous()))

        # The gradient of the squared error is the error itself, so autograd can be spared.
        outputs, trace = network.forward_pass(inputs.contiguous())
        gradient = network.backward_pass(trace, outputs.sub_(wanted))
        network.weights.addcmul_(network.weights, self._decay, value=-rate)
        self._optimizer.set_rate(rate)
        self._optimizer.step(gradient)
        self._target.weights.lerp_(network.weights, _TARGET_RATE)

    def _target_values(self, inputs: Tensor) -> Tensor:
        return self._target(inputs).clamp_(*self._limits)

"""Valuing a policy where each decision stands alone, as an offer to a customer does.

A step's score is the reward that a model predicts for the policy's action. Where the log took that
action, the model's error is added, divided by the chance of taking it. The mean score is right if
either the model or the chances are. Each step is predicted by networks that never saw it.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import OnProgress, Risk
from rbtool.evaluation.judge.influence import (
    Findings,
    LinearBootstrap,
    LinearValue,
    situations,
    surprise_variance,
)
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.models.bootstrap import EnsembleFit, Recipe, Scaling
from rbtool.models.networks import MLP
from rbtool.models.policy import Policy

STAGES = (150, 300, 600, 1200)
"""The updates in each stage of a fit, which stops once a stage no longer helps."""

_FOLDS = 5
_RECIPE = Recipe((32, 32))
_FEWEST_TRIES = 30
"""An action has next to no chance if the whole log, at that rate, would take it less often."""
_SMALLEST_CHANCE = 1e-3

Loss = Callable[[Tensor, Tensor], Tensor]
"""A function from a network's outputs for some rows, and those rows' numbers, to their losses."""


class OneStepDecisions:
    """A log's decisions, with models of its rewards and its choices on a policy's features."""

    def __init__(
        self,
        steps: JudgedSteps,
        policy: Policy,
        bootstrap: LinearBootstrap,
        on_progress: OnProgress,
    ) -> None:
        self._steps, self._bootstrap, self._on_progress = steps, bootstrap, on_progress
        choices = steps.choices(policy, steps.rows)
        states, taken = situations(choices, policy), choices.logged.argmax(dim=1)
        if steps.is_dated:  # A season can change both the choices and the rewards.
            states = torch.column_stack([states, steps.times(steps.rows)])
        self._states, self._actions = Scaling.of(states)(states), choices.logged.shape[1]
        self._rows, self._taken = np.arange(len(taken)), taken.numpy()
        self._rewards = steps.reward.numpy()
        self._least_chance = min(
            0.1 / self._actions, max(_FEWEST_TRIES / len(taken), _SMALLEST_CHANCE)
        )

        self._chances = self._learn_chances(taken)
        self._predicted = self._learn_rewards(taken)
        self._expected = self._predicted[self._rows, self._taken]
        logged = steps.propensities(steps.rows)
        learned = self._chances[self._rows, self._taken].clip(self._least_chance / 2)
        self._propensities = learned if logged is None else logged.numpy()

        is_first = steps.links.position[steps.rows] == 0
        values_firsts = is_first.any() and not steps.links.position[steps.start_rows].any()
        is_valued = is_first if values_firsts else np.ones_like(is_first)
        self._shares = is_valued / is_valued.sum()
        """How much each step counts in a value. All are used, though `start_rows` has only some."""

    def findings(self, policy: Policy) -> Findings:
        steps, shares = self._steps, self._shares
        chosen = steps.choices(policy, steps.rows).chosen.argmax(dim=1).numpy()
        weights = (chosen == self._taken) / self._propensities
        unsupported = self._unsupported_share(chosen, weights)
        weights /= max(1.0, shares @ weights)
        predicted, residuals = self._predicted[self._rows, chosen], self._rewards - self._expected
        own = self._mean(predicted + weights * residuals)
        spread = math.sqrt(np.square(self._predicted - self._expected[:, None]).mean())
        return Findings(
            policy=own._replace(unseen_variance=surprise_variance(shares * weights, residuals)),
            data=self._mean(self._rewards),
            second=self._mean(predicted + residuals),
            blind_error=unsupported * spread,
            unsupported_share=unsupported,
            outside_share=0.0,
            risk=self._risk(shares * weights),
        )

    def weights(self, policy: Policy) -> Array:
        """Return how much each step would count, had the policy acted in its state."""
        chosen = self._steps.choices(policy, self._steps.rows).chosen.argmax(dim=1).numpy()
        return np.asarray((chosen == self._taken) / self._propensities)

    def _mean(self, scores: Array) -> LinearValue:
        mean = float(self._shares @ scores)
        return LinearValue(mean, self._bootstrap.gathered(self._shares * (scores - mean)))

    def _unsupported_share(self, chosen: Array, weights: Array) -> float:
        """Return the share of states in which the policy's action had next to no chance.

        A learned chance is never quite 0. But the weights average 1 only if the log takes the
        action as often as its chances say, so what they lack is such a share too.
        """
        learned = self._shares @ (self._chances[self._rows, chosen] < self._least_chance)
        covered = self._mean(weights * (self._propensities >= self._least_chance))
        return float(max(learned, 1 - covered.value - 2 * np.linalg.norm(covered.influence)))

    def _risk(self, weights: Array) -> Risk | None:
        """Summarise the logged steps that took the policy's action, if there are any."""
        if not weights.any():
            return None
        risk = Risk.of(~self._steps.continues.numpy(), self._rewards, weights)
        return risk._replace(termination=1 - (1 - risk.termination) ** self._steps.runs.risk_steps)

    def _learn_chances(self, taken: Tensor) -> Array:
        """Return the [rows, actions] chances with which the logged controller acts."""

        def loss(outputs: Tensor, rows: Tensor) -> Tensor:
            return -(outputs + usual).log_softmax(dim=-1).gather(-1, taken[rows, None])[..., 0]

        usual = (taken.bincount(minlength=self._actions) + 0.5).log()
        outputs = self._cross_fit("Learning the logged choices", self._actions, loss)
        return (outputs + usual).softmax(dim=1).double().numpy()

    def _learn_rewards(self, taken: Tensor) -> Array:
        """Return the [rows, actions] rewards to expect, trusting the fit only as far as it held.

        An action that looks better than the logged mixture is often just lucky. So such gains get
        a factor of their own, which says how much of them the held-out steps bore out.
        """

        def by_action(outputs: Tensor) -> Tensor:
            return outputs[..., :1] + outputs[..., 1:]

        def loss(outputs: Tensor, rows: Tensor) -> Tensor:
            predicted = by_action(outputs).gather(-1, taken[rows, None])[..., 0]
            return (predicted - targets[rows]).square()

        mean, size = self._rewards.mean(), self._rewards.std() or 1.0
        standard = (self._rewards - mean) / size
        targets = torch.from_numpy(standard).float()
        outputs = self._cross_fit("Learning the rewards", 1 + self._actions, loss)
        fitted = by_action(outputs).double().numpy()
        usual = (self._chances * fitted).sum(axis=1, keepdims=True)
        parts = usual, (fitted - usual).clip(min=0), (fitted - usual).clip(max=0)
        logged = np.column_stack([usual, *(part[self._rows, self._taken] for part in parts[1:])])
        factors = np.linalg.lstsq(logged - logged.mean(axis=0), standard)[0].clip(0, 1)
        trusted = sum(factor * part for factor, part in zip(factors, parts, strict=True))
        return np.asarray(mean + size * (trusted - logged.mean(axis=0) @ factors))

    @torch.no_grad()
    def _cross_fit(self, what: str, outputs: int, loss: Loss) -> Tensor:
        """Return each row's outputs, from the one network of an ensemble that held the row out."""
        states, rows = self._states, torch.arange(len(self._states))
        groups = torch.from_numpy(self._bootstrap.row_groups)
        fold = (groups if len(groups.unique()) >= _FOLDS else rows) % _FOLDS
        is_held_out = fold == torch.arange(_FOLDS)[:, None]
        generator = torch.Generator().manual_seed(self._steps.seed)
        fit = EnsembleFit(states.shape[1], outputs, _RECIPE, (~is_held_out).float(), generator)

        def batch_loss(network: MLP, batch: Tensor) -> Tensor:
            return loss(network(states[batch]), batch).mean(dim=1).sum()

        best = torch.zeros(len(rows), outputs)
        for stage, updates in enumerate(STAGES):
            network = fit.train(batch_loss, updates, partial(self._on_progress, what))
            found = network(states)[fold, rows]
            gains = loss(best, rows) - loss(found, rows)
            best = found if gains.mean() > 0 else best
            # A first stage may be too short to find anything.
            if stage and gains.mean() <= 2 * gains.std() / math.sqrt(len(rows)):
                break
        return best

"""The rewards of simulated steps: by the user's formula, by an exact linear fit, or learned."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import Folds, OnUpdate, Recipe, Scaling, whitening
from rbtool.models.forecaster import Forecaster, Guess
from rbtool.models.networks import relu
from rbtool.models.system import SystemSteps

_RECIPE = Recipe((64, 64))
_EXACT = 0.01
"""A linear reward misses no logged one by more than this share of their deviation."""


class Rewards(NamedTuple):
    """The rewards of some steps, as [members, runs]."""

    going_on: Tensor
    """The expected reward if the episode goes on."""
    at_end: Tensor
    luck: Tensor
    """A draw of how far the reward would lie from the expected one."""


class RewardModel:
    """It has networks of its own, since one that also learns the state smooths a reward's peaks.

    Args:
        changes: The simulator's forecaster of the state, whose features this reads too.
        new_forecaster: Makes a `Forecaster` on the same resamples.
    """

    def __init__(
        self,
        steps: SystemSteps,
        changes: Forecaster,
        weight: Tensor,
        folds: Folds,
        new_forecaster: Callable[..., Forecaster],
    ) -> None:
        self._steps, self.scaling = steps, Scaling.of(steps.reward[steps.weight > 0])
        rewards = self.scaling(steps.reward)[:, None]
        self._linear = None
        if not steps.formula:
            self._linear = _exact_fit(changes, rewards, weight * steps.continues, folds)

        # A peak lies where the log is thin, as across the distance from a setpoint. Stretch that.
        present = changes.features[:, : steps.state.shape[1] + steps.action.shape[1]]
        self._stretch, self._centre = whitening(present), present.mean(dim=0)
        self.forecaster = new_forecaster(
            self._describe(changes.features, steps.terminated.float()),
            rewards,
            weight=weight,
            recipe=_RECIPE,
            activation=relu,
            keeps_outliers=True,
            is_wanted=torch.tensor([not steps.formula and self._linear is None]),
        )
        """Predicts the rewards that are not known exactly, and always those of terminal steps."""

    def learned(self, updates: int, on_update: OnUpdate) -> Self:
        """Return a model that has trained for so many more updates. This one stays as it is."""
        model = copy.copy(self)
        model.forecaster = self.forecaster.learned(updates, on_update)
        return model

    def __call__(
        self,
        features: Tensor,
        state: Tensor,
        action: Tensor,
        successor: Tensor,
        *,
        previous: Tensor,
        noise: Tensor,
        limits: tuple[Tensor, Tensor],
        may_end: bool,
    ) -> Rewards:
        """Return the rewards of some steps. All but a formula's are held within the limits."""
        if formula := self._steps.formula:
            going_on = lucky = formula(state, action, successor, previous)
        elif self._linear is not None:
            change = ((successor - state) / self._steps.usual_change).float()
            going_on = lucky = self._unscaled(_entries(features, change) @ self._linear, limits)
        else:
            mean, std, _ = self.forecast(features, terminated=False)
            going_on, lucky = (self._unscaled(one, limits) for one in (mean, mean + std * noise))
        at_end = going_on
        if may_end:
            at_end = self._unscaled(self.forecast(features, terminated=True).mean, limits)
        return Rewards(going_on, at_end, lucky - going_on)

    def forecast(self, features: Tensor, *, terminated: bool) -> Guess:
        """Return what the networks predict, in deviations of the reward from its mean."""
        flags = features.new_full(features.shape[:2], terminated)
        return self.forecaster(self._describe(features, flags))

    def _describe(self, features: Tensor, terminated: Tensor) -> Tensor:
        present, others = features.tensor_split([len(self._centre)], dim=-1)
        stretched = (present - self._centre) @ self._stretch
        return torch.cat([stretched, others, terminated.unsqueeze(-1)], dim=-1)

    def _unscaled(self, rewards: Tensor, limits: tuple[Tensor, Tensor]) -> Tensor:
        return self.scaling.undo(rewards[..., 0].double()).clamp(*limits)


def _exact_fit(changes: Forecaster, rewards: Tensor, weight: Tensor, folds: Folds) -> Tensor | None:
    """Return the coefficients of a reward that is exactly linear once the successor is known.

    Many are, such as sales less the cost of the stock, though what to expect of them is curved.
    """
    entries = _entries(changes.features, changes.targets)
    coefficients = folds.fit_linearly(entries, rewards, weight).float()
    misses = (entries @ coefficients.mean(dim=0) - rewards)[weight > 0]
    is_exact = len(misses) > 10 * entries.shape[1] and misses.abs().max() < _EXACT
    return coefficients if is_exact else None


def _entries(features: Tensor, change: Tensor) -> Tensor:
    return functional.pad(torch.cat([features, change], dim=-1), (1, 0), value=1)

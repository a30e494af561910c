"""What came of the logged behaviour after each start, counted in the log itself."""

from typing import NamedTuple

import numpy as np

from rbtool.data.episodes import EpisodeLinks
from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import Disagreement, Risk


class Outcomes(NamedTuple):
    """What came of a number of steps from each of some rows."""

    returns: Array
    terminated: Array
    weights: Array
    """A run that the log cuts off too soon has 0, and those that go on make up for it."""
    share: float
    """The share of a value that is earned within these steps, if rewards stay as they are."""

    def exceed(self, predicted: Array | float, blocks: Array) -> Disagreement:
        """Return by how much these returns put a whole value above the predicted ones."""
        return Disagreement.of_mean((self.returns - predicted) / self.share, blocks, self.weights)

    def moments(self) -> tuple[float, float]:
        """Return the returns' mean size, and their deviation."""
        known = self.returns[self.weights > 0]
        return (float(np.abs(known).mean()), float(known.std())) if len(known) else (0.0, 0.0)


class LoggedRuns:
    """The runs that a log has from its rows. A run may terminate, or the log may cut it off."""

    def __init__(
        self, links: EpisodeLinks, rewards: Array, terminated: Array, gamma: float, starts: Array
    ) -> None:
        self._rewards, self._gamma, self._starts = rewards, gamma, starts
        self._links = links
        self._steps_left = links.lengths[links.episode] - links.position
        self._is_cut = np.bincount(links.episode, terminated)[links.episode] == 0

        # Half of the runs last so long before the log cuts them off, and some do in fact.
        usual, horizon = int((self._uncut_chances(starts) >= 0.5).sum()), 1 / (1 - gamma)
        self.opening_steps = min(round(horizon), usual)
        """The length of the runs that a method is checked on: a usual episode, or a horizon."""
        self.risk_steps = min(round(3 * horizon), usual)
        """The length of the runs whose risk is measured: a usual episode, or three horizons."""

    def outcomes(self, rows: Array, length: int) -> Outcomes:
        steps_left, is_cut = self._steps_left[rows], self._is_cut[rows]
        is_whole, terminated = ~is_cut | (steps_left >= length), ~is_cut & (steps_left <= length)
        chances = self._uncut_chances(rows)[np.minimum(steps_left, length) - 1]
        returns = np.zeros(len(rows))
        for step in range(length):
            returns += self._gamma**step * self._rewards[rows] * (step < steps_left)
            rows = self._links.next_rows(rows)
        weights = is_whole / chances
        going_on = np.average(~terminated, weights=weights) if weights.any() else 1.0
        return Outcomes(returns, terminated, weights, float(1 - self._gamma**length * going_on))

    def risk(self) -> Risk:
        found = self.outcomes(self._starts, self.risk_steps)
        return Risk.of(found.terminated, found.returns, found.weights)

    def _uncut_chances(self, rows: Array) -> Array:
        """Return the chance that the log has a run's first step, its second and so on.

        This is Kaplan and Meier's estimate, in which a run that has terminated no longer counts.
        """
        steps_left = self._steps_left[rows]
        stopping, cut = np.bincount(steps_left), np.bincount(steps_left, self._is_cut[rows])
        going_on = len(rows) - stopping.cumsum()
        return np.cumprod(going_on / (going_on + cut).clip(1))[:-1]

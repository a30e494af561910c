"""The actions in the log's own units and labels, and how a policy or the log uses them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rbtool.data.steps import Array
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.logs.names import as_amounts
from rbtool.models.action_columns import ActionColumns
from rbtool.models.policy import Policy

BAND = (0.05, 0.5, 0.95)
"""The quantiles that stand for a spread of amounts."""
MOST_LABELS = 8
"""So many choices can be told apart by colour. More numbered ones are shown as amounts."""

_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 20_000, 200, 10_000_000
_ROUNDING = 1e-4
"""A value may pass the end of a range by this share of its size, and still count as inside."""


@dataclass(frozen=True)
class Actuators:
    """The action's columns. A value in one is an amount, or else the number of a label."""

    names: list[str]
    labels: list[list[str] | None]
    """Each column's labels, or None where it is shown as an amount."""
    _columns: ActionColumns
    _choices: dict[int, tuple[int, Array]]
    """For each column that is a choice, its first option and the value to show for each."""

    @classmethod
    def of(cls, steps: JudgedSteps) -> Self:
        labels: list[list[str] | None] = [None] * len(steps.parts)
        choices = {}
        for column, (_, _, options, given) in enumerate(steps.parts):
            if options and given and len(given) > MOST_LABELS and (amounts := as_amounts(given)):
                choices[column] = options.start, np.array(amounts)
            elif options:
                labels[column] = given or list(map(str, options))
                choices[column] = options.start, np.arange(len(options), dtype=float)
        return cls(steps.action_names, labels, steps.signature.action_columns, choices)

    @property
    def are_labelled(self) -> Array:
        return np.array([labels is not None for labels in self.labels])

    def values(self, actions: Any) -> Array:
        """Return a batch of an environment's actions as [rows, columns] values."""
        values = self._columns.join(actions, torch.float64).numpy()
        for column, (first, shown) in self._choices.items():
            values[:, column] = shown[values[:, column].astype(int) - first]
        return values

    def logged(self, steps: JudgedSteps, rows: Array) -> Array:
        return self.values(steps.as_actions(steps.actions(rows)))

    @torch.no_grad()
    def chosen(self, steps: JudgedSteps, policy: Policy, rows: Array) -> Array:
        """Return what the policy would do at these logged rows."""
        if steps.is_discrete:  # The judge knows any masks.
            return self.values(steps.as_actions(steps.choices(policy, rows).chosen))
        # The judge's features would cut off an action that lies far beyond the log.
        return self.values(policy.act(steps.seen_by(policy, rows)))

    def summary(self, column: int, values: Array) -> Array:
        """Return the `BAND` of one column's values, or the share of each label among them."""
        if (labels := self.labels[column]) is None:
            return np.quantile(values, BAND)
        return np.bincount(values.astype(int), minlength=len(labels)) / len(values)


class Curve(NamedTuple):
    """An `Actuators.summary` at each of some points."""

    points: Array
    summaries: Array


class Usage(NamedTuple):
    """How the actuators were used in some steps."""

    values: Array
    """The [steps, columns] actions."""
    moves: Array
    """The size of each change from a step to the next, as [pairs of steps, columns]."""

    @classmethod
    def of_log(cls, steps: JudgedSteps, actuators: Actuators) -> Self:
        values, rows = actuators.logged(steps, steps.rows), steps.rows
        goes_on = np.isin(following := steps.links.following[rows], rows)
        later = values[np.searchsorted(rows, following[goes_on])]
        return cls(values, np.abs(later - values[goes_on]))

    @classmethod
    def along_log(cls, steps: JudgedSteps, actuators: Actuators, policy: Policy) -> Self:
        """Return what a policy would ask for, if it were shown the logged states in their order."""
        rows = sampled_rows(steps, policy)
        following = steps.links.next_rows(rows)
        values, later = (actuators.chosen(steps, policy, one) for one in (rows, following))
        return cls(values, np.abs(later - values)[following != rows])

    @property
    def switching(self) -> Array:
        """The share of steps after which each column changes."""
        return (self.moves > 0).mean(axis=0)


def sampled_rows(steps: JudgedSteps, policy: Policy) -> Array:
    """Return judged rows in random order, as many as the policy can be shown at once."""
    count = np.clip(_MOST_CELLS // policy.encoder.size, _FEWEST_ROWS, _MOST_ROWS)
    return np.random.default_rng(steps.seed).permutation(steps.rows)[:count]


def share_beyond(values: Array, logged: Array) -> Array:
    """Return for each column the share of [rows, columns] values outside the logged range."""
    low, high = logged.min(axis=0), logged.max(axis=0)
    margin = _ROUNDING * np.where(high > low, high - low, np.abs(high))
    return ((values < low - margin) | (values > high + margin)).mean(axis=0)

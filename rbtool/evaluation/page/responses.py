"""How a policy's actions follow each observation, beside how the logged actions did."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from rbtool.analysis.sample import MOST_VALUES
from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import ACTION_MASK, OBSERVATION, Array
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.page.actuators import Actuators, Curve, sampled_rows
from rbtool.logs.causes import column_names
from rbtool.models.encoder import is_image
from rbtool.models.policy import Policy

_POINTS = 25
_FEWEST_IN_BIN = 5
_SWEPT_ROWS, _FEWEST_SWEPT_ROWS, _SWEPT_ROWS_IN_ALL = 100, 4, 5000


class Response(NamedTuple):
    """One action against one observation."""

    logged: Curve
    chosen: Curve
    """The policy's actions in the same logged states."""
    alone: Curve | None
    """Its actions when only this observation changes, if that is a different question."""


class ObservedColumn(NamedTuple):
    name: str
    leaf: int
    place: int
    """Its position in one frame of that leaf."""
    values: Array
    labels: Sequence[str] | None = None
    """Those of a category. Its values are then positions among them."""
    codes: Array | None = None


class Responses:
    """A policy's answers to a sample of the logged states."""

    def __init__(self, steps: JudgedSteps, actuators: Actuators, policy: Policy) -> None:
        self._actuators, self._policy = actuators, policy
        rows, signature = sampled_rows(steps, policy), policy.signature
        self._logged = actuators.logged(steps, rows)
        self._chosen = actuators.chosen(steps, policy, rows)
        self._leaves = steps.seen_by(policy, rows)
        self._frames = policy.history or policy.frame_stack or 1

        self.columns: list[ObservedColumn] = []
        self.has_images = False
        """Whether the policy also reads images or other large arrays, which get no columns."""
        for leaf, (key, space) in enumerate(leaf_spaces(signature.observation_space).items()):
            latest = self._leaves[leaf].reshape(len(rows), self._frames, -1)[:, -1]
            if is_image(space) or latest.shape[1] > MOST_VALUES:
                self.has_images = True
            elif key != ACTION_MASK:
                names = column_names(
                    OBSERVATION + key, latest.shape[1:], signature.observation_names
                )
                self.columns += [
                    ObservedColumn(name, leaf, place, latest[:, place].double().numpy())
                    for place, name in enumerate(names)
                ]
        for one in steps.categories if self.columns else ():
            column = self.columns[one.place]
            positions = one.positions(column.values).astype(np.float64)
            self.columns[one.place] = column._replace(
                values=positions, labels=one.labels, codes=one.codes
            )

    @property
    def agreement(self) -> float:
        """The share of logged steps in which the policy takes exactly the logged action."""
        return float((self._chosen == self._logged).all(axis=1).mean())

    @cached_property
    def reach(self) -> Array | None:
        """How much each observation alone moves each action, as [observations, actions].

        That is the mean distance that an amount covers over the observation's logged range, or the
        share of states in which a label changes. A policy that keeps to a mask has none, since
        nothing says which actions a changed state would allow.
        """
        if self._policy.signature.is_masked or not self.columns:
            return None
        spans = np.stack([np.ptp(actions, axis=0) for _, actions in self._sweeps])
        return np.where(self._actuators.are_labelled, spans > 0, spans).mean(axis=1)

    def strongest(self, count: int) -> list[tuple[int, int]]:
        """Return pairs of an observation and an action. Every action gets its turn."""
        shape = len(self.columns), len(self._actuators.names)
        reach = np.zeros(shape) if self.reach is None else self.reach
        ranked = np.argsort(-reach, axis=0, kind="stable")[: math.ceil(count / shape[1])]
        pairs = [(int(column), action) for row in ranked for action, column in enumerate(row)]
        return sorted(pairs[:count], key=lambda pair: pair[1])

    def response(self, column: int, action: int) -> Response:
        values, summary = self.columns[column].values, partial(self._actuators.summary, action)
        bins = _bins(values)
        if self.columns[column].labels:  # Neighbouring labels have nothing in common.
            bins = [np.flatnonzero(values == one) for one in np.unique(values)]
        points = np.array([values[rows].mean() for rows in bins])
        logged, chosen = (
            Curve(points, np.stack([summary(actions[rows, action]) for rows in bins]))
            for actions in (self._logged, self._chosen)
        )
        inputs = len(self.columns) * self._frames + self.has_images + self._policy.has_memory
        if self.reach is None or inputs == 1:
            return Response(logged, chosen, None)
        grid, swept = self._sweeps[column]
        alone = Curve(grid, np.stack([summary(actions[:, action]) for actions in swept]))
        return Response(logged, chosen, alone)

    @cached_property
    def _sweeps(self) -> list[tuple[Array, Array]]:
        return [self._sweep(column) for column in self.columns]

    @torch.no_grad()
    def _sweep(self, column: ObservedColumn) -> tuple[Array, Array]:
        """Move one observation over its range in some logged states, in all frames of a stack.

        Returns:
            The values that it was given, and the [values, states, columns] actions.
        """
        most = min(_SWEPT_ROWS, max(_FEWEST_SWEPT_ROWS, _SWEPT_ROWS_IN_ALL // len(self.columns)))
        rows = min(most, math.ceil(len(column.values) / _POINTS))
        grid = np.unique(column.values)
        if len(grid) > _POINTS:  # Only logged values are sure to be valid ones.
            grid = np.unique(grid[np.searchsorted(grid, np.linspace(grid[0], grid[-1], _POINTS))])
        leaves = [torch.cat([leaf[:rows]] * len(grid)) for leaf in self._leaves]
        changed = leaves[column.leaf].view(len(grid), rows, self._frames, -1)
        given = grid if column.codes is None else column.codes[grid.astype(np.int64)]
        changed[..., column.place] = torch.from_numpy(given)[:, None, None]
        return grid, self._actuators.values(self._policy.act(leaves)).reshape(len(grid), rows, -1)


def _bins(values: Array) -> list[Array]:
    """Group rows by their value, or by equal parts of the range. A thin part joins the next."""
    distinct, part = np.unique(values, return_inverse=True)
    if len(distinct) <= _POINTS:
        return [np.flatnonzero(part == number) for number in range(len(distinct))]
    order = np.argsort(values)
    ends = [0]
    edges = np.linspace(distinct[0], distinct[-1], _POINTS + 1)[1:-1]
    for end in np.searchsorted(values[order], edges).tolist():
        if ends[-1] + _FEWEST_IN_BIN <= end <= len(values) - _FEWEST_IN_BIN:
            ends.append(end)
    return np.split(order, ends[1:])

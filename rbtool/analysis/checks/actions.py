"""Checks on actions: whether they cover what an agent may choose, and keep to their masks.

What decided the actions is the subject of determinism.py.
"""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rbtool.analysis.checks.base import (
    Check,
    CheckSkipped,
    FaultyRows,
    name_dimensions,
    warning_unless_collected,
)
from rbtool.analysis.episodes import Chunk
from rbtool.analysis.sample import as_vectors
from rbtool.analysis.summary import Summary, is_discrete
from rbtool.data.dataset import Problem
from rbtool.data.spaces import Space
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, one_per_row
from rbtool.wording import listed

_FEWEST_STEPS = 100
_MOST_CHOICES_SEARCHED = 100_000
_LIMIT_MARGIN = 1e-3
"""An action is at a limit if it is within this share of its range from it."""
_SATURATED_SHARE = 0.25
"""A dimension is saturated if it is at a limit in this share of the steps."""
_NARROW_SHARE = 0.25
"""A dimension is too narrow if it covers less than this share of its range."""


class ActionCoverage(Check):
    """Finds choices that are never taken, and continuous actions that are saturated or narrow."""

    name = "action coverage"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        actions = as_vectors(summary.sample.steps, ACTION)
        if actions is None or ACTION not in summary.fields:
            raise CheckSkipped("the actions are not one vector of numbers")
        if is_discrete(summary):
            if message := describe_unseen(summary, summary.metadata.action_space):
                severity = warning_unless_collected(summary)
                yield Problem("unseen_actions", severity, message, (), "action")
        elif len(actions) >= _FEWEST_STEPS:
            yield from _continuous_problems(summary, actions)


def describe_unseen(summary: Summary, space: Space | None) -> str | None:
    """Return a message that names the discrete actions which the data never takes, if any.

    Without a space, the actions are taken to run from the lowest seen to the highest.
    """
    seen = summary.fields[ACTION].distinct
    if seen and space is None:
        choices = range(min(seen), max(seen) + 1)
    elif seen and isinstance(space, spaces.Discrete):
        choices = range(space.start, space.start + space.n)
    else:
        return None
    labels = dict(zip(choices, summary.metadata.action_labels or (), strict=False))
    unseen = [
        str(labels.get(action, action))
        for action in choices[:_MOST_CHOICES_SEARCHED]
        if action not in seen
    ]
    if not unseen:
        return None
    noun, they_do, them = (
        ("actions", "they do", "them") if len(unseen) > 1 else ("action", "it does", "it")
    )
    return (
        f"The data never takes the {noun} {listed(unseen, 10)}, so an agent cannot learn what "
        f"{they_do}. Log some steps with {them}."
    )


def _continuous_problems(summary: Summary, actions: Array) -> Iterator[Problem]:
    """Compare the actions with the bounds of their space, or else with their own extremes."""
    field, space = summary.fields[ACTION], summary.metadata.action_space
    low, high = field.low.ravel(), field.high.ravel()
    covered = high - low
    if isinstance(space, spaces.Box) and space.is_bounded() and space.low.size == len(low):
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    elif field.whole:
        return
    severity, varies = warning_unless_collected(summary), covered > 0

    margin = _LIMIT_MARGIN * (high - low)
    at_limit = ((actions <= low + margin) | (actions >= high - margin)) & varies
    shares = at_limit.mean(axis=0)
    if saturated := np.flatnonzero(shares >= _SATURATED_SHARE).tolist():
        rows = FaultyRows.of(summary.sample.rows[at_limit[:, saturated].any(axis=1)]).first
        message = (
            f"Actions are at a limit of {name_dimensions(summary, {ACTION: saturated})} in up to "
            f"{shares.max():.0%} of steps, such as row {rows[0]}. Check that the bounds are "
            "the real ones, and that the log holds what was applied."
        )
        yield Problem("saturated_actions", severity, message, rows, "action")

    if narrow := np.flatnonzero(varies & (covered < _NARROW_SHARE * (high - low))).tolist():
        message = (
            f"Actions cover under {_NARROW_SHARE:.0%} of the range of "
            f"{name_dimensions(summary, {ACTION: narrow})}, so an agent cannot learn what the rest "
            "does. Check the units and bounds."
        )
        yield Problem("unseen_actions", severity, message, (), "action")


class MaskedActions(Check):
    name = "action masks"

    def update(self, chunk: Chunk) -> None:
        masks = chunk.steps.get(ACTION_MASK, chunk.steps.get(OBSERVATION + ACTION_MASK))
        actions = one_per_row(chunk.steps, ACTION)
        if masks is None or masks.ndim != 2 or actions is None:
            return
        first_choice = getattr(self.dataset.metadata.action_space, "start", 0)
        if actions.dtype.kind in "iu" and np.ndim(first_choice) <= 1:
            is_taken = actions[:, None] == first_choice + np.arange(masks.shape[1])
            self.faulty.mark(chunk, is_taken & (masks == 0))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if self.faulty:
            message = (
                f"The action is one that its mask forbids in {self.faulty}. Check that the mask is "
                "true for what is allowed, and belongs to that row."
            )
            yield Problem("forbidden_actions", "warning", message, self.faulty.first, "action")

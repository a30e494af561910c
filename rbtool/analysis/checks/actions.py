"""Checks on actions: whether they cover what an agent may choose, and keep to masks and limits.

What decided the actions is the subject of determinism.py.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
from gymnasium import spaces

from rbtool.analysis.checks.base import (
    Check,
    CheckSkipped,
    FaultyRows,
    name_dimensions,
    warning_unless_collected,
)
from rbtool.analysis.episodes import Chunk, Lookback
from rbtool.analysis.sample import as_vectors
from rbtool.analysis.summary import Summary, is_discrete
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, one_per_row
from rbtool.errors import InputError
from rbtool.logs.causes import observed_inputs
from rbtool.logs.schema import Schema
from rbtool.wording import counted, listed

_FEWEST_STEPS = 100
_MOST_CHOICES_SEARCHED = 100_000
_LIMIT_MARGIN = 1e-3
"""An action is at a limit if it is within this share of its range from it."""
_SATURATED_SHARE = 0.25
"""A dimension is saturated if it is at a limit in this share of the steps."""
_NARROW_SHARE = 0.25
"""A dimension is too narrow if it covers less than this share of its range."""
_FAST_SHARE, _ROUNDED_CHANGE = 0.01, 1.01
"""A log breaks a `max_change` if this share of its steps pass it by more than their rounding."""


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


def max_changes(
    schema: Schema, names: Sequence[str] | None, width: int
) -> list[float | None] | None:
    """Return the schema's `max_change` for each of the action's values, or None if it has none.

    Entries go by the action's names. Where the data has other names or none, they go by order.
    """
    entries = schema.action or {}
    if not any(entry.max_change for entry in entries.values()):
        return None
    places = [observed_inputs([name], names) if name and names else [] for name in entries]
    if not all(places):
        if len(entries) not in (1, width):
            raise InputError(
                f"The action has {counted(width, 'value')}, and the schema describes "
                f"{len(entries)}. Give an entry for each value, or one max_change for all."
            )
        places = np.arange(width).reshape(len(entries), -1).tolist()
    changes: list[float | None] = [None] * width
    for (name, entry), own in zip(entries.items(), places, strict=True):
        if len(entry.max_change) not in (0, 1, len(own)):
            raise InputError(
                f"The schema gives {len(entry.max_change)} values of max_change for "
                f"'{name or 'action'}', which has {counted(len(own), 'value')}. Give one for all, "
                "or one for each."
            )
        for place, change in zip(own, cycle(entry.max_change)):
            changes[place] = change
    return changes


class FastActions(Check):
    """Finds logged actions that move faster than the schema's `max_change` lets a policy."""

    name = "max_change"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._earlier, self._limits = Lookback(), np.zeros(0)

    def update(self, chunk: Chunk) -> None:
        schema = getattr(self.dataset, "schema", None)
        if schema and not chunk.first_row and ACTION in chunk.steps:
            names, width = self.dataset.metadata.action_names, np.size(chunk.steps[ACTION][0])
            changes = max_changes(schema, names, width) or ()
            self._limits = np.array([change or np.inf for change in changes])
        if (
            len(self._limits)
            and chunk.links
            and (actions := as_vectors(chunk.steps, ACTION)) is not None
        ):
            moves = np.abs(actions - self._earlier.previous(chunk.links, actions))
            self.faulty.mark(chunk, moves > _ROUNDED_CHANGE * self._limits)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if self.faulty.count > _FAST_SHARE * summary.steps:
            message = (
                f"The action moves by more than the schema's `max_change` in {self.faulty}. A "
                "policy will keep to that limit, so it may not match the logged controller. Check "
                "that the limit is for one step, and that the log holds what was applied."
            )
            yield Problem("fast_actions", "warning", message, self.faulty.first, "action")

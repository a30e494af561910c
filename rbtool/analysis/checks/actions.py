"""Checks on actions: whether they cover what an agent may choose, and keep to masks and limits.

What decided the actions is the subject of determinism.py.
"""

from collections.abc import Container, Iterator, Sequence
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
from rbtool.data.action_parts import labels_of, options_of, value_names
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    OBSERVATION,
    Array,
    Key,
    dotted,
    fields_under,
    one_per_row,
)
from rbtool.errors import InputError
from rbtool.logs.causes import observed_inputs
from rbtool.logs.schema import Schema
from rbtool.wording import counted, listed

_CHOICES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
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
        keys = [ACTION + key for key in summary.fields_under(ACTION)]
        vectors = {key: as_vectors(summary.sample.steps, key) for key in keys}
        if all(actions is None for actions in vectors.values()):
            raise CheckSkipped("the actions are not vectors of numbers")
        if message := describe_unseen(summary, summary.metadata.action_space):
            severity = warning_unless_collected(summary)
            yield Problem("unseen_actions", severity, message, (), "action")
        for key, actions in vectors.items():
            if (
                actions is not None
                and not is_discrete(summary, key)
                and len(actions) >= _FEWEST_STEPS
            ):
                yield from _continuous_problems(summary, key, actions)


def describe_unseen(summary: Summary, space: Space | None) -> str | None:
    """Return a message that names the options of a choice which the data never takes, if any.

    Without a space, the options are its labels, or run from the lowest seen to the highest.
    """
    metadata, unseen = summary.metadata, []
    leaves = {} if space is None else leaf_spaces(space)
    for key, field in summary.fields_under(ACTION).items():
        labels = labels_of(metadata.action_labels, key) or []
        if space is None and is_discrete(summary, ACTION + key) and field.distinct:
            choices = [range(len(labels)) or range(min(field.distinct), max(field.distinct) + 1)]
        elif isinstance(leaves.get(key), _CHOICES) and field.numeric and field.whole:
            choices = options_of(leaves[key])
        else:
            continue
        if len(choices) != field.mean.size:  # Another check reports that.
            continue
        names = value_names(key, len(choices), metadata.action_names)
        for name, options, seen in zip(names, choices, _seen(summary, ACTION + key), strict=True):
            prefix = f"{name}=" if key or len(choices) > 1 else ""
            words = dict(zip(options, labels, strict=False))
            searched = options[:_MOST_CHOICES_SEARCHED]
            unseen += [f"{prefix}{words.get(one, one)}" for one in searched if one not in seen]
    if not unseen:
        return None
    noun, they_do, them = (
        ("actions", "they do", "them") if len(unseen) > 1 else ("action", "it does", "it")
    )
    return (
        f"The data never takes the {noun} {listed(unseen, 10)}, so an agent cannot learn what "
        f"{they_do}. Log some steps with {them}."
    )


def _seen(summary: Summary, key: Key) -> list[Container[int]]:
    """Return the values that each cell of a field takes. In doubt, that is its whole range."""
    field, sample = summary.fields[key], as_vectors(summary.sample.steps, key)
    if field.distinct and field.mean.size == 1:
        return [field.distinct]
    if sample is not None and len(sample) == summary.steps:
        return [set(column.tolist()) for column in sample.T]
    ends = zip(field.low.flat, field.high.flat, strict=True)
    return [range(int(low), int(high) + 1) for low, high in ends]


def _continuous_problems(summary: Summary, key: Key, actions: Array) -> Iterator[Problem]:
    """Compare some amounts with the bounds of their space, or else with their own extremes."""
    field, space = summary.fields[key], summary.metadata.action_space
    space = None if space is None else leaf_spaces(space, ACTION).get(key)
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
            f"Actions are at a limit of {name_dimensions(summary, {key: saturated})} in up to "
            f"{shares.max():.0%} of steps, such as row {rows[0]}. Check that the bounds are "
            "the real ones, and that the log holds what was applied."
        )
        yield Problem("saturated_actions", severity, message, rows, dotted(key))

    if narrow := np.flatnonzero(varies & (covered < _NARROW_SHARE * (high - low))).tolist():
        message = (
            f"Actions cover under {_NARROW_SHARE:.0%} of the range of "
            f"{name_dimensions(summary, {key: narrow})}, so an agent cannot learn what the rest "
            "does. Check the units and bounds."
        )
        yield Problem("unseen_actions", severity, message, (), dotted(key))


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
        if schema and not chunk.first_row and (fields := fields_under(chunk.steps, ACTION)):
            recorded = self.dataset.metadata.action_names
            names = [
                name
                for key, rows in fields.items()
                for name in value_names(key, np.size(rows[0]), recorded)
            ]
            changes = max_changes(schema, names, len(names)) or ()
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

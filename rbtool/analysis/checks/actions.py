"""Whether the data's actions give an agent something to choose from."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rbtool.analysis.checks.base import (
    Check,
    Rows,
    Skipped,
    dimension_names,
    trait_severity,
)
from rbtool.analysis.determinism import FEWEST_ROWS, are_determined
from rbtool.analysis.summary import Summary
from rbtool.analysis.vectors import as_vectors
from rbtool.analysis.walking import Chunk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, one_per_row
from rbtool.wording import listed

SATURATED_SHARE = 0.25
NARROW_SHARE = 0.25


class ActionCoverage(Check):
    name = "action coverage"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        space, actions = self.metadata.action_space, as_vectors(summary.sample.steps, ACTION)
        if actions is None or ACTION not in summary.fields:
            raise Skipped("the actions are not one vector of numbers")
        if is_discrete(summary):
            if message := describe_unseen(summary, space):
                yield Problem("unseen_actions", trait_severity(summary), message, (), "action")
        elif len(actions) >= FEWEST_ROWS:
            yield from _box_problems(summary, actions, space)


class MaskedActions(Check):
    name = "action masks"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._rows = Rows()

    def update(self, chunk: Chunk) -> None:
        masks = chunk.steps.get(ACTION_MASK, chunk.steps.get(OBSERVATION + ACTION_MASK))
        actions = one_per_row(chunk.steps, ACTION)
        if masks is not None and masks.ndim == 2 and actions is not None:
            choices = np.arange(masks.shape[1]) + getattr(self.metadata.action_space, "start", 0)
            if actions.dtype.kind in "iu" and choices.ndim == 1:
                self._rows.mark(chunk, (actions[:, None] == choices) & (masks == 0))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if self._rows:
            message = (
                f"The action is one that its mask forbids in {self._rows}. Check that the mask is "
                "true for what is allowed, and belongs to that row."
            )
            yield Problem("forbidden_actions", "warning", message, self._rows.first, "action")


class DeterminedActions(Check):
    name = "determined actions"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        sample = summary.sample
        observations, actions = (as_vectors(sample.steps, root) for root in (OBSERVATION, ACTION))
        if observations is None or actions is None:
            raise Skipped("the observations and actions are not both vectors of numbers")
        if len(actions) < FEWEST_ROWS:
            raise Skipped(f"the data has fewer than {FEWEST_ROWS} steps")
        if are_determined(observations, actions, sample.rows, is_discrete(summary)):
            message = (
                "The observation all but fully determines the action, so the data never shows "
                "what another action would have done. It can be cloned, but hardly improved on or "
                "used to judge another policy. Log some steps with varied actions."
            )
            rows = Rows.of(sample.rows).first
            yield Problem("deterministic_actions", trait_severity(summary), message, rows, "action")


def is_discrete(summary: Summary) -> bool:
    if (space := summary.metadata.action_space) is not None:
        return isinstance(space, spaces.Discrete)
    field = summary.fields.get(ACTION)
    return field is not None and field.dtype.kind in "biu" and field.distinct is not None


def describe_unseen(summary: Summary, space: Space | None) -> str | None:
    """Without a space, the actions are taken to run from 0 to the highest."""
    seen = summary.fields[ACTION].distinct
    if not seen or not (space is None or isinstance(space, spaces.Discrete)):
        return None
    known = range(max(seen) + 1) if space is None else range(space.start, space.start + space.n)
    labels = dict(zip(known, summary.metadata.action_labels or (), strict=False))
    unseen = [str(labels.get(action, action)) for action in known[:100_000] if action not in seen]
    if not unseen:
        return None
    noun, they_do, them = (
        ("actions", "they do", "them") if unseen[1:] else ("action", "it does", "it")
    )
    return (
        f"The data never takes the {noun} {listed(unseen, 10)}, so an agent cannot learn what "
        f"{they_do}. Log some steps with {them}."
    )


def _box_problems(summary: Summary, actions: Array, space: Space | None) -> Iterator[Problem]:
    field, severity = summary.fields[ACTION], trait_severity(summary)
    low, high = field.low.ravel(), field.high.ravel()
    used = high - low
    if isinstance(space, spaces.Box) and space.is_bounded() and space.low.size == len(low):
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    elif field.whole:
        return
    slack = 1e-3 * (high - low)
    at_limit = ((actions <= low + slack) | (actions >= high - slack)) & (used > 0)
    shares = at_limit.mean(0)
    if saturated := np.flatnonzero(shares >= SATURATED_SHARE).tolist():
        rows = Rows.of(summary.sample.rows[at_limit[:, saturated].any(1)])
        message = (
            f"Actions are at a limit of {dimension_names(summary, {ACTION: saturated})} in up to "
            f"{shares.max():.0%} of steps, such as row {rows.first[0]}. Check that the bounds are "
            "the real ones, and that the log holds what was applied."
        )
        yield Problem("saturated_actions", severity, message, rows.first, "action")
    if narrow := np.flatnonzero((used > 0) & (used < NARROW_SHARE * (high - low))).tolist():
        message = (
            f"Actions cover under {NARROW_SHARE:.0%} of the range of "
            f"{dimension_names(summary, {ACTION: narrow})}, so an agent cannot learn what the rest "
            "does. Check the units and bounds."
        )
        yield Problem("unseen_actions", severity, message, (), "action")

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
from rbtool.analysis.determinism import (
    FEWEST_ROWS,
    LONG_STRETCH,
    Stretches,
    are_determined,
    gain_from_past,
)
from rbtool.analysis.hashing import scrambled
from rbtool.analysis.sample import MOST_BYTES, MOST_ROWS
from rbtool.analysis.summary import Summary
from rbtool.analysis.vectors import MOST_VALUES, as_vectors
from rbtool.analysis.walking import Chunk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space
from rbtool.data.steps import ACTION, ACTION_MASK, OBSERVATION, Array, one_per_row
from rbtool.wording import listed

SATURATED_SHARE = 0.25
NARROW_SHARE = 0.25
_STRETCH_ROWS = 1000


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
    """Finds actions that the observation decides alone, or that something outside it drives."""

    name = "determined actions"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._stretches: Stretches | None = None
        self._is_full = False

    def update(self, chunk: Chunk) -> None:
        """Keep the stretches with the lowest hashes, so that chunking does not matter."""
        if (links := chunk.links) is None:
            return
        numbers = scrambled((links.episodes << 32) + links.positions // _STRETCH_ROWS)
        rows, kept = np.arange(len(chunk)), self._stretches
        if kept is not None and self._is_full:
            rows = rows[numbers <= kept.number[-1]]
        rows = rows[np.argsort(numbers[rows], kind="stable")[:MOST_ROWS]]
        seen, masks, actions = (
            as_vectors(chunk.steps, root, rows) for root in (OBSERVATION, ACTION_MASK, ACTION)
        )
        if seen is None or actions is None or not len(rows):
            return
        found = Stretches(
            numbers[rows], seen if masks is None else np.hstack([seen, masks]), actions
        )
        if kept is not None:
            found = Stretches(*map(np.concatenate, zip(kept, found, strict=True)))
        most = min(MOST_ROWS, MOST_BYTES // sum(one[:1].nbytes for one in found))
        order = np.argsort(found.number, kind="stable")[:most]
        self._stretches = Stretches(*(one[order] for one in found))
        self._is_full = len(order) == most

    def problems(self, summary: Summary) -> Iterator[Problem]:
        is_determined = _are_determined(summary)
        # A thermostat passes for determined too, but its memory is the more exact cause.
        if problem := self.unobserved_cause(summary):
            yield problem
        elif is_determined:
            message = (
                "The observation all but fully determines the action, so the data never shows "
                "what another action would have done. It can be cloned, but hardly improved on or "
                "used to judge another policy. Log some steps with varied actions."
            )
            rows = Rows.of(summary.sample.rows).first
            yield Problem("deterministic_actions", trait_severity(summary), message, rows, "action")

    def unobserved_cause(self, summary: Summary) -> Problem | None:
        """Return the problem, if the previous row predicts the action far better."""
        sizes = [field.mean.size for field in summary.fields_under(OBSERVATION).values()]
        # A picture is left out of the vectors, and may well be what the actions followed.
        if self._stretches is None or max(sizes) > MOST_VALUES:
            return None
        discrete = is_discrete(summary)
        if (gain := gain_from_past(self._stretches, discrete)) is None:
            return None
        name = "the action"
        if ACTION in summary.fields:
            name = dimension_names(summary, {ACTION: [0 if discrete else gain.column]})
        message = (
            f"The previous row predicts {name} far better than the observation does: it explains "
            f"{gain.share:.0%} of what is left. So something outside the observation drove the "
            "actions, such as a controller's integrator or hysteresis, or a disturbance that an "
            "operator saw, and its effects can be mistaken for theirs. Add it to the observation, "
            "or log a period in which the actions follow only the observation and fresh random "
            "noise. Episodes from different policies look the same if they have under "
            f"{LONG_STRETCH} steps or little noise. In that case, use one policy's episodes."
        )
        return Problem("unobserved_cause", trait_severity(summary), message, (), "action")


def _are_determined(summary: Summary) -> bool:
    sample = summary.sample
    observations, actions = (as_vectors(sample.steps, root) for root in (OBSERVATION, ACTION))
    if observations is None or actions is None:
        raise Skipped("the observations and actions are not both vectors of numbers")
    if len(actions) < FEWEST_ROWS:
        raise Skipped(f"the data has fewer than {FEWEST_ROWS} steps")
    return are_determined(observations, actions, sample.rows, is_discrete(summary))


def is_discrete(summary: Summary) -> bool:
    if (space := summary.metadata.action_space) is not None:
        return isinstance(space, spaces.Discrete)
    field = summary.fields.get(ACTION)
    return field is not None and field.dtype.kind in "biu" and field.distinct is not None


def describe_unseen(summary: Summary, space: Space | None) -> str | None:
    """Without a space, the actions are taken to run from the lowest seen to the highest."""
    seen = summary.fields[ACTION].distinct
    if not seen or not (space is None or isinstance(space, spaces.Discrete)):
        return None
    known = (
        range(min(seen), max(seen) + 1)
        if space is None
        else range(space.start, space.start + space.n)
    )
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

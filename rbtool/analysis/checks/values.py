"""Values that are not numbers, not in their space, or not there."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rbtool.analysis.checks.base import Check, Rows, Skipped, dimension_names, rows_with_any
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space, describe_space, leaf_spaces, value_bounds
from rbtool.data.statistics import FieldStatistics, as_numbers
from rbtool.data.steps import (
    ACTION,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    count_rows,
    dotted,
)
from rbtool.data.strays import UsualCells, usual_cells
from rbtool.wording import counted, listed

_SHOWN_CELLS = 3


class NonFinite(Check):
    name = "NaN and infinity"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        for key, field in summary.fields.items():
            if field.non_finite:
                rows = Rows.of(np.array(field.first_non_finite))
                rows.count = field.non_finite
                message = (
                    f"'{dotted(key)}' holds NaN or infinity in {rows}. Correct those steps, or "
                    "remove them with `missing: split` in a schema."
                )
                yield Problem("non_finite", "error", message, rows.first, dotted(key))
        episodes, rewards = summary.episodes, summary.fields.get(REWARD)
        rows = Rows.of(episodes.first_rows[~np.isfinite(episodes.returns)])
        if rows and rewards and rewards.mean.size == 1 and not rewards.non_finite:
            message = (
                f"The rewards add up to infinity in {counted(rows.count, 'episode')}, first "
                f"from row {rows.first[0]}, which the figures on returns leave out. Correct "
                "or scale the rewards."
            )
            yield Problem("non_finite", "error", message, rows.first, dotted(REWARD))


class StrayValues(Check):
    """Finds cells such as a logger's -9999. A rare large reward is an event, so none is stray."""

    name = "stray values"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._dataset = dataset

    def problems(self, summary: Summary) -> Iterator[Problem]:
        for key, field in summary.fields.items():
            if not (field.numeric and key[:1] in (OBSERVATION, ACTION)):
                continue
            if key == ACTION and _is_within(field, self.metadata.action_space):
                continue
            usual = summary.usual_cells(key)
            yield from self._find(summary, key, usual, columns=usual.has_strays)
            # A final observation is stored only as a successor.
            successor = summary.fields.get(("next", *key)) if key[:1] == OBSERVATION else None
            if successor is not None and successor.numeric and successor.shape == field.shape:
                final = usual_cells(successor, summary.sample.steps[key])
                yield from self._find(
                    summary, ("next", *key), final, columns=final.has_strays & ~usual.has_strays
                )

    def _find(
        self, summary: Summary, key: Key, usual: UsualCells, columns: Array
    ) -> Iterator[Problem]:
        """Read the data again for the cells' places, which only faulty data has to pay for."""
        if not columns.any():
            return
        rows, first_row = Rows(), 0
        places: list[str] = []
        for steps in filter(count_rows, self._dataset.chunks()):
            values = as_numbers(steps[key]).reshape(count_rows(steps), -1)
            is_stray = usual.are_stray(values) & columns
            rows.add(first_row + rows_with_any(is_stray))
            for row, column in np.argwhere(is_stray)[: _SHOWN_CELLS - len(places)].tolist():
                name = dimension_names(summary, {key: [column]})
                places.append(f"{values[row, column]:.6g} in row {first_row + row} of {name}")
                if len(places) == 1:
                    low, high = usual.low[column], usual.high[column]
                    places[0] += f", which otherwise runs from {low:.4g} to {high:.4g}"
            first_row += len(values)
        if rows:
            message = (
                f"A value is far from the rest of its column in {counted(rows.count, 'row')}: "
                f"{'; '.join(places)}. Training scales without such cells, and clips them. If "
                "they are error codes, empty them and pass a schema with `missing: split`."
            )
            yield Problem("stray_values", "warning", message, rows.first, dotted(key))


class Spaces(Check):
    name = "spaces"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._outside: dict[Key, Rows] = defaultdict(Rows)

    def update(self, chunk: Chunk) -> None:
        for key, leaf in self._leaves().items():
            rows = chunk.steps.get(key)
            if rows is not None and rows.dtype.kind != "O" and _fits(rows.shape[1:], leaf):
                self._outside[key].mark(chunk, _is_outside(as_numbers(rows), leaf))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        leaves = self._leaves()
        for key, rows in self._outside.items():
            if rows:
                field = summary.fields[key]
                message = (
                    f"'{dotted(key)}' is outside {describe_space(leaves[key])} in {rows}; it runs "
                    f"from {field.low.min():.4g} to {field.high.max():.4g}. Check its units, or "
                    "correct the space."
                )
                yield Problem("outside_space", "warning", message, rows.first, dotted(key))
        yield from self._misfits(summary)
        named = {
            "observation": self.metadata.observation_space,
            "action": self.metadata.action_space,
        }
        if absent := [name for name, space in named.items() if space is None]:
            raise Skipped(f"the data records no {' or '.join(absent)} space")

    def _recorded(self) -> dict[Key, Space]:
        observations, actions = self.metadata.observation_space, self.metadata.action_space
        roots = {OBSERVATION: observations, NEXT_OBSERVATION: observations, ACTION: actions}
        return {root: space for root, space in roots.items() if space is not None}

    def _leaves(self) -> dict[Key, Space]:
        parts = (leaf_spaces(space, root) for root, space in self._recorded().items())
        return {key: leaf for part in parts for key, leaf in part.items()}

    def _misfits(self, summary: Summary) -> Iterator[Problem]:
        for root, space in self._recorded().items():
            fields, leaves = summary.fields_under(root), leaf_spaces(space)
            if not fields or (
                fields.keys() == leaves.keys()
                and all(
                    one.shape is None or _fits(fields[k].shape, one) for k, one in leaves.items()
                )
            ):
                continue
            held = [f"'{dotted(root + key)}' of shape {list(f.shape)}" for key, f in fields.items()]
            message = (
                f"The recorded space is {describe_space(space)}, and the data has {listed(held)}. "
                "Export the data again with its own spaces."
            )
            yield Problem("metadata_mismatch", "warning", message, (), dotted(root))


class MissingSuccessors(Check):
    name = "missing successors"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._rows = Rows()

    def update(self, chunk: Chunk) -> None:
        self._rows.mark(chunk, ~chunk.are_transitions)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if not summary.fields_under(NEXT_OBSERVATION):
            raise Skipped("the data has no 'next.observation'")
        if self._rows:
            message = (
                f"A step that is not terminal has no stored successor in {self._rows}. Such steps "
                "count toward returns, and value updates leave them out. To use them, record final "
                "observations."
            )
            yield Problem("missing_successors", "info", message, self._rows.first)


def _is_within(field: FieldStatistics, space: Space | None) -> bool:
    if space is None or not _fits(field.shape, space):
        return False
    return not _is_outside(np.stack([field.low, field.high]), space).any()


def _fits(shape: tuple[int, ...], leaf: Space) -> bool:
    if leaf.shape is None:
        return False
    return shape == leaf.shape or math.prod(shape) == math.prod(leaf.shape) == 1


def _is_outside(rows: Array, leaf: Space) -> Array:
    low, high = (np.ravel(bound) for bound in value_bounds(leaf))
    values = rows.reshape(len(rows), -1)
    is_box = isinstance(leaf, spaces.Box)
    if not values.size or (is_box and low.max() <= values.min() and values.max() <= high.min()):
        return np.zeros(0, bool)
    outside = (values < low) | (values > high)
    if not is_box and values.dtype.kind == "f":
        outside |= values > np.floor(values)
    return outside

"""Checks on values: those that are not finite, stray, outside their space, constant or frozen."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
from gymnasium import spaces

from rbtool.analysis.checks.base import (
    Check,
    CheckSkipped,
    FaultyRows,
    name_dimensions,
    require_episodes,
    rows_with_any,
    warning_unless_collected,
)
from rbtool.analysis.episodes import Chunk, ChunkLinks, Lookback
from rbtool.analysis.sample import MOST_VALUES
from rbtool.analysis.summary import Summary, shapes_agree
from rbtool.data.action_parts import labels_of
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
    is_under,
)
from rbtool.data.strays import UsualCells, usual_cells
from rbtool.errors import InputError
from rbtool.logs.categories import NO_LABEL, categories_of
from rbtool.logs.causes import column_names, observed_inputs
from rbtool.wording import counted, listed, shown

_SHOWN_STRAYS = 3
_FEWEST_STEPS = 20
"""In fewer steps, it says little that a value never changes, or that it usually does."""
_FROZEN_REPEATS = 20
"""A value is frozen once it has been repeated this many times in a row."""
_MOST_RESTING_SHARE = 0.3
"""A signal that repeats in more of its other steps, such as a contact or a setting, just rests."""
_CHANGES_IN_A_JUMP = 2
_FEWEST_HALTS = 3
_LONGEST_BUSY_SHARE = 0.25
"""Standstills recur throughout a log if no longer share of it goes by without one."""


class NonFiniteValues(Check):
    name = "NaN and infinity"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        for key, field in summary.fields.items():
            if field.non_finite:
                rows = FaultyRows()
                rows.count, rows.first = field.non_finite, list(field.first_non_finite)
                message = (
                    f"'{dotted(key)}' holds NaN or infinity in {rows}. Correct those steps, or "
                    "remove them with `missing: split` in a schema."
                )
                yield Problem("non_finite", "error", message, rows.first, dotted(key))
        episodes, rewards = summary.episodes, summary.fields.get(REWARD)
        rows = FaultyRows.of(episodes.first_rows[~np.isfinite(episodes.returns)])
        if rows and rewards and rewards.mean.size == 1 and not rewards.non_finite:
            message = (
                f"The rewards add up to infinity in {counted(rows.count, 'episode')}, first "
                f"from row {rows.first[0]}, which the figures on returns leave out. Correct "
                "or scale the rewards."
            )
            yield Problem("non_finite", "error", message, rows.first, dotted(REWARD))


class LabelCounts(Check):
    """Counts the steps that have each label of a category, and finds codes that have no label."""

    name = "categories"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._categories = categories_of(dataset.metadata)
        self._unknown: dict[str, FaultyRows] = defaultdict(FaultyRows)
        self.counts = {one.name: np.zeros(len(one.labels), np.int64) for one in self._categories}

    def update(self, chunk: Chunk) -> None:
        if not self._categories:
            return
        rows, width = (
            chunk.steps.get(OBSERVATION),
            len(self.dataset.metadata.observation_names or ()),
        )
        if rows is None or rows.shape[1:] != (width,):
            raise InputError(
                f"{self.dataset.path} should have a flat observation of {counted(width, 'value')}, "
                "with categories among them, and does not. Use data of one task."
            )
        for category in self._categories:
            codes = as_numbers(rows[:, category.place])
            positions, counts = category.positions(codes), self.counts[category.name]
            counts += np.bincount(positions[positions != NO_LABEL], minlength=len(counts))
            self._unknown[category.name].mark(chunk, (positions == NO_LABEL) & np.isfinite(codes))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        for name, rows in self._unknown.items():
            if rows:
                message = (
                    f"The category {shown(name)} has a value that is no label's code in {rows}. "
                    "If the observations were scaled or changed, use the unchanged ones."
                )
                yield Problem("unknown_codes", "error", message, rows.first, dotted(OBSERVATION))


class StrayValues(Check):
    """Finds cells such as a logger's -9999. A rare large reward is an event, so none is stray."""

    name = "stray values"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        space = summary.metadata.action_space
        actions = {} if space is None else leaf_spaces(space, ACTION)
        for key, field in summary.fields.items():
            if not (field.numeric and key[:1] in (OBSERVATION, ACTION)):
                continue
            is_labelled = key[1:] and labels_of(summary.metadata.action_labels, key[1:])
            if (key[:1] == ACTION and is_labelled) or _is_within(field, actions.get(key)):
                continue
            usual = summary.usual_cells(key)
            yield from self._locate(summary, key, usual, columns=usual.has_strays)
            # A final observation is stored only as a successor.
            successor = summary.fields.get(("next", *key)) if key[:1] == OBSERVATION else None
            if successor is not None and successor.numeric and successor.shape == field.shape:
                final = usual_cells(
                    successor, summary.sample.steps[key], summary.computed_places(key)
                )
                only_final = final.has_strays & ~usual.has_strays
                yield from self._locate(summary, ("next", *key), final, columns=only_final)

    def _locate(
        self, summary: Summary, key: Key, usual: UsualCells, columns: Array
    ) -> Iterator[Problem]:
        """Read the data again for the cells' places, which only faulty data has to pay for."""
        if not columns.any():
            return
        rows, first_row = FaultyRows(), 0
        places: list[str] = []
        for steps in filter(count_rows, self.dataset.chunks()):
            values = as_numbers(steps[key]).reshape(count_rows(steps), -1)
            is_stray = usual.are_stray(values) & columns
            rows.add(first_row + rows_with_any(is_stray))
            for row, column in np.argwhere(is_stray)[: _SHOWN_STRAYS - len(places)].tolist():
                name = name_dimensions(summary, {key: [column]})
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


class ValuesOutsideSpaces(Check):
    """Finds values outside the recorded spaces, and spaces of another shape than the data."""

    name = "spaces"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._outside: dict[Key, FaultyRows] = defaultdict(FaultyRows)

    def update(self, chunk: Chunk) -> None:
        for key, leaf in self._leaves().items():
            rows = chunk.steps.get(key)
            if rows is None or rows.dtype.kind == "O":
                continue
            if shapes_agree(rows.shape[1:], leaf.shape):
                self._outside[key].add(chunk.first_row + _rows_outside(as_numbers(rows), leaf))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        recorded, leaves = self._recorded(), self._leaves()
        for key, rows in self._outside.items():
            if rows:
                field = summary.fields[key]
                message = (
                    f"'{dotted(key)}' is outside {describe_space(leaves[key])} in {rows}; it runs "
                    f"from {field.low.min():.4g} to {field.high.max():.4g}. Check its units, or "
                    "correct the space."
                )
                yield Problem("outside_space", "warning", message, rows.first, dotted(key))
        for root, space in recorded.items():
            fields = summary.fields_under(root)
            if fields and not _has_layout_of(fields, space):
                held = [
                    f"'{dotted(root + key)}' of shape {list(field.shape)}"
                    for key, field in fields.items()
                ]
                message = (
                    f"The recorded space is {describe_space(space)}, and the data has "
                    f"{listed(held)}. Export the data again with its own spaces."
                )
                yield Problem("metadata_mismatch", "warning", message, (), dotted(root))
        if absent := [dotted(root) for root in (OBSERVATION, ACTION) if root not in recorded]:
            raise CheckSkipped(f"the data records no {' or '.join(absent)} space")

    def _recorded(self) -> dict[Key, Space]:
        """Return the spaces as they are now, since a reader may learn them as it reads."""
        metadata = self.dataset.metadata
        observations, actions = metadata.observation_space, metadata.action_space
        roots = {OBSERVATION: observations, NEXT_OBSERVATION: observations, ACTION: actions}
        return {root: space for root, space in roots.items() if space is not None}

    def _leaves(self) -> dict[Key, Space]:
        parts = (leaf_spaces(space, root) for root, space in self._recorded().items())
        return {key: leaf for part in parts for key, leaf in part.items()}


def _has_layout_of(fields: dict[Key, FieldStatistics], space: Space) -> bool:
    leaves = leaf_spaces(space)
    return fields.keys() == leaves.keys() and all(
        leaf.shape is None or shapes_agree(fields[key].shape, leaf.shape)
        for key, leaf in leaves.items()
    )


def _is_within(field: FieldStatistics, space: Space | None) -> bool:
    if space is None or not shapes_agree(field.shape, space.shape):
        return False
    return not len(_rows_outside(np.stack([field.low, field.high]), space))


def _rows_outside(rows: Array, leaf: Space) -> Array:
    low, high = (np.ravel(bound) for bound in value_bounds(leaf))
    values = rows.reshape(len(rows), -1)
    is_box = isinstance(leaf, spaces.Box)
    # The overall range is far quicker to find, and often settles it.
    if not values.size or (is_box and low.max() <= values.min() and values.max() <= high.min()):
        return np.zeros(0, np.int64)
    is_outside = (values < low) | (values > high)
    if not is_box and values.dtype.kind == "f":
        is_outside |= values > np.floor(values)
    return rows_with_any(is_outside)


class ConstantDimensions(Check):
    name = "constant dimensions"

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if summary.steps < _FEWEST_STEPS:
            raise CheckSkipped(f"the data has fewer than {_FEWEST_STEPS} steps")
        found = {}
        for key, field in summary.fields.items():
            if field.numeric and key[:1] in (OBSERVATION, ACTION):
                is_constant = field.low == field.high
                is_picture = is_constant.size > MOST_VALUES  # Parts of any picture are constant.
                if is_constant.all() or (is_constant.any() and not is_picture):
                    found[key] = np.flatnonzero(is_constant).tolist()
        if found:
            message = (
                f"There is only ever one value in {name_dimensions(summary, found)}, so nothing "
                "can be learned from that. Check the source, or leave it out."
            )
            severity = warning_unless_collected(summary)
            yield Problem("constant_dimensions", severity, message, [0], _sole_field(found))


class FrozenSignals(Check):
    """Finds observations that usually change, but stand still for a while like a stuck sensor.

    A setpoint stands still too. It moves only in jumps, or else it is still for most of the time
    and halts all through the log. For one of the schema's `inputs`, either of the last two will do.
    """

    name = "frozen signals"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._standstills: dict[Key, _Standstills] = {}

    def update(self, chunk: Chunk) -> None:
        if chunk.links is None:
            return
        for key, rows in chunk.steps.items():
            is_signal = rows.dtype.kind == "f" and 0 < rows[0].size <= MOST_VALUES
            if is_signal and is_under(key, OBSERVATION):
                if key not in self._standstills:
                    self._standstills[key] = _Standstills(rows[0].size)
                self._standstills[key].update(chunk.links, rows.reshape(len(rows), -1))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = require_episodes(summary)
        if not self._standstills:
            raise CheckSkipped("the observations hold no vector of floats")
        found: dict[Key, list[int]] = defaultdict(list)
        origins, longest = set[int](), 0
        moves = summary.steps - len(episodes.lengths)
        for key, still in self._standstills.items():
            other_steps = moves - still.frozen_repeats
            rarely_rests = still.repeats - still.frozen_repeats < _MOST_RESTING_SHARE * other_steps
            is_stuck = (still.frozen_repeats > 0) & (other_steps >= _FEWEST_STEPS) & rarely_rests
            only_jumps = moves - still.repeats <= _CHANGES_IN_A_JUMP * still.standstills
            signs = still.frozen_repeats > other_steps, still.recur(summary.steps)
            is_input = self._are_inputs(summary, key)
            is_setpoint = only_jumps | np.where(is_input, np.any(signs, 0), np.all(signs, 0))
            is_setpoint[summary.computed_places(key)] = True
            for dimension in np.flatnonzero(is_stuck & ~is_setpoint).tolist():
                found[key].append(dimension)
                origins.update(still.frozen_from[dimension].first)
                longest = max(longest, still.longest[dimension] + 1)
        if found:
            rows = FaultyRows.of(np.array(list(origins))).first
            message = (
                f"What usually changes at each step stands still for up to {longest:,} steps in "
                f"{name_dimensions(summary, found)}, first from row {rows[0]}. If a sensor was "
                "stuck, remove those stretches. If it is a price or a setpoint that often holds "
                "still, name it under `inputs` in a schema."
            )
            severity = warning_unless_collected(summary)
            yield Problem("frozen_signal", severity, message, rows, _sole_field(found))

    def _are_inputs(self, summary: Summary, key: Key) -> Array:
        """Mark the dimensions that are named as inputs. Only data under a schema has any."""
        schema, field = getattr(self.dataset, "schema", None), summary.fields[key]
        names = column_names(key, field.shape, summary.metadata.observation_names)
        named = observed_inputs(schema.inputs, names) if schema else []
        return np.isin(np.arange(field.mean.size), named)


def _sole_field(fields: Collection[Key]) -> str | None:
    return dotted(next(iter(fields))) if len(fields) == 1 else None


class _Standstills:
    """Counts, for each dimension of a field, the steps that repeat the value before them.

    A row's *streak* is how many repeats in a row lead up to it, and its *origin* is the row that
    first held the value. Both are remembered for the rows that are carried between chunks.
    """

    def __init__(self, size: int) -> None:
        self.repeats, self.frozen_repeats, self.longest = np.zeros((3, size), np.int64)
        self.standstills, self._halts = np.zeros((2, size), np.int64)
        """A halt is a standstill that follows a change, and does not just open an episode."""
        self._last_frozen_row, self._longest_busy = np.zeros((2, size), np.int64)
        self.frozen_from: dict[int, FaultyRows] = defaultdict(FaultyRows)
        self._values = Lookback()
        self._streaks, self._origins = np.zeros((2, 0, size), np.int64)

    def update(self, links: ChunkLinks, values: Array) -> None:
        size = values.shape[1]
        is_repeat = self._values.previous(links, values) == values
        is_repeat[~links.has_previous] = False
        counts = np.bincount(np.flatnonzero(is_repeat) % size, minlength=size)
        self.repeats += counts

        is_old = links.still_open < links.carried
        old, new = links.still_open[is_old], links.still_open[~is_old] - links.carried
        open_streaks = np.zeros((len(is_old), size), np.int64)
        open_origins = np.repeat(links.window[links.still_open, None], size, axis=1)
        open_streaks[is_old], open_origins[is_old] = self._streaks[old], self._origins[old]

        # A few scattered repeats matter only where their streak may cross into another chunk.
        edges = np.append(links.first_rows, links.pieces.last_rows)
        matters = (counts >= _FROZEN_REPEATS) | is_repeat[edges].any(axis=0)
        for dimension in np.flatnonzero(matters).tolist():
            streaks, origins = self._find_streaks(links, is_repeat[:, dimension], dimension)
            freezes = streaks == _FROZEN_REPEATS
            beyond = streaks > _FROZEN_REPEATS
            self.frozen_repeats[dimension] += _FROZEN_REPEATS * freezes.sum() + beyond.sum()
            self.frozen_from[dimension].add(origins[freezes])
            self.standstills[dimension] += freezes.sum()
            self._halts[dimension] += (links.positions[freezes] > _FROZEN_REPEATS).sum()
            self._note_frozen_rows(dimension, links.window[links.carried :][freezes | beyond])
            self.longest[dimension] = max(self.longest[dimension], streaks.max())
            open_streaks[~is_old, dimension] = streaks[new]
            open_origins[~is_old, dimension] = origins[new]
        self._streaks, self._origins = open_streaks, open_origins

    def recur(self, steps: int) -> Array:
        """Mark the dimensions that come to a halt again and again, all through these steps."""
        longest_busy = np.maximum(self._longest_busy, steps - self._last_frozen_row)
        return np.asarray(
            (self._halts >= _FEWEST_HALTS) & (longest_busy < _LONGEST_BUSY_SHARE * steps)
        )

    def _note_frozen_rows(self, dimension: int, rows: Array) -> None:
        if len(rows):
            busy = np.diff(rows, prepend=self._last_frozen_row[dimension]).max()
            self._longest_busy[dimension] = max(self._longest_busy[dimension], busy)
            self._last_frozen_row[dimension] = rows[-1]

    def _find_streaks(
        self, links: ChunkLinks, is_repeat: Array, dimension: int
    ) -> tuple[Array, Array]:
        """Return each row's streak and origin in one dimension."""
        order, places = links.pieces.rows, np.arange(len(is_repeat))
        streaks, origins = np.zeros_like(places), links.window[links.carried :].copy()
        resumed = links.first_rows[is_repeat[links.first_rows]]
        streaks[resumed] = self._streaks[links.previous[resumed], dimension] + 1
        origins[resumed] = self._origins[links.previous[resumed], dimension]

        # The other repeats count on from the latest row that changed the value or began a piece.
        is_anchor = ~is_repeat[order]
        is_anchor[links.pieces.starts] = True
        anchors = np.maximum.accumulate(np.where(is_anchor, places, 0))
        streaks[order] = streaks[order[anchors]] + places - anchors
        origins[order] = origins[order[anchors]]
        return streaks, origins

"""Stray cells, such as a logger's -9999, and statistics that they cannot spoil.

A cell is stray if a wide, empty gap parts it from the rest of its column. A long tail has no such
gap, so it is kept. The functions take finite values as [rows, columns], and judge each column by
itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbtool.data.statistics import FieldStatistics, as_numbers
from rbtool.data.steps import Array

FEWEST_ROWS = 20
_FEWEST_SAMPLED = 1000
_GAP = 10
"""How many times as wide as the rest of the column the gap must be."""
_MOST_GROWTH = 3
"""A tail counts toward that width only so far, or codes such as -9 and -99 would bridge the gap."""
RARE_SHARE = 0.01
"""The largest share of the rows that can hold varied stray values on one side."""
_CODE_SHARE = 0.3
"""The largest share of the rows that can hold one stray value, as when a sensor is dead."""


class UsualCells(NamedTuple):
    """A field's figures without its stray cells, for each of its flattened columns."""

    mean: Array
    std: Array
    low: Array
    high: Array
    floor: Array
    ceiling: Array
    """A cell below `floor` or above `ceiling` is stray."""
    has_strays_below: Array
    has_strays_above: Array

    def are_stray(self, rows: Array) -> Array:
        """Return a flag for each cell of these rows, as [rows, columns]."""
        values = as_numbers(rows).reshape(len(rows), len(self.floor))
        return ((values < self.floor) | (values > self.ceiling)) & np.isfinite(values)

    @property
    def has_strays(self) -> Array:
        return self.has_strays_below | self.has_strays_above


def usual_cells(field: FieldStatistics, sample: Array, exempt: Sequence[int] = ()) -> UsualCells:
    """Judge a field by a sample of its rows. A column without strays keeps its exact figures.

    Args:
        exempt: Columns that have no strays, however far apart their values are.
    """
    mean, std, low, high = map(np.ravel, (field.mean, field.std, field.low, field.high))
    below = above = np.zeros(len(mean), bool)
    floor, ceiling = np.full(len(mean), -np.inf), np.full(len(mean), np.inf)
    # Pictures have no room for strays, and a small sample would miss too many sound values.
    if sample.dtype.itemsize > 1 and len(sample) >= min(field.rows, _FEWEST_SAMPLED):
        values = as_numbers(sample).reshape(len(sample), len(mean)).astype(np.float64)
        if len(values := values[np.isfinite(values).all(axis=1)]):
            usual_low, usual_high = usual_range(values)
            floor, ceiling = stray_bounds(usual_low, usual_high)
            # The sample's own strays count too, should any lie within those bounds.
            under = values.max(axis=0, where=values < usual_low, initial=-np.inf)
            over = values.min(axis=0, where=values > usual_high, initial=np.inf)
            floor = np.maximum(floor, under / 2 + usual_low / 2)
            ceiling = np.minimum(ceiling, over / 2 + usual_high / 2)
            floor[list(exempt)], ceiling[list(exempt)] = -np.inf, np.inf
            below, above = low < floor, high > ceiling
            low, high = np.where(below, usual_low, low), np.where(above, usual_high, high)
        if (below | above).any():
            mean, std = np.where(below | above, robust_moments(values), (mean, std))
    return UsualCells(mean, std, low, high, floor, ceiling, below, above)


def usual_range(values: Array) -> tuple[Array, Array]:
    """Return the lowest and the highest value that is not stray."""
    ordered = np.sort(np.asarray(values, np.float64), axis=0)
    if len(ordered) < FEWEST_ROWS:
        return ordered[0], ordered[-1]
    with np.errstate(over="ignore"):
        core_low, core_high = _core(ordered)
        return -_top(-ordered[::-1], -core_high, -core_low), _top(ordered, core_low, core_high)


def stray_bounds(low: Array, high: Array) -> tuple[Array, Array]:
    """Given the usual range of a sample, return the bounds beyond which any other cell is stray."""
    with np.errstate(over="ignore"):
        gap = np.where(high > low, _GAP * (high - low), np.inf)
        return low - gap, high + gap


def robust_moments(values: Array) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of the values that are not stray."""
    values = np.asarray(values, np.float64)
    low, high = usual_range(values)
    is_usual = (low <= values) & (values <= high)
    mean = values.mean(axis=0, where=is_usual)
    deviations = np.where(is_usual, values, mean) - mean
    return mean, np.sqrt(np.square(deviations).mean(axis=0, where=is_usual))


def _core(ordered: Array) -> tuple[Array, Array]:
    """Return the range of the values that are too common to be stray."""
    rare = max(1, int(RARE_SHARE * len(ordered)))
    bottom, top = ordered[rare], ordered[-1 - rare]
    low, high = -_below_code(-ordered[::-1], -bottom), _below_code(ordered, top)
    # Where that leaves one value, as in a flag, the nearer of its common neighbours joins it.
    is_single = low >= high
    is_top_nearer = (top > high) & ((bottom == low) | (top - high < low - bottom))
    return (
        np.where(is_single & ~is_top_nearer, bottom, low),
        np.where(is_single & is_top_nearer, top, high),
    )


def _below_code(ordered: Array, top: Array) -> Array:
    """Return the next value under `top`, unless `top` fills too many rows to be an error code."""
    below = (ordered < top).sum(axis=0)
    next_value = np.take_along_axis(ordered, np.maximum(below - 1, 0)[None], axis=0)[0]
    return np.where(below >= (1 - _CODE_SHARE) * len(ordered), next_value, top)


def _top(ordered: Array, core_low: Array, core_high: Array) -> Array:
    """Go up from the core, and return the last value before the first wide gap."""
    widths = np.minimum(ordered[:-1] - core_low, _MOST_GROWTH * (core_high - core_low))
    is_wide = np.diff(ordered, axis=0) > _GAP * widths
    # A column that nearly always holds one value has no width to measure a gap by.
    is_last = is_wide & (ordered[:-1] >= core_high) & (core_high > core_low)
    return np.where(is_last, ordered[:-1], ordered[-1]).min(axis=0)

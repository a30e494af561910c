"""Choosing the dtypes of a log's fields, from all of their values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rbtool.data.statistics import MOST_DISTINCT
from rbtool.data.steps import Array
from rbtool.logs.row_arrays import blocks

_HARMLESS_ROUNDING = 1e-4
"""As a share of a column's range."""
_LEAST_OFFSET = 10


def _finite_parts(values: Array) -> Iterator[Array]:
    """Blocks of flat rows, with NaN for whatever is not finite."""
    for block in blocks(len(values), 4 * values[0].nbytes):
        part = values[block].reshape(block.stop - block.start, -1)
        yield np.where(np.isfinite(part), part, np.nan)


def narrowest_dtype(*arrays: Array, exact: bool) -> np.dtype[Any]:
    """Float32 if it keeps these values: exactly, or else well within each column's range."""
    if (dtype := np.result_type(*arrays)) != np.float64:
        return dtype
    low, high, error = np.inf, -np.inf, 0.0
    for part in (part for values in arrays for part in _finite_parts(values)):
        with np.errstate(over="ignore"):
            error = np.fmax(error, np.fmax.reduce(np.abs(part - part.astype(np.float32))))
        if exact and np.any(error):
            return dtype
        low, high = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))
    with np.errstate(over="ignore"):
        matters = np.isinf(error) | ((high > low) & (error > _HARMLESS_ROUNDING * (high - low)))
    return dtype if matters.any() else np.dtype(np.float32)


def whole_range(values: Array) -> tuple[int, int] | None:
    """The lowest and highest value, if all are whole numbers."""
    low, high = np.inf, -np.inf
    for part in _finite_parts(values):
        if (np.abs(part - np.round(part)) > 0).any():
            return None
        low = np.fmin(low, np.fmin.reduce(part, axis=None))
        high = np.fmax(high, np.fmax.reduce(part, axis=None))
    return (int(low), int(high)) if low <= high else None


def are_choices(low: int, high: int) -> bool:
    """Whole numbers far from 0, such as setpoints from 60 to 90, are amounts instead."""
    is_offset = min(abs(low), abs(high)) >= max(_LEAST_OFFSET, high - low) and low * high > 0
    return not is_offset and max(high, 0) - min(low, 0) < MOST_DISTINCT

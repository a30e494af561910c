"""Statistics of a field, which are gathered a chunk at a time, and of an array of numbers.

They stay finite for values up to the largest float64, which a damaged log may well hold.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from rbtool.data.steps import Array
from rbtool.data.values import BFLOAT16, dtype_name

FIRST_ROWS = 5
"""How many of the rows with a problem are kept as examples."""
MOST_DISTINCT = 10_000
_HUGE = 1e140
"""Sums of squares overflow for values beyond this, so those are counted in `_HUGE_UNIT`s."""
_HUGE_UNIT = 2.0**600
Spread: TypeAlias = dict[str, float | None]
"""The "mean", "std", "min" and "max" of some values, each None where it is not finite."""


class FieldStatistics:
    """The mean, spread and range of each dimension, over the rows that are wholly finite."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self.numeric = (dtype.kind in "biuf" or dtype == BFLOAT16) and 0 not in shape
        self.rows = 0
        self.whole = True
        """Whether every value is a whole number."""
        self.distinct: set[int] | None = set() if math.prod(shape) == 1 else None
        """The values seen, if each row is one whole number and they are few enough to list."""
        self.non_finite = 0
        self.first_non_finite: list[int] = []
        self.mean: Array = np.zeros(shape)
        self.low: Array = np.full(shape, np.inf)
        self.high: Array = np.full(shape, -np.inf)
        self._squared_deviations = np.zeros(shape)
        self._units: Array | None = None
        """The unit of each dimension's deviations, or None while no value has been huge."""

    @property
    def std(self) -> Array:
        std = np.sqrt(self._squared_deviations / max(1, self.rows - self.non_finite))
        return std if self._units is None else std * self._units

    def update(self, rows: Array) -> None:
        first_row, known = self.rows, self.rows - self.non_finite
        self.rows += len(rows)
        if not self.numeric or not len(rows):
            return
        values = as_numbers(rows).reshape(len(rows), -1)
        # NumPy reduces a long, contiguous axis many times faster than a short one.
        values = values.T.astype(np.float64, order="C" if len(rows) > values.shape[1] else "K")
        low, high = values.min(1), values.max(1)
        if not (low.min() > -_HUGE and high.max() < _HUGE):  # This also catches NaN.
            finite = np.isfinite(values).all(0)
            bad = first_row + np.flatnonzero(~finite)
            self.non_finite += len(bad)
            self.first_non_finite += bad[: FIRST_ROWS - len(self.first_non_finite)].tolist()
            values = values[:, finite]
            if not finite.any():
                return
            low, high = values.min(1), values.max(1)
            self._widen_units(_units_for(low, high).reshape(self.shape))

        if self.whole and rows.dtype.kind not in "biu":
            self.whole = all((part == np.floor(part)).all() for part in (low, values))

        if self.distinct is not None:
            self._count_distinct(self.distinct, values[0], low[0], high[0])

        if self._units is None:
            self.mean = self._add_moments(values, self.mean, known)
        else:
            values /= self._units.reshape(-1, 1)
            self.mean = self._add_moments(values, self.mean / self._units, known) * self._units
        self.low = np.minimum(self.low, low.reshape(self.shape))
        self.high = np.maximum(self.high, high.reshape(self.shape))

    def merged(self, other: "FieldStatistics") -> "FieldStatistics":
        """Return the statistics of both fields' rows, which must hold equally many values."""
        both = FieldStatistics(self.dtype, self.shape)
        both.numeric = self.numeric and other.numeric
        both.rows, both.non_finite = self.rows + other.rows, self.non_finite + other.non_finite
        if not both.numeric:
            return both
        if BFLOAT16 not in (self.dtype, other.dtype):
            both.dtype = np.result_type(self.dtype, other.dtype)
        both.whole = self.whole and other.whole
        both.distinct = self.distinct and other.distinct and self.distinct | other.distinct
        for part in (self, other):
            count, known = part.rows - part.non_finite, both.rows - both.non_finite
            both.mean = both.mean + part.mean.reshape(self.shape) * (count / max(1, known))
            both.low = np.minimum(both.low, part.low.reshape(self.shape))
            both.high = np.maximum(both.high, part.high.reshape(self.shape))
        both._widen_units(units := _units_for(both.low, both.high))
        for part in (self, other):
            std, mean = (one.reshape(self.shape) / units for one in (part.std, part.mean))
            spread = std**2 + (mean - both.mean / units) ** 2
            both._squared_deviations += spread * (part.rows - part.non_finite)
        return both

    def to_json(self) -> dict[str, Any]:
        """Return the shape and the dtype, with statistics pooled over all dimensions."""
        pooled: Spread = dict.fromkeys(("mean", "std", "min", "max"))
        if self.numeric and self.rows > self.non_finite:
            low, high = np.min(self.low), np.max(self.high)
            unit = _units_for(low, high)
            means = self.mean / unit
            std = np.sqrt(np.mean((self.std / unit) ** 2) + np.var(means))
            pooled = _spread(np.mean(means) * unit, std * unit, low, high)
        layout = {"shape": list(self.shape), "dtype": dtype_name(self.dtype)}
        return {**layout, **pooled, "non_finite_rows": self.non_finite}

    def _add_moments(self, values: Array, before: Array, known: int) -> Array:
        """Add the values' squared deviations, and return the new mean.

        This is Chan's pairwise update, which stays exact where the mean dwarfs the spread.
        """
        count, mean = values.shape[1], values.mean(1)
        values -= mean[:, None]
        shift = mean.reshape(self.shape) - before
        self._squared_deviations += np.einsum("ij,ij->i", values, values).reshape(self.shape)
        self._squared_deviations += shift**2 * (known * count / (known + count))
        return before + shift * (count / (known + count))

    def _widen_units(self, units: Array) -> None:
        old = 1.0 if self._units is None else self._units
        if (units > old).any():
            self._units = np.maximum(units, old)
            ratio = old / self._units
            self._squared_deviations = self._squared_deviations * ratio * ratio

    def _count_distinct(self, seen: set[int], values: Array, low: float, high: float) -> None:
        if not self.whole or max(high - low, len(seen)) > MOST_DISTINCT:
            self.distinct = None
        elif high - low <= 1:
            seen.update((int(low), int(high)))
        else:
            present = np.flatnonzero(np.bincount((values - low).astype(np.int64)))
            seen.update(int(low) + offset for offset in present.tolist())


def as_numbers(rows: Array) -> Array:
    """Return rows that NumPy can compute with, by widening bfloat16 to float32."""
    if rows.dtype == BFLOAT16:
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return rows


def spread(values: Array) -> Spread | None:
    """Return the mean, deviation and range of the finite values, or None if there are none."""
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    if max(-low, high) < 1e12:  # Even float32 can sum these squares.
        return _spread(values.mean(), values.std(), low, high)
    unit = _units_for(low, high)
    values = values.astype(np.float64) / unit
    return _spread(values.mean() * unit, values.std() * unit, low, high)


def histogram(values: Array, most_bins: int) -> tuple[Array, Array]:
    """Return counts and edges for the finite values. No bin splits whole numbers unevenly."""
    values = values[np.isfinite(values)].astype(np.float64)
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    if (values == np.floor(values)).all() and max(-low, high) < 1e15:
        width = (high - low) // most_bins + 1
        edges = low - 0.5 + width * np.arange((high - low) // width + 2)
    else:
        margin = 1e-3 * abs(low) + 1e-30 if high - low <= 1e-12 * abs(low) else 0
        edges = 2 * np.linspace(low / 2 - margin, high / 2 + margin, most_bins + 1)
    return np.histogram(values, edges)[0], edges


def _units_for(low: Any, high: Any) -> Array:
    return np.where((low <= -_HUGE) | (high >= _HUGE), _HUGE_UNIT, 1.0)


def _spread(mean: Any, std: Any, low: Any, high: Any) -> Spread:
    figures = {"mean": mean, "std": std, "min": low, "max": high}
    return {name: float(value) if np.isfinite(value) else None for name, value in figures.items()}

"""Putting returns on a common scale, and the intervals around a mean of few values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbtool.data.steps import Array

LEVEL = 0.95
"""The confidence level of every interval."""


def normalized(returns: Array, reference: Sequence[float]) -> Array:
    """Scale returns so that the lower reference score is 0 and the higher is 100."""
    low, high = reference
    return 100 * (returns - low) / (high - low)


def mean_interval(values: Sequence[float]) -> dict[str, Any]:
    """Return the mean, and Student's interval for it. A single value has no interval."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return {"n": count, "mean": mean, "low": None, "high": None}
    radius = float(_t_quantile(count - 1) * np.std(values, ddof=1) / np.sqrt(count))
    return {"n": count, "mean": mean, "low": mean - radius, "high": mean + radius}


def prediction_radius(values: Array) -> float:
    """Return how far from the mean of these values one more of them may fall."""
    count = len(values)
    return float(_t_quantile(count - 1) * values.std(ddof=1) * np.sqrt(1 + 1 / count))


def _t_quantile(freedom: int) -> float:
    """Return the half-width of Student's interval, in standard errors."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is cos^(freedom - 1).
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(LEVEL * mass[-1], mass, edges[1:])))

"""Putting returns on a common scale, and taking their mean over seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbtool.data.steps import Array


def normalized(returns: Array, reference: Sequence[float]) -> Array:
    """0 at the lower reference score and 100 at the higher."""
    low, high = reference
    return 100 * (returns - low) / (high - low)


def mean_interval(values: Sequence[float]) -> dict[str, Any]:
    """The mean, and Student's 95% interval for it. One value has none."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return {"n": count, "mean": mean, "low": None, "high": None}
    radius = float(t_quantile(count - 1) * np.std(values, ddof=1) / np.sqrt(count))
    return {"n": count, "mean": mean, "low": mean - radius, "high": mean + radius}


def t_quantile(freedom: int) -> float:
    """The half-width of Student's 95% interval."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is cos^(freedom - 1).
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))

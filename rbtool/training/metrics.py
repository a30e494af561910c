"""Averaging an agent's metrics between two logged rows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


class MetricMeans:
    """Sums metrics where they are, so that a GPU is waited for only when they are read."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[Any, int]] = {}
        """Each metric's sum and count."""

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, value in metrics.items():
            total, count = self.totals.get(name, (0.0, 0))
            self.totals[name] = total + value, count + 1

    def read(self) -> dict[str, float]:
        return {name: float(total) / count for name, (total, count) in self.totals.items()}

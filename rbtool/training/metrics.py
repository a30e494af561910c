"""Averaging an agent's metrics between two logged rows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Values on a GPU are added up this many at a time, since each addition is a kernel to launch.
_QUEUE_LENGTH = 256


class MetricMeans:
    """Sums metrics where they are, so that a GPU is waited for only when they are read."""

    def __init__(self, sums: Mapping[str, tuple[float, int]] | None = None) -> None:
        self._totals: dict[str, tuple[Any, int]] = dict(sums or {})
        self._queues: dict[str, list[Tensor]] = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, value in metrics.items():
            total, count = self._totals.get(name, (0.0, 0))
            if isinstance(value, Tensor) and value.is_cuda:
                queue = self._queues.setdefault(name, [])
                queue.append(value)
                if len(queue) == _QUEUE_LENGTH:
                    total = total + self._take_queue(name)
            else:
                total = total + value
            self._totals[name] = total, count + 1

    def sums(self) -> dict[str, tuple[float, int]]:
        """Each metric's sum and count."""
        for name in list(self._queues):
            total, count = self._totals[name]
            self._totals[name] = total + self._take_queue(name), count
        return {name: (float(total), count) for name, (total, count) in self._totals.items()}

    def read(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums().items()}

    def _take_queue(self, name: str) -> Tensor:
        return torch.stack(self._queues.pop(name)).sum(dtype=torch.float64)

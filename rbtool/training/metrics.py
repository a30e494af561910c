"""Averaging an agent's metrics, and writing them down."""

import csv
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor


class MetricMeans:
    """Sums metrics where they are, so that a GPU is waited for only when they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, value in metrics.items():
            self._sums[name] = self._sums.get(name, 0.0) + value
            self._counts[name] += 1

    def pop(self) -> dict[str, float]:
        means = {name: float(total) / self._counts[name] for name, total in self._sums.items()}
        self._sums, self._counts = {}, Counter()
        return means


class CsvLogger:
    """One row for each logged step. A cell is empty where that step has no such metric."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        rows: list[Mapping[str, object]] = [
            {"step": step} | {name: f"{value:.6g}" for name, value in metrics.items()}
        ]
        new_columns = [name for name in rows[0] if name not in self._columns]
        if new_columns and self._columns:
            with self.path.open(newline="") as file:
                rows = [*csv.DictReader(file), *rows]
        self._columns += new_columns
        with self.path.open("w" if new_columns else "a", newline="") as file:
            writer = csv.DictWriter(file, self._columns)
            if new_columns:
                writer.writeheader()
            writer.writerows(rows)

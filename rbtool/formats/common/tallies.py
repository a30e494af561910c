"""Counting the rows that a note is about."""

from dataclasses import dataclass, field

import numpy as np

from rbtool.data.steps import Array

_MOST_ROWS = 5


@dataclass
class RowTally:
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, flags: Array, start: int) -> None:
        """`flags` has a value for each row from `start` on."""
        rows = start + np.flatnonzero(flags)
        self.count += len(rows)
        self.first += rows[: _MOST_ROWS - len(self.first)].tolist()

    def add_row(self, row: int) -> None:
        self.count += 1
        if len(self.first) < _MOST_ROWS:
            self.first.append(row)

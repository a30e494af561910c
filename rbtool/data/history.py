"""The last few observations or actions of an episode, as one stack with the oldest first.

Before an episode has enough of them, its first observation is repeated, and its earlier actions are
unknown. A buffer or a log finds a stack's rows by following links, and an acting policy keeps the
stack as a memory. Both ways are here, so that a policy sees the same stacks wherever it runs.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rbtool.data.episodes import NO_ROW
from rbtool.data.steps import Array

Frames = TypeVar("Frames", bound=Any)
"""A NumPy array, a tensor or a TensorDict, whose first dimension is the batch."""


@dataclass(frozen=True)
class History:
    """Stacks of the last `length` frames."""

    length: int

    def rows(self, previous: Array, newest: Array) -> Array:
        """Return the rows of the stacks that end at `newest`, in the shape [batch, length].

        Args:
            previous: For each row, the one before it in its episode, or `NO_ROW`.
        """
        rows = np.empty((len(newest), self.length), np.int64)
        rows[:, -1] = newest
        for place in range(self.length - 1, 0, -1):
            earlier = previous[rows[:, place]]
            rows[:, place - 1] = np.where(earlier == NO_ROW, rows[:, place], earlier)
        return rows

    def is_padding(self, rows: Array) -> Array:
        """Return which places of the stacks from `rows` only repeat an episode's first row."""
        is_padding = np.zeros(rows.shape, bool)
        is_padding[:, :-1] = rows[:, :-1] == rows[:, 1:]
        return is_padding

    def action_rows(self, previous: Array, newest: Array, *, after: bool) -> tuple[Array, Array]:
        """Return the rows of the actions before `newest`, and which of them their episodes have.

        Args:
            after: Whether these are the actions before the successors, and so end at `newest`.
        """
        longer = History(self.length + 1)
        rows = longer.rows(previous, newest)
        places = slice(1, None) if after else slice(-1)
        return rows[:, places], ~longer.is_padding(rows)[:, places]

    def start(self, first: Frames) -> Frames:
        """Return the stacks with which episodes begin, in the shape [batch, length, ...]."""
        return first[:, None][:, [0] * self.length]

    def push(self, stacks: Frames, newest: Frames) -> Frames:
        """Return the stacks one step later, without their oldest frames and with the newest."""
        later: Frames = stacks.copy() if isinstance(stacks, np.ndarray) else stacks.clone()
        later[:, :-1] = stacks[:, 1:]
        later[:, -1] = newest
        return later

"""Finding the lowest-ranked slot. Importing this imports Numba."""

import numpy as np
from numba import njit

from rbtool.buffers.sum_tree import FANOUT, level_starts
from rbtool.data.steps import Array


class RankTree:
    """Among equal ranks the first slot counts as lowest, whatever order they were written in."""

    def __init__(self, ranks: Array, capacity: int) -> None:
        self._capacity, self._starts = capacity, level_starts(capacity)
        self._minima = np.full(self._starts[-1], np.inf)
        self.set(np.arange(len(ranks)), ranks)

    def set(self, slots: Array, ranks: Array) -> None:
        _set_all(self._minima, self._starts, slots, ranks)

    def admit(self, ranks: Array, filled: int) -> Array:
        """Give each rank in turn a free slot, or else that of a lower rank, or else -1."""
        return _admit(self._minima, self._starts, ranks, filled, self._capacity)


@njit(cache=True)
def _set(minima: Array, starts: Array, node: int, rank: float) -> None:
    minima[node] = rank
    for level in range(len(starts) - 2):
        node //= FANOUT
        first = starts[level] + node * FANOUT
        minima[starts[level + 1] + node] = minima[first : first + FANOUT].min()


@njit(cache=True)
def _set_all(minima: Array, starts: Array, slots: Array, ranks: Array) -> None:
    for position, slot in enumerate(slots):
        _set(minima, starts, slot, ranks[position])


@njit(cache=True)
def _admit(minima: Array, starts: Array, ranks: Array, filled: int, capacity: int) -> Array:
    slots = np.full(len(ranks), -1)
    for position, rank in enumerate(ranks):
        if filled < capacity:
            slot, filled = filled, filled + 1
        elif rank > minima[-1]:
            slot = 0
            for level in range(len(starts) - 3, -1, -1):
                first = starts[level] + slot * FANOUT
                slot = slot * FANOUT + int(minima[first : first + FANOUT].argmin())
        else:
            continue
        _set(minima, starts, slot, rank)
        slots[position] = slot
    return slots

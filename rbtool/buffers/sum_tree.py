"""Drawing slots in proportion to weights. Importing this imports Numba."""

import numpy as np
from numba import njit

from rbtool.data.steps import Array

FANOUT = 8  # A node's children fill one cache line.


def level_starts(capacity: int) -> Array:
    """Where each level of a tree starts in one array, leaves first, and then the array's size."""
    starts, nodes = [0], capacity
    while nodes > 1 or len(starts) == 1:
        nodes = max(1, -(-nodes // FANOUT))
        starts.append(starts[-1] + nodes * FANOUT)
    return np.array([*starts, starts[-1] + 1])


class SumTree:
    """Weights, with their total and their smallest positive value.

    A node is always summed anew from its children, never adjusted. So the total cannot drift, and
    draws depend on the weights alone, not on the updates that led to them.
    """

    def __init__(self, weights: Array, capacity: int) -> None:
        self.capacity = capacity
        self._starts = level_starts(capacity)
        room = np.zeros(self._starts[-1] + FANOUT)
        self._sums = room[-room.ctypes.data % 64 // 8 :][: self._starts[-1]]
        self._minima = np.full(self._starts[-1] - self._starts[1], np.inf)
        self.set(np.arange(len(weights)), weights)

    @property
    def weights(self) -> Array:
        return self._sums[: self.capacity]

    @property
    def total(self) -> float:
        return self._sums.item(-1)

    def set(self, slots: Array, weights: Array) -> None:
        _set(self._sums, self._minima, self._starts, slots, weights)

    def draw(self, draws: Array) -> tuple[Array, Array]:
        """A slot for each draw in [0, 1), and the smallest weight over that slot's."""
        return _draw(self._sums, self._minima[-1], self._starts, draws)


@njit(cache=True)
def _set(sums: Array, minima: Array, starts: Array, slots: Array, weights: Array) -> None:
    for position, slot in enumerate(slots):
        sums[slot] = weights[position]
    nodes = slots.copy()
    for level in range(len(starts) - 2):
        parents = (starts[level + 1] - starts[level]) // FANOUT
        if parents <= len(nodes):
            nodes = np.arange(parents)
        else:
            nodes >>= 3
        for node in nodes:
            first, total, lowest = starts[level] + node * FANOUT, 0.0, np.inf
            children = sums[first : first + FANOUT]
            for child in range(FANOUT):
                total += children[child]
            if level == 0:
                for child in range(FANOUT):
                    lowest = min(lowest, children[child] if children[child] > 0 else np.inf)
            else:
                below = minima[first - starts[1] :]
                for child in range(FANOUT):
                    lowest = min(lowest, below[child])
            sums[starts[level + 1] + node] = total
            minima[starts[level + 1] - starts[1] + node] = lowest


@njit(cache=True)
def _draw(sums: Array, lowest: float, starts: Array, draws: Array) -> tuple[Array, Array]:
    nodes, rests = np.zeros(len(draws), np.int64), draws * sums[-1]
    # Levels are the outer loop, so that the draws' cache misses overlap.
    for level in range(len(starts) - 3, -1, -1):
        for draw in range(len(draws)):
            children = sums[starts[level] + nodes[draw] * FANOUT :]
            rest, passed, chosen, before = rests[draw], 0.0, 0, 0.0
            for child in range(FANOUT):
                # Only a positive weight is chosen, wherever rounding has put the draw.
                reached = (passed <= rest) & (children[child] > 0)
                chosen = child if reached else chosen
                before = passed if reached else before
                passed += children[child]
            nodes[draw], rests[draw] = nodes[draw] * FANOUT + chosen, rest - before
    for draw in range(len(draws)):
        rests[draw] = lowest / sums[nodes[draw]]
    return nodes, rests

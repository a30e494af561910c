"""Drawing slots in proportion to weights. Importing this imports Numba."""

import numpy as np
from numba import njit

from rbtool.data.limits import require_slots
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
        require_slots(capacity, 11)  # A weight, and its share of the sums and the minima.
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

    @property
    def lowest(self) -> float:
        """The smallest weight above 0, or infinity."""
        return self._minima.item(-1)

    def set(self, slots: Array, weights: Array) -> None:
        _set(self._sums, self._minima, self._starts, slots, weights)

    def check(self, slots: Array, filled: int, priorities: Array, limit: float) -> float:
        """The highest priority, or -1 if a slot is not filled or a priority is out of range."""
        return _check(slots, filled, priorities, limit)

    def draw(self, draws: Array) -> tuple[Array, Array]:
        """A slot for each draw in [0, 1), and the smallest weight over that slot's."""
        return _draw(self._sums, self._minima[-1], self._starts, draws)


@njit(cache=True)
def _check(slots: Array, filled: int, priorities: Array, limit: float) -> float:
    highest = -1.0
    for position, slot in enumerate(slots):
        if not (0 <= slot < filled and 0 <= priorities[position] <= limit):
            return -1.0
        highest = max(highest, priorities[position])
    return highest


# The kernels index by unsigned numbers, which spares Numba a check for negative ones at each read.


@njit(cache=True)
def _set(sums: Array, minima: Array, starts: Array, slots: Array, weights: Array) -> None:
    for position, slot in enumerate(slots):
        sums[slot] = weights[position]
    nodes, leaves = slots.copy(), starts[1]
    for level in range(len(starts) - 2):
        start, above = starts[level], starts[level + 1]
        if (above - start) // FANOUT <= len(nodes):
            nodes = np.arange((above - start) // FANOUT)
        else:
            nodes >>= 3
        for node in nodes:
            first, total, lowest = start + node * FANOUT, 0.0, np.inf
            if level == 0:
                for child in range(FANOUT):
                    weight = sums[np.uint64(first + child)]
                    total += weight
                    weight = weight if weight > 0 else np.inf
                    lowest = weight if weight < lowest else lowest
            else:
                for child in range(FANOUT):
                    total += sums[np.uint64(first + child)]
                    weight = minima[np.uint64(first - leaves + child)]
                    lowest = weight if weight < lowest else lowest
            sums[np.uint64(above + node)] = total
            minima[np.uint64(above - leaves + node)] = lowest


@njit(cache=True)
def _draw(sums: Array, lowest: float, starts: Array, draws: Array) -> tuple[Array, Array]:
    nodes, rests = np.zeros(len(draws), np.int64), draws * sums[-1]
    before = np.zeros(FANOUT)
    # Levels are the outer loop, so that the draws' cache misses overlap.
    for level in range(len(starts) - 3, -1, -1):
        start = starts[level]
        for draw in range(len(draws)):
            first, rest, passed, chosen = start + nodes[draw] * FANOUT, rests[draw], 0.0, 0
            for child in range(1, FANOUT):
                passed += sums[np.uint64(first + child - 1)]
                before[child] = passed
                chosen += passed <= rest
            # Only a positive weight is chosen, wherever rounding has put the draw.
            while not sums[np.uint64(first + chosen)] > 0 and chosen:
                chosen -= 1
            nodes[draw], rests[draw] = first - start + chosen, rest - before[np.uint64(chosen)]
    for draw in range(len(draws)):
        rests[draw] = lowest / sums[nodes[draw]]
    return nodes, rests

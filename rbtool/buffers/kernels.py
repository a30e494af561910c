"""The data structures of samplers and writers whose loops NumPy cannot vectorise.

`SumTree` draws by weight, `RankTree` finds the lowest rank, and `SliceStarts` knows where a slice
fits. Each is followed by its Numba kernels. Importing Numba is slow, so import this module only
inside the function that first needs it.
"""

import numpy as np
from numba import njit

from rbtool.data.episode_index import EpisodeIndex
from rbtool.data.episodes import NO_ROW
from rbtool.data.limits import grown, require_slots
from rbtool.data.steps import Array

_FANOUT = 8  # A node's children fill one cache line.


class SumTree:
    """A weight for each slot, from which slots are drawn in proportion.

    A node is always summed anew from its children, never adjusted. So the total cannot drift, and
    draws depend on the weights alone, not on the updates that led to them.
    """

    def __init__(self, weights: Array, capacity: int) -> None:
        require_slots(capacity, 11)  # A weight, and its share of the sums and the minima.
        self.capacity = capacity
        self._starts = _level_starts(capacity)
        room = np.zeros(self._starts[-1] + _FANOUT)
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
        _set_weights(self._sums, self._minima, self._starts, slots, weights)

    def highest_if_valid(self, slots: Array, filled: int, priorities: Array, limit: float) -> float:
        """Return the highest priority, or -1 if a slot is unfilled or a priority out of range."""
        return _highest_if_valid(slots, filled, priorities, limit)

    def draw(self, draws: Array) -> tuple[Array, Array]:
        """Return a slot for each draw in [0, 1), and the smallest weight divided by its own."""
        return _draw(self._sums, self._minima[-1], self._starts, draws)


@njit(cache=True)
def _highest_if_valid(slots: Array, filled: int, priorities: Array, limit: float) -> float:
    highest = -1.0
    for position, slot in enumerate(slots):
        if not (0 <= slot < filled and 0 <= priorities[position] <= limit):
            return -1.0
        highest = max(highest, priorities[position])
    return highest


# Indexing by unsigned numbers spares Numba a check for negative ones at each read.


@njit(cache=True)
def _set_weights(sums: Array, minima: Array, starts: Array, slots: Array, weights: Array) -> None:
    for position, slot in enumerate(slots):
        sums[slot] = weights[position]
    nodes, leaves = slots.copy(), starts[1]
    for level in range(len(starts) - 2):
        start, above = starts[level], starts[level + 1]
        if (above - start) // _FANOUT <= len(nodes):
            nodes = np.arange((above - start) // _FANOUT)
        else:
            nodes >>= 3  # Divides by the fanout.
        for node in nodes:
            first, total, lowest = start + node * _FANOUT, 0.0, np.inf
            if level == 0:
                for child in range(_FANOUT):
                    weight = sums[np.uint64(first + child)]
                    total += weight
                    weight = weight if weight > 0 else np.inf
                    lowest = weight if weight < lowest else lowest
            else:
                for child in range(_FANOUT):
                    total += sums[np.uint64(first + child)]
                    weight = minima[np.uint64(first - leaves + child)]
                    lowest = weight if weight < lowest else lowest
            sums[np.uint64(above + node)] = total
            minima[np.uint64(above - leaves + node)] = lowest


@njit(cache=True)
def _draw(sums: Array, lowest: float, starts: Array, draws: Array) -> tuple[Array, Array]:
    nodes, rests = np.zeros(len(draws), np.int64), draws * sums[-1]
    before = np.zeros(_FANOUT)
    # Levels are the outer loop, so that the draws' cache misses overlap.
    for level in range(len(starts) - 3, -1, -1):
        start = starts[level]
        for draw in range(len(draws)):
            first, rest, passed, chosen = start + nodes[draw] * _FANOUT, rests[draw], 0.0, 0
            for child in range(1, _FANOUT):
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


class RankTree:
    """A rank for each slot, with quick access to the lowest. Of equals, that is the first slot."""

    def __init__(self, ranks: Array, capacity: int) -> None:
        self._capacity, self._starts = capacity, _level_starts(capacity)
        self._minima = np.full(self._starts[-1], np.inf)
        self.set(np.arange(len(ranks)), ranks)

    def set(self, slots: Array, ranks: Array) -> None:
        _set_ranks(self._minima, self._starts, slots, ranks)

    def admit(self, ranks: Array, filled: int) -> Array:
        """Return a slot for each rank in turn: a free one, that of a lower rank, or else -1."""
        return _admit(self._minima, self._starts, ranks, filled, self._capacity)


@njit(cache=True)
def _set_rank(minima: Array, starts: Array, node: int, rank: float) -> None:
    minima[node] = rank
    for level in range(len(starts) - 2):
        node //= _FANOUT
        first = starts[level] + node * _FANOUT
        minima[starts[level + 1] + node] = minima[first : first + _FANOUT].min()


@njit(cache=True)
def _set_ranks(minima: Array, starts: Array, slots: Array, ranks: Array) -> None:
    for position, slot in enumerate(slots):
        _set_rank(minima, starts, slot, ranks[position])


@njit(cache=True)
def _admit(minima: Array, starts: Array, ranks: Array, filled: int, capacity: int) -> Array:
    slots = np.full(len(ranks), -1)
    for position, rank in enumerate(ranks):
        if filled < capacity:
            slot, filled = filled, filled + 1
        elif rank > minima[-1]:
            slot = 0
            for level in range(len(starts) - 3, -1, -1):
                first = starts[level] + slot * _FANOUT
                slot = slot * _FANOUT + int(minima[first : first + _FANOUT].argmin())
        else:
            continue
        _set_rank(minima, starts, slot, rank)
        slots[position] = slot
    return slots


class SliceStarts:
    """Flags the rows at which a slice of `length` steps may start.

    Those are the rows that `length` - 1 more follow in their episode. Unless `strict`, the first
    row of a shorter episode counts too.
    """

    def __init__(self, episodes: EpisodeIndex, filled: int, length: int, strict: bool) -> None:
        self.episodes, self.length, self.strict = episodes, length, strict
        self.allowed: Array = np.zeros(len(episodes.following), bool)
        self._mark(np.arange(filled), np.zeros(0, np.int64))

    def update(self, written: Array) -> Array:
        """Follow the index's latest append, and return the slots whose flags may have changed."""
        size = len(self.episodes.following)
        self.allowed = grown(self.allowed, size, size)
        return self._mark(written, self.episodes.orphans)

    def _mark(self, written: Array, orphans: Array) -> Array:
        links = self.episodes.following, self.episodes.previous
        return _mark_starts(self.allowed, *links, written, orphans, self.length, self.strict)


@njit(cache=True)
def _mark_starts(
    allowed: Array,
    following: Array,
    previous: Array,
    written: Array,
    orphans: Array,
    length: int,
    strict: bool,
) -> Array:
    # A new row adds at most one start, and one more where its episode has just lost its head.
    changed, count = np.empty(2 * (len(written) + len(orphans)), np.int64), len(written)
    changed[:count] = written
    for slot in written:
        allowed[slot] = False
    for slot in written:
        if following[slot] != NO_ROW:
            continue
        # Walk back from the episode's newest row to the starts that were already known.
        rows_on = 1
        while slot != NO_ROW and not allowed[slot]:
            if rows_on >= length or (not strict and previous[slot] == NO_ROW):
                allowed[slot] = True
                changed[count] = slot
                count += 1
            slot, rows_on = previous[slot], rows_on + 1
    if not strict:
        for slot in orphans:
            allowed[slot] = True
            changed[count] = slot
            count += 1
    return changed[:count]


def _level_starts(capacity: int) -> Array:
    """Return where each level of a tree starts in one array, leaves first, and then its size."""
    starts, nodes = [0], capacity
    while nodes > 1 or len(starts) == 1:
        nodes = max(1, -(-nodes // _FANOUT))
        starts.append(starts[-1] + nodes * _FANOUT)
    return np.array([*starts, starts[-1] + 1])

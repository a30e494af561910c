"""The episode index, which links each slot of a buffer to its neighbours in its episode.

The methods of `EpisodeIndex` call the Numba kernels below it. Importing Numba is slow, so import
this module only when an index is first needed.
"""

import numpy as np
from numba import njit

from rbtool.data.episodes import NO_ROW, EpisodeTracker
from rbtool.data.limits import grown, require_slots
from rbtool.data.steps import Array

_HEADER, _FULL = 2, -1


class EpisodeIndex:
    """Links between the slots of a ring, in which row number n is in slot n % max_size.

    It is never saved: the same rows in the same slots always give the same links.
    """

    def __init__(self, max_size: int | None, first_row: int) -> None:
        self.max_size = max_size
        dtype = np.int32 if max_size and max_size < 2**31 else np.int64
        require_slots(max_size or 0, 2 * dtype().itemsize)
        self.following: Array = np.full(max_size or 0, NO_ROW, dtype)
        self.previous: Array = np.full(max_size or 0, NO_ROW, dtype)
        self.orphans: Array = np.zeros(0, np.int64)
        """The slots whose predecessors the last append wrote over."""
        self._first_row, self._tracker = first_row, EpisodeTracker(first_row)
        self._lists: _EpisodeLists | None = None

    def append(self, ids: Array | None, ends: Array) -> None:
        """Link the next rows, which take the slots of the oldest. They must fit in the ring."""
        first = self._tracker.next_row
        pieces = self._tracker.split(ids, ends)
        size = self.max_size or self._tracker.next_row
        self.following = grown(self.following, size, self.max_size, NO_ROW)
        self.previous = grown(self.previous, size, self.max_size, NO_ROW)
        self.orphans = _link(
            self.following, self.previous, size, first, pieces.rows, pieces.starts, pieces.follows
        )
        self._tracker.forget_before(self._tracker.next_row - size)
        if self._lists and not self._lists.add(self.previous, self._slots_from(first)):
            self._lists = self._new_lists()

    def forward(self, slots: Array, length: int) -> tuple[Array, Array]:
        """Return a window of `length` slots from each slot on, and how many of those rows exist.

        Past its episode's last row, a window repeats that row.
        """
        return _walk(self.following, slots, length)

    def count_back(self, slots: Array, most: int) -> Array:
        """Count the rows that each slot's episode has up to that slot, but no more than `most`."""
        return _count(self.previous, slots, most)

    def last_rows(self, filled: int) -> Array:
        """Return the newest slot of each episode. This reads the whole index."""
        return np.flatnonzero(self.following[:filled] == NO_ROW)

    def random_starts(self, slots: Array, length: int, draws: Array) -> tuple[Array, Array]:
        """Pick a start for a slice in each slot's episode, by that slot's draw from [0, 1).

        Returns the starts, and how many rows each episode has.
        """
        return _random_starts(self.following, self.previous, slots, length, draws)

    def random_later(self, slots: Array, draws: Array) -> Array:
        """Pick one of the rows from each slot to its episode's newest, by a draw from [0, 1)."""
        lists = self._lists = self._lists or self._new_lists()
        return _random_later(lists.cells, lists.places, slots, draws)

    def _slots_from(self, first: int) -> Array:
        rows = np.arange(first, self._tracker.next_row)
        return rows % self.max_size if self.max_size else rows

    def _new_lists(self) -> "_EpisodeLists":
        oldest = self._tracker.next_row - (self.max_size or self._tracker.next_row)
        slots = self._slots_from(max(oldest, self._first_row))
        return _EpisodeLists(self.previous, slots[self.following[slots] == NO_ROW], len(slots))


class _EpisodeLists:
    """Each episode's slots side by side, so that any of its later rows is found without a walk.

    All the lists are in `cells`. Each begins with the cell after its last slot, and the cell at
    which its room ends. A list that is full moves on to twice the room. When the cells run out,
    the lists are made anew, which comes to a few steps for each row that was written meanwhile.
    """

    def __init__(self, previous: Array, newest: Array, filled: int) -> None:
        size = 4 * filled + _HEADER * len(newest)
        dtype = np.int32 if max(size, len(previous)) < 2**31 else np.int64
        require_slots(size + 2 * len(previous), dtype().itemsize)
        self.cells: Array = np.zeros(size, dtype)
        self.places: Array = np.zeros((len(previous), 2), dtype)
        """For each slot, the cell at which its episode's list begins, and its own cell."""
        self._used = _move(self.cells, 0, self.places, previous, newest, 1)

    def add(self, previous: Array, slots: Array) -> bool:
        """Add the rows that were just linked, oldest first. Return False if there is no room."""
        if len(previous) > len(self.places):
            return False
        self._used = _add(self.cells, self._used, self.places, previous, slots)
        return self._used != _FULL


@njit(cache=True)
def _link(
    following: Array,
    previous: Array,
    size: int,
    first: int,
    rows: Array,
    starts: Array,
    follows: Array,
) -> Array:
    """Link the rows of some `Pieces`, and return the slots that lost their predecessors."""
    count = len(rows)
    orphans, found = np.empty(count, np.int64), 0
    for row in range(first, first + count):
        follower = following[row % size]
        if follower != NO_ROW and (follower - first) % size >= count:
            previous[follower] = NO_ROW
            orphans[found] = follower
            found += 1
    for piece in range(len(starts)):
        is_live = follows[piece] >= max(0, first + count - size)
        before = follows[piece] % size if is_live else NO_ROW
        stop = starts[piece + 1] if piece + 1 < len(starts) else count
        for position in range(starts[piece], stop):
            slot = (first + rows[position]) % size
            previous[slot], following[slot] = before, NO_ROW
            if before != NO_ROW:
                following[before] = slot
            before = slot
    return orphans[:found]


@njit(cache=True)
def _walk(links: Array, slots: Array, length: int) -> tuple[Array, Array]:
    windows, lengths = np.empty((len(slots), length), np.int64), np.ones(len(slots), np.int64)
    windows[:, 0] = slots
    # Time is the outer loop, so that the windows' cache misses overlap.
    for step in range(1, length):
        for window in range(len(slots)):
            slot = windows[window, step - 1]
            if links[slot] != NO_ROW:
                slot = links[slot]
                lengths[window] += 1
            windows[window, step] = slot
    return windows, lengths


@njit(cache=True)
def _count(links: Array, slots: Array, most: int) -> Array:
    counts = np.ones_like(slots)
    for position, slot in enumerate(slots):
        while counts[position] < most and links[slot] != NO_ROW:
            slot = links[slot]
            counts[position] += 1
    return counts


@njit(cache=True)
def _random_starts(
    following: Array, previous: Array, slots: Array, length: int, draws: Array
) -> tuple[Array, Array]:
    starts, counts = np.empty_like(slots), np.ones_like(slots)
    for episode, slot in enumerate(slots):
        while following[slot] != NO_ROW:
            slot = following[slot]
        while previous[slot] != NO_ROW:
            slot = previous[slot]
            counts[episode] += 1
        for _ in range(int(draws[episode] * (counts[episode] - length + 1))):
            slot = following[slot]
        starts[episode] = slot
    return starts, counts


@njit(cache=True)
def _move(
    cells: Array, used: int, places: Array, previous: Array, slots: Array, growth: int
) -> int:
    """Give the episodes that end at `slots` new lists, `growth` times as long as they now need.

    Returns how many cells are then used, or `_FULL`.
    """
    for slot in slots:
        count, earlier = 0, slot
        while earlier != NO_ROW:
            count, earlier = count + 1, previous[earlier]
        start, first, used = used, used + _HEADER, used + _HEADER + growth * count
        if used > len(cells):
            return _FULL
        cells[start], cells[start + 1] = first + count, used
        for cell in range(first + count - 1, first - 1, -1):
            cells[cell], places[slot, 0], places[slot, 1] = slot, start, cell
            slot = previous[slot]
    return used


@njit(cache=True)
def _add(cells: Array, used: int, places: Array, previous: Array, slots: Array) -> int:
    """Add new rows to their episodes' lists. Return how many cells are then used, or `_FULL`."""
    for position, slot in enumerate(slots):
        start = places[previous[slot], 0]
        if previous[slot] != NO_ROW and cells[start] < cells[start + 1]:
            cell = cells[start]
            cells[cell], cells[start], places[slot, 0], places[slot, 1] = (
                slot,
                cell + 1,
                start,
                cell,
            )
        else:
            used = _move(cells, used, places, previous, slots[position : position + 1], 2)
            if used == _FULL:
                break
    return used


@njit(cache=True)
def _random_later(cells: Array, places: Array, slots: Array, draws: Array) -> Array:
    later = np.empty_like(slots)
    for row, slot in enumerate(slots):
        cell = places[slot, 1]
        count = cells[places[slot, 0]] - cell
        later[row] = cells[cell + min(count - 1, int(draws[row] * count))]
    return later

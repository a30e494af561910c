"""The episode index, which links each slot of a buffer to its neighbours in its episode.

The methods of `EpisodeIndex` call the Numba kernels below it. Importing Numba is slow, so import
this module only when an index is first needed.
"""

import numpy as np
from numba import njit

from rbtool.data.episodes import NO_ROW, EpisodeTracker
from rbtool.data.limits import grown, require_slots
from rbtool.data.steps import Array

_PLACE = np.dtype([(name, np.int32) for name in ("episode", "step", "skip_to", "skip")])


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
        self._places: _Places | None = None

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
        if self._places is not None:
            self._places.add(self.previous, self._slots_from(first))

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
        if self._places is None:
            oldest = self._tracker.next_row - (self.max_size or self._tracker.next_row)
            self._places = _Places()
            self._places.add(self.previous, self._slots_from(max(oldest, self._first_row)))
        places = self._places
        return _random_later(places.by_slot, places.newest, self.previous, slots, draws)

    def _slots_from(self, first: int) -> Array:
        rows = np.arange(first, self._tracker.next_row)
        return rows % self.max_size if self.max_size else rows


class _Places:
    """Each row's episode and its step in it, by which any later row is found without a walk.

    A row also links to one that is `skip` steps earlier. Two equal skips in a row join into one, so
    that they lead from an episode's newest row to any other in about log(length) moves.
    """

    def __init__(self) -> None:
        self.by_slot: Array = np.zeros(0, _PLACE)
        self.newest: Array = np.zeros(0, np.int32)
        """Each episode's newest slot. The entry of an unused number holds the next unused one."""
        self._unused = 0

    def add(self, previous: Array, slots: Array) -> None:
        """Follow the rows that were just linked in these slots, oldest first."""
        size, known = len(previous), len(self.newest)
        if size > known:
            self.by_slot = grown(self.by_slot, size, size, NO_ROW)
            self.newest = np.append(self.newest, np.arange(known + 1, size + 1, dtype=np.int32))
        self._unused = _place(self.by_slot, self.newest, self._unused, previous, slots)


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
def _place(places: Array, newest: Array, unused: int, previous: Array, slots: Array) -> int:
    """Give new rows their places, and return the first episode number that is then unused."""
    for slot in slots:
        episode = places[slot].episode
        if episode != NO_ROW and newest[episode] == slot:  # Its last row has been written over.
            newest[episode], unused = unused, episode
    for slot in slots:
        place = places[slot]
        if previous[slot] == NO_ROW:
            place.episode, place.step, place.skip_to, place.skip = unused, 0, slot, 0
            unused = newest[unused]
        else:
            before = places[previous[slot]]
            further = places[before.skip_to]  # It may have been written over.
            is_kept = (further.episode, further.step + before.skip) == (before.episode, before.step)
            if is_kept and before.skip == further.skip:
                place.skip_to, place.skip = further.skip_to, 2 * before.skip + 1
            else:
                place.skip_to, place.skip = previous[slot], 1
            place.episode, place.step = before.episode, before.step + 1
        newest[place.episode] = slot
    return unused


@njit(cache=True)
def _random_later(
    places: Array, newest: Array, previous: Array, slots: Array, draws: Array
) -> Array:
    # Each loop reads one thing for all the rows, so that their cache misses overlap.
    count, size = len(slots), len(places)
    ends, later, steps = np.empty_like(slots), np.empty_like(slots), np.empty_like(slots)
    for row in range(count):
        ends[row] = newest[places[slots[row]].episode]
    for row in range(count):
        slot, step = slots[row], places[slots[row]].step
        left = places[ends[row]].step - step
        ahead = min(left, int(draws[row] * (left + 1)))
        # Most episodes lie at even distances, alone or among environments that step together.
        distance = ends[row] - slot + (size if ends[row] < slot else 0)
        guess = slot + ahead * (distance // max(1, left))
        later[row], steps[row] = guess - (size if guess >= size else 0), step + ahead
    for row in range(count):
        guessed = places[later[row]]
        if guessed.step != steps[row] or guessed.episode != places[ends[row]].episode:
            later[row] = ends[row]
            while places[later[row]].step > steps[row]:
                place = places[later[row]]
                fits = place.step - place.skip >= steps[row]
                later[row] = place.skip_to if fits else previous[later[row]]
    return later

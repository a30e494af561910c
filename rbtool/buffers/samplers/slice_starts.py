"""Which rows a slice can start at. Importing this imports Numba."""

import numpy as np
from numba import njit

from rbtool.data.episode_index import EpisodeIndex
from rbtool.data.episodes import NO_ROW
from rbtool.data.limits import grown
from rbtool.data.steps import Array


class SliceStarts:
    """Rows with `length` - 1 successors, and unless `strict` the first row of any episode."""

    def __init__(self, episodes: EpisodeIndex, filled: int, length: int, strict: bool) -> None:
        self.episodes, self.length, self.strict = episodes, length, strict
        self.allowed: Array = np.zeros(len(episodes.following), bool)
        self._mark(np.arange(filled), np.zeros(0, np.int64))

    def update(self, written: Array) -> Array:
        """Follow the index's last append. Returns the slots that may have changed."""
        size = len(self.episodes.following)
        self.allowed = grown(self.allowed, size, size)
        return self._mark(written, self.episodes.orphans)

    def _mark(self, written: Array, orphans: Array) -> Array:
        links = self.episodes.following, self.episodes.previous
        return _mark(self.allowed, *links, written, orphans, self.length, self.strict)


@njit(cache=True)
def _mark(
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
        # From the episode's newest row, back to the starts that were already known.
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

"""Numbering and counting the episodes of a rollout.

`EpisodeNumbering` gives a rollout's steps their ids. A worker's ids are its own, so `IdExchange`
turns them into ids that are unique in the collector, or in its buffer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rbtool.data.steps import DONE, Array, Steps, count_rows

Reserve = Callable[[int], int]
"""Reserves a number of consecutive episode ids, and returns the first."""


class IdCounter:
    """Hands out episode ids from 0 on, for steps that go to no buffer."""

    def __init__(self) -> None:
        self.next = 0

    def __call__(self, count: int) -> int:
        self.next += count
        return self.next - count


class EpisodeNumbering:
    """Follows the environments' episodes from block to block. Ids rise in the order of the rows."""

    def __init__(self, idles_after_end: bool, reserve: Reserve) -> None:
        self._idles_after_end, self._reserve = idles_after_end, reserve
        self.begin(0)

    def begin(self, width: int) -> None:
        self.current = np.full(width, -1)
        """Each environment's id at its latest step."""
        self._starts, self.idle = np.ones(width, bool), np.zeros(width, bool)

    def restart(self, mask: Array) -> Array:
        """Note that these environments were reset early, and return the ids that they had."""
        if self._idles_after_end:
            self.idle = self.idle | mask
        else:
            self._starts = self._starts | mask
        return self.current[mask]

    def number(self, ended: Array) -> tuple[Array, Array | None]:
        """Number a block, from its end flags in the shape [time, environment].

        Returns the flat ids, and the rows that are not idle steps, or None if that is all.
        """
        kept = None
        if self._idles_after_end:
            # The idle step counts as the end, so that the next episode starts after it.
            ended, self.idle = _delayed(ended, self.idle)
            kept = np.flatnonzero(~ended) if ended.any() else None
        starts, self._starts = _delayed(ended, self._starts)
        ids = np.zeros(starts.shape, np.int64)
        ids[0] = self.current
        count = int(np.count_nonzero(starts))
        if count:
            ids[starts] = self._reserve(count) + np.arange(count)
        # Later episodes have higher ids, so this carries each id on to its episode's end.
        np.maximum.accumulate(ids, axis=0, out=ids)
        self.current = ids[-1].copy()
        return ids.ravel(), kept


class IdExchange:
    """Turns one worker's own ids, which count up from 0, into ids that are unique overall."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve, self._unseen = reserve, 0
        self._theirs = self._ours = np.zeros(0, np.int64)

    def exchange(self, ids: Array, still_open: Array) -> Array:
        """Return our ids for the worker's. `still_open` lists, sorted, those it may send again."""
        first_new = self._unseen
        self._unseen = max(first_new, int(ids.max(initial=-1)) + 1)
        offset = self._reserve(self._unseen - first_new) - first_new

        def ours(theirs: Array) -> Array:
            result, old = theirs + offset, theirs < first_new
            result[old] = self._ours[np.searchsorted(self._theirs, theirs[old])]
            return result

        # Only the open episodes are remembered, so that the table stays small.
        kept = still_open[(still_open >= 0) & (still_open < self._unseen)]
        exchanged, self._ours, self._theirs = ours(ids), ours(kept), kept
        return exchanged


@dataclass(frozen=True, order=True)
class StepTally:
    """A count of steps, and of the episodes that end among them."""

    steps: int = 0
    episodes: int = 0

    @classmethod
    def of(cls, steps: Steps) -> Self:
        return cls(count_rows(steps), int(np.count_nonzero(steps.get(DONE, ()))))

    def __add__(self, other: "StepTally") -> "StepTally":
        return StepTally(self.steps + other.steps, self.episodes + other.episodes)

    def __sub__(self, other: "StepTally") -> "StepTally":
        return StepTally(self.steps - other.steps, self.episodes - other.episodes)


def _delayed(flags: Array, before: Array) -> tuple[Array, Array]:
    """Return the flags one step later, and the last ones, which wait for the next block."""
    return np.concatenate([before[None], flags[:-1]]), flags[-1].copy()

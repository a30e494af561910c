"""Each episode's length, return and ending, gathered a chunk at a time."""

from typing import NamedTuple

import numpy as np

from rbtool.data.episodes import EpisodeTracker, end_flags
from rbtool.data.statistics import Spread, as_numbers, spread
from rbtool.data.steps import EPISODE_ID, REWARD, TERMINATED, Array, Key, Steps, count_rows


class Episodes(NamedTuple):
    """One entry per episode."""

    lengths: Array
    returns: Array
    """NaN where the data has no rewards."""
    finished: Array
    terminated: Array

    def finished_returns(self) -> Spread | None:
        return spread(self.returns[self.finished])


class EpisodeTally:
    def __init__(self) -> None:
        self._tracker = EpisodeTracker()
        self._pieces: list[tuple[Array, ...]] = []

    def update(self, steps: Steps) -> None:
        count = count_rows(steps)
        ids, ends = one_per_row(steps, EPISODE_ID), end_flags(steps)
        if not count or (ids is None and ends is None):
            return
        ends = np.zeros(count, bool) if ends is None else ends
        rewards, terminated = one_per_row(steps, REWARD), one_per_row(steps, TERMINATED)
        rewards = np.full(count, np.nan) if rewards is None else as_numbers(rewards)
        terminated = np.zeros(count, bool) if terminated is None else terminated != 0

        pieces = self._tracker.split(ids, ends)
        lengths, last = np.diff(pieces.starts, append=count), pieces.last_rows
        with np.errstate(invalid="ignore"):
            returns = np.add.reduceat(rewards[pieces.rows], pieces.starts, dtype=np.float64)
        self._pieces.append((pieces.episodes, lengths, returns, ends[last], terminated[last]))

    def episodes(self) -> Episodes:
        if not self._pieces:
            return Episodes(np.zeros(0), np.zeros(0), np.zeros(0, bool), np.zeros(0, bool))
        numbers, *columns = (np.concatenate(column) for column in zip(*self._pieces, strict=True))
        lengths, returns, finished, terminated = (np.bincount(numbers, sums) for sums in columns)
        return Episodes(lengths, returns, finished > 0, terminated > 0)


def one_per_row(steps: Steps, key: Key) -> Array | None:
    """A field as a flat array, if it is there with a single value in each row."""
    rows = steps.get(key)
    return None if rows is None or rows.size != len(rows) else rows.reshape(-1)

"""Discounted returns-to-go. Importing this imports Numba, so do it at first need."""

import numpy as np
from numba import njit

from rbtool.buffers.storages.base import Storage
from rbtool.data.growth import grown
from rbtool.data.steps import END_KEYS, REWARD, TERMINATED, Array


class ReturnsToGo:
    """Each slot's return to its episode's end, kept up to date as rows are appended.

    Q has no horizon, so an episode that does not terminate repeats its last reward for ever.

    Args:
        is_growing: Whether open episodes will go on. Until they end, their returns are -inf.
    """

    def __init__(self, storage: Storage, gamma: float, is_growing: bool) -> None:
        self._storage, self._gamma, self._is_growing = storage, gamma, is_growing
        self._rewards: Array = np.zeros(0, np.float32)
        self._returns, self._horizons = self._rewards.copy(), self._rewards.copy()
        self._seen = (-1, 0)  # The ring's revision, and how many rows had been appended.

    def at(self, slots: Array) -> tuple[Array, Array]:
        """The returns, and what they would be if every reward were 1."""
        ring = self._storage.ring
        if self._seen != (ring.revision, ring.appended):
            unseen = (
                ring.appended - self._seen[1] if self._seen[0] == ring.revision else ring.length
            )
            self._add(ring.slots_by_age(max(0, ring.length - unseen)))
            self._seen = ring.revision, ring.appended
        return self._returns[slots], self._horizons[slots]

    def _add(self, slots: Array) -> None:
        storage, index = self._storage, self._storage.episodes.index()
        self._rewards, self._returns, self._horizons = (
            grown(column, len(storage), storage.max_size)
            for column in (self._rewards, self._returns, self._horizons)
        )
        self._rewards[slots] = np.ravel(storage.field(REWARD, slots))  # type: ignore[arg-type]
        self._returns[slots], self._horizons[slots] = -np.inf, 0
        if self._is_growing:
            flags = [one for key in END_KEYS if (one := storage.field(key, slots)) is not None]
            ends = slots[np.any([one.ravel() for one in flags], axis=0)]
        else:
            ends = index.last_rows(len(storage))
        terminal = np.ravel(storage.field(TERMINATED, ends)) != 0  # type: ignore[arg-type]
        columns = self._rewards, self._returns, self._horizons
        _walk_back(index.previous, ends, terminal, float(self._gamma), *columns)


@njit(cache=True)
def _walk_back(
    previous: Array,
    ends: Array,
    terminal: Array,
    gamma: float,
    rewards: Array,
    returns: Array,
    horizons: Array,
) -> None:
    for number, slot in enumerate(ends):
        horizon = 0.0 if terminal[number] else 1 / (1 - gamma)
        earned = rewards[slot] * horizon
        while slot >= 0:
            earned, horizon = rewards[slot] + gamma * earned, 1 + gamma * horizon
            returns[slot], horizons[slot] = earned, horizon
            slot = previous[slot]

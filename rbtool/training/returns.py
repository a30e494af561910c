"""Returns-to-go, found by following a storage's episode index.

Importing Numba is slow, so import this module only when an agent needs the returns.
"""

import numpy as np
from numba import njit

from rbtool.buffers.storages.base import Storage
from rbtool.data.episodes import NO_ROW, end_flags
from rbtool.data.limits import grown
from rbtool.data.steps import END_KEYS, REWARD, TERMINATED, Array


class ReturnsToGo:
    """Each slot's return to its episode's end, kept up to date as rows are appended.

    Q has no horizon, so an episode that was cut off must be continued. The returns serve as a
    floor, so it goes on at the lowest of three rates: its last reward, its own mean reward and the
    data's. A gain lasts only as long as the data's episodes do before they terminate.

    With a gamma of 1, a return is the plain sum of the rewards that its episode has so far.

    Args:
        is_growing: Whether open episodes will go on. Until they end, their discounted returns
            are -inf.
    """

    def __init__(self, storage: Storage, gamma: float, is_growing: bool) -> None:
        self._storage, self._gamma, self._is_growing = storage, gamma, is_growing
        self._rewards: Array = np.zeros(0)
        self._returns, self._horizons = self._rewards.copy(), self._rewards.copy()
        self._seen = (-1, 0)  # The ring's revision, and how many rows had been appended.
        self._totals = np.zeros(3)  # Of the rows seen: their count, rewards and terminal steps.

    def at(self, slots: Array) -> tuple[Array, Array]:
        """Return the slots' returns, and what those would be if every reward were 1."""
        ring = self._storage.ring
        if self._seen != (ring.revision, ring.appended):
            unseen = ring.appended - self._seen[1]
            if self._seen[0] != ring.revision:
                unseen, self._totals = ring.length, np.zeros(3)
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
        if self._gamma == 1:
            ends = slots[index.following[slots] == NO_ROW]
        elif self._is_growing:
            flags = {key: one for key in END_KEYS if (one := storage.field(key, slots)) is not None}
            ends = slots[end_flags(flags)]
        else:
            ends = index.last_rows(len(storage))
        terminal = np.ravel(storage.field(TERMINATED, ends)) != 0  # type: ignore[arg-type]
        self._totals += len(slots), self._rewards[slots].sum(dtype=np.float64), terminal.sum()
        mean_reward, terminal_share = self._totals[1:] / max(1, self._totals[0])
        columns = self._rewards, self._returns, self._horizons
        gamma = float(self._gamma)
        _walk_back(index.previous, ends, terminal, gamma, mean_reward, terminal_share, *columns)


@njit(cache=True)
def _walk_back(
    previous: Array,
    ends: Array,
    terminal: Array,
    gamma: float,
    mean_reward: float,
    terminal_share: float,
    rewards: Array,
    returns: Array,
    horizons: Array,
) -> None:
    """Fill in the returns and horizons of the episodes whose last slots are `ends`."""
    for number, slot in enumerate(ends):
        earned = horizon = 0.0
        if gamma < 1 and not terminal[number]:
            total, length, earlier = 0.0, 0, slot
            while earlier != NO_ROW:
                total, length, earlier = total + rewards[earlier], length + 1, previous[earlier]
            rate = min(rewards[slot], total / length, mean_reward)
            horizon = 1 / (1 - gamma * (1 - terminal_share if rate > 0 else 1))
            earned = rate * horizon
        while slot != NO_ROW:
            earned, horizon = rewards[slot] + gamma * earned, 1 + gamma * horizon
            returns[slot], horizons[slot] = earned, horizon
            slot = previous[slot]

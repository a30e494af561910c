"""Which shard a row goes to."""

import zlib
from collections.abc import Collection

import numpy as np

from rbtool.data.steps import END_KEYS, EPISODE_ID_KEYS, Array, Key, Steps, count_rows, one_per_row


class Router:
    """Gives each row a number that its whole episode shares.

    An episode id is its own number, so all writers agree without asking each other. Without ids,
    the episodes that end flags divide take turns, and without those too, single rows do.
    """

    def __init__(self, traj_key: Key | None, end_key: Key | None, turn: int = 0) -> None:
        self._id_keys = [traj_key] if traj_key else list(EPISODE_ID_KEYS)
        self._end_keys = [end_key] if end_key else list(END_KEYS)
        self.turn = turn

    def episodes(self, columns: Steps) -> Array:
        for key in self._id_keys:
            if (ids := one_per_row(columns, key)) is not None:
                return _as_numbers(ids)
        flags = [one != 0 for k in self._end_keys if (one := one_per_row(columns, k)) is not None]
        ends = np.any(flags, axis=0) if flags else np.ones(count_rows(columns), bool)
        episodes = self.turn + np.cumsum(ends) - ends
        self.turn += int(np.count_nonzero(ends))
        return episodes

    def open_rows(self, columns: Steps, episodes: Array) -> int:
        """How many of the last rows are of an unfinished episode that has no id."""
        has_ids = any(one_per_row(columns, key) is not None for key in self._id_keys)
        return 0 if has_ids else int(np.count_nonzero(episodes == self.turn))


def place(episodes: Array, num_shards: int, lost: Collection[int]) -> Array:
    """Each episode's shard. It changes only when that shard is lost, and one must survive."""
    homes = episodes % num_shards
    shards = homes.copy()
    for attempt in range(num_shards - 1 if lost else 0):
        moving = np.isin(shards, list(lost))
        # Each episode tries the others in an order of its own, so the survivors share the load.
        steps = 1 + (episodes[moving] // num_shards + attempt) % (num_shards - 1)
        shards[moving] = (homes[moving] + steps) % num_shards
    return shards


def _as_numbers(ids: Array) -> Array:
    if ids.dtype.kind in "biu":
        return ids.astype(np.int64)
    # Python's own hash of a string differs from process to process.
    return np.array([zlib.crc32(str(one).encode()) for one in ids.tolist()], np.int64)

"""Finding the episodes in rows of steps, however they are interleaved.

There is one rule. A row continues the latest row with the same id, unless that row ended its
episode. Without ids, all rows are one stream that only end flags divide. `EpisodeTracker` applies
the rule to rows that arrive in chunks, and `EpisodeLinks` holds its result for a whole table.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rbtool.data.steps import DONE, TERMINATED, TRUNCATED, Array, Steps

NO_ROW = -1
"""The link from an episode's first row to an earlier one, or from its last row to a later one."""
_BLOCK_ROWS = 100_000


class Pieces(NamedTuple):
    """A chunk's rows, grouped into pieces. A piece is what the chunk holds of one episode."""

    rows: Array
    """Positions in the chunk, piece after piece, with each piece in time order."""
    starts: Array
    """Where each piece starts in `rows`."""
    episodes: Array
    """The number of each piece's episode, counted from 0 in the order in which they begin."""
    follows: Array
    """The row before each piece in its episode, counted over all chunks, or `NO_ROW`."""

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=len(self.rows))

    @property
    def last_rows(self) -> Array:
        return self.rows[self.starts + self.lengths - 1]

    @property
    def episode_of_each_row(self) -> Array:
        episodes = np.empty_like(self.rows)
        episodes[self.rows] = np.repeat(self.episodes, self.lengths)
        return episodes


class EpisodeTracker:
    """Follows episodes through chunks of rows that arrive in time order."""

    def __init__(self, first_row: int = 0) -> None:
        self.next_row = first_row
        self.episodes = 0
        self._open: dict[object, tuple[int, int]] = {}  # id -> episode number, latest row
        self._open_when_pruned = 64

    def split(self, ids: Array | None, ends: Array) -> Pieces:
        """Group the next rows by episode. Both arrays are flat and have at least one row."""
        order, is_last = group_by_id(ids, len(ends))
        rows = np.arange(len(ends)) if order is None else order
        lasts = (is_last | ends[rows]).nonzero()[0]
        starts = np.zeros(len(lasts), np.int64)
        starts[1:] = lasts[:-1] + 1

        last_rows = rows[lasts]
        names = [None] * len(lasts) if ids is None else ids[last_rows].tolist()
        latest, ended = (self.next_row + last_rows).tolist(), ends[last_rows].tolist()
        episodes, follows = [0] * len(lasts), [0] * len(lasts)
        for piece in np.argsort(rows[starts]).tolist():
            episode, before = self._open.pop(names[piece], (self.episodes, NO_ROW))
            self.episodes += before == NO_ROW
            if not ended[piece]:
                self._open[names[piece]] = (episode, latest[piece])
            episodes[piece], follows[piece] = episode, before
        self.next_row += len(ends)
        return Pieces(rows, starts, np.array(episodes), np.array(follows))

    def split_side_by_side(self, ends: Array) -> Array:
        """Number the episodes of environments that step together. Both arrays are [time, envs]."""
        environments = np.tile(np.arange(ends.shape[1]), len(ends))
        return self.split(environments, ends.reshape(-1)).episode_of_each_row.reshape(ends.shape)

    def forget_before(self, row: int) -> None:
        """Now and then, drop the unfinished episodes that have no row from `row` on."""
        if len(self._open) > 2 * self._open_when_pruned:
            self._open = {name: last for name, last in self._open.items() if last[1] >= row}
            self._open_when_pruned = max(64, len(self._open))


@dataclass(frozen=True)
class EpisodeLinks:
    """For each row of a whole table: its episode, its place in it, and its neighbours."""

    episode: Array
    """The number of each row's episode, counted from 0 in the order in which they begin."""

    @classmethod
    def find(cls, ids: Array | None, ends: Array) -> Self:
        if not len(ends):
            return cls(np.zeros(0, np.int64))
        return cls(EpisodeTracker().split(ids, ends).episode_of_each_row)

    @cached_property
    def lengths(self) -> Array:
        """How many rows each episode has."""
        return np.bincount(self.episode)

    @cached_property
    def order(self) -> Array:
        """The rows, episode after episode, with each episode in time order."""
        return np.argsort(self.episode, kind="stable")

    @cached_property
    def position(self) -> Array:
        """How many rows of its episode come before each row."""
        starts = np.cumsum(self.lengths) - self.lengths
        position = np.empty_like(self.order)
        position[self.order] = np.arange(len(position)) - np.repeat(starts, self.lengths)
        return position

    @cached_property
    def previous(self) -> Array:
        """The row before each row in its episode, or `NO_ROW`."""
        return self._neighbours(self.order)

    @cached_property
    def following(self) -> Array:
        """The row after each row in its episode, or `NO_ROW`."""
        return self._neighbours(self.order[::-1])

    def next_rows(self, rows: Array) -> Array:
        """Return the row after each, or the row itself at the end of an episode."""
        following = self.following[rows]
        return np.where(following == NO_ROW, rows, following)

    def _neighbours(self, order: Array) -> Array:
        neighbours = np.full(len(order), NO_ROW)
        is_same = self.episode[order[1:]] == self.episode[order[:-1]]
        neighbours[order[1:][is_same]] = order[:-1][is_same]
        return neighbours


def group_by_id(ids: Array | None, count: int) -> tuple[Array | None, Array]:
    """Bring each id's rows together, and keep them in time order.

    Returns the rows in that order, or None if they are in it already, and flags for the last
    place of each id.
    """
    is_last = np.zeros(count, bool)
    is_last[-1] = True
    if ids is None:
        return None, is_last
    # Interleaving nearly always shows early on, which spares sorting all the ids twice.
    is_long = count > _BLOCK_ROWS
    if not ((is_long and _has_returning_id(ids[:_BLOCK_ROWS])) or _has_returning_id(ids)):
        is_last[:-1] = ids[1:] != ids[:-1]
        return None, is_last
    order = np.argsort(ids, kind="stable")
    for start in range(0, count - 1, _BLOCK_ROWS):  # In blocks, to need no copy of all the ids.
        grouped = ids[order[start : start + _BLOCK_ROWS + 1]]
        is_last[start : start + len(grouped) - 1] = grouped[1:] != grouped[:-1]
    return order, is_last


def end_flags(steps: Steps) -> Array | None:
    """Return whether each row ends its episode, from whichever flags the rows have."""
    flags = [steps[key] for key in (DONE, TERMINATED, TRUNCATED) if key in steps]
    if not flags or any(flag.size != len(flag) for flag in flags):
        return None
    ends: Array = np.logical_or.reduce([flag.reshape(-1) != 0 for flag in flags])
    return ends


def id_after(ids: Array | None) -> int:
    """Return the lowest episode id that is above all of these."""
    if ids is None or ids.size == 0 or not np.issubdtype(ids.dtype, np.integer):
        return 0
    return int(ids.max()) + 1


def _has_returning_id(ids: Array) -> bool:
    """Return whether some id comes back after another one."""
    changes = ids[1:] != ids[:-1]
    if not changes.any():
        return False
    runs = np.append(ids[:-1][changes], ids[-1:])
    runs.sort()
    return bool((runs[1:] == runs[:-1]).any())

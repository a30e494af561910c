"""Telling which rows belong to one episode, however they are interleaved."""

from typing import NamedTuple

import numpy as np

from rbtool.data.steps import DONE, TERMINATED, TRUNCATED, Array, Steps


class Pieces(NamedTuple):
    """A chunk's rows, grouped into pieces: what the chunk holds of each episode."""

    rows: Array
    """Positions in the chunk, piece after piece, each piece in time order."""
    starts: Array
    """Where each piece starts in `rows`."""
    episodes: Array
    """The number of each piece's episode, counted from 0 in the order in which they begin."""
    follows: Array
    """The row before each piece in its episode, counted over all chunks, or -1."""

    @property
    def last_rows(self) -> Array:
        return np.asarray(self.rows[np.append(self.starts[1:], len(self.rows)) - 1])


class EpisodeTracker:
    """Follows episodes through chunks of rows that arrive in time order.

    A row continues the latest row with the same id, unless that row ended its episode.
    Without ids, all rows are one stream that only end flags divide.
    """

    def __init__(self, first_row: int = 0) -> None:
        self.next_row = first_row
        self.episodes = 0
        self._open: dict[object, tuple[int, int]] = {}  # id -> episode number, latest row
        self._open_when_pruned = 64

    def split(self, ids: Array | None, ends: Array) -> Pieces:
        """Group the next rows. Both arrays are flat and not empty."""
        count = len(ends)
        rows = np.arange(count)
        closes = ends.copy()
        if ids is not None:
            changes = ids[1:] != ids[:-1]
            if changes.any():
                rows = np.argsort(ids, kind="stable")
                ids, ends = ids[rows], ends[rows]
                closes = ends.copy()
                closes[:-1] |= ids[1:] != ids[:-1]
        closes[-1] = True
        lasts = closes.nonzero()[0]

        names = [None] * len(lasts) if ids is None else ids[lasts].tolist()
        starts = np.zeros(len(lasts), np.int64)
        starts[1:] = lasts[:-1] + 1
        last_rows, ended = (self.next_row + rows[lasts]).tolist(), ends[lasts].tolist()
        episodes, follows = [0] * len(lasts), [0] * len(lasts)
        for piece in np.argsort(rows[starts]).tolist():
            episode, before = self._open.pop(names[piece], (self.episodes, -1))
            self.episodes += before < 0
            if not ended[piece]:
                self._open[names[piece]] = (episode, last_rows[piece])
            episodes[piece], follows[piece] = episode, before
        self.next_row += count
        return Pieces(rows, starts, np.array(episodes), np.array(follows))

    def forget_before(self, row: int) -> None:
        """Now and then, drop the unfinished episodes that have no row from `row` on."""
        if len(self._open) > 2 * self._open_when_pruned:
            self._open = {name: last for name, last in self._open.items() if last[1] >= row}
            self._open_when_pruned = max(64, len(self._open))


def end_flags(steps: Steps) -> Array | None:
    """Whether each row ends its episode, from whichever flags the rows have."""
    flags = [steps[key] for key in (DONE, TERMINATED, TRUNCATED) if key in steps]
    if not flags or any(flag.size != len(flag) for flag in flags):
        return None
    ends: Array = np.logical_or.reduce([flag.reshape(-1) != 0 for flag in flags])
    return ends


def id_after(ids: Array | None) -> int:
    """The lowest episode id above all of these."""
    if ids is None or ids.size == 0 or not np.issubdtype(ids.dtype, np.integer):
        return 0
    return int(ids.max()) + 1

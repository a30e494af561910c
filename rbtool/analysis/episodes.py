"""Each episode's length, return and ending, gathered a chunk at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbtool.analysis.hashing import row_hashes
from rbtool.analysis.walking import Chunk
from rbtool.data.limits import grown
from rbtool.data.statistics import Spread, as_numbers, spread
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    fields_under,
    one_per_row,
)


class Episodes(NamedTuple):
    """One entry per episode, in the order in which they begin."""

    lengths: Array
    returns: Array
    """NaN where the data has no rewards."""
    finished: Array
    terminated: Array
    truncated: Array
    """Both this and `terminated` may be true."""
    first_rows: Array
    last_rows: Array
    ids: Array
    """As the data has them where they are integers, and otherwise each episode's number."""
    digests: Array
    """Equal for episodes of the same steps. All 0 unless they were asked for."""
    start_digests: Array
    """Likewise, for the first observation."""

    @staticmethod
    def joined(parts: "Sequence[Episodes]") -> "Episodes":
        return Episodes(*map(np.concatenate, zip(*parts, strict=True)))

    def finished_returns(self) -> Spread | None:
        return spread(self.returns[self.finished])

    def copies(self) -> Array:
        """Whether each repeats an earlier episode."""
        repeats = np.ones(len(self.digests), bool)
        repeats[np.unique(self.digests, return_index=True)[1]] = False
        return repeats


_DTYPES = (np.int64, np.float64, *[bool] * 3, *[np.int64] * 3, *[np.uint64] * 2)


class EpisodeTally:
    def __init__(self, digests: bool) -> None:
        self._digests, self._count = digests, 0
        self._all = Episodes(*(np.zeros(0, dtype) for dtype in _DTYPES))

    def update(self, chunk: Chunk) -> None:
        if (links := chunk.links) is None:
            return
        pieces, steps = links.pieces, chunk.steps
        numbers, last, is_new = pieces.episodes, pieces.last_rows, pieces.follows < 0
        self._count += int(is_new.sum())
        known = self._all = Episodes(*(grown(column, self._count, None) for column in self._all))

        def add(totals: Array, values: Array) -> None:
            with np.errstate(invalid="ignore"):
                sums = np.add.reduceat(values[pieces.rows], pieces.starts, dtype=totals.dtype)
                totals[numbers] += sums

        rewards, ids = one_per_row(steps, REWARD), one_per_row(steps, EPISODE_ID)
        add(known.returns, np.full(len(chunk), np.nan) if rewards is None else as_numbers(rewards))
        if self._digests:
            content = [fields_under(steps, root).values() for root in (OBSERVATION, ACTION, REWARD)]
            add(known.digests, row_hashes(links.positions, *(a for one in content for a in one)))
            if len(new := pieces.rows[pieces.starts[is_new]]):
                starts = row_hashes(links.positions[new], *(rows[new] for rows in content[0]))
                known.start_digests[numbers[is_new]] = starts
        known.lengths[numbers] = links.steps_before + links.lengths
        known.finished[numbers] = links.ends[last]
        known.terminated[numbers] = chunk.flags(TERMINATED)[last]
        known.truncated[numbers] = chunk.flags(TRUNCATED)[last]
        known.first_rows[numbers[is_new]] = chunk.first_row + pieces.rows[pieces.starts[is_new]]
        known.last_rows[numbers] = chunk.first_row + last
        known.ids[numbers] = ids[last] if ids is not None and ids.dtype.kind in "iu" else numbers

    def episodes(self) -> Episodes:
        return Episodes(*(column[: self._count] for column in self._all))

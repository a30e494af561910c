"""The rows on either side of episodes' ends, and whether the observations run on through them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.hashing import row_hashes
from rbtool.analysis.vectors import as_vectors
from rbtool.analysis.walking import Chunk, Links
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    fields_under,
    one_per_row,
)

REACH = 2
"""How many rows from an end a break is looked for."""
# Enough to tell a pattern from chance.
_MOST_EPISODES, _ORDINARY_STEPS, _FEWEST_ORDINARY_STEPS = 2000, 2000, 20
_MOST_BYTES = 16 << 20


class Samples(NamedTuple):
    rows: Array
    episodes: Array
    positions: Array
    observations: Array
    successors: Array
    lost: Array
    """Where no successor is stored."""
    rewards: Array
    """NaN where the data has none."""


class SeamSampling:
    """Keeps the first and last rows of the first episodes, and some ordinary steps to compare."""

    def __init__(self) -> None:
        self._parts: list[Samples] = []
        self._bytes = self._steps = 0

    def update(self, chunk: Chunk) -> None:
        if (links := chunk.links) is None or self._bytes > _MOST_BYTES:
            return
        steps, pieces = chunk.steps, links.pieces
        picks, own = _picks(links, with_ordinary=self._steps < 2 * _ORDINARY_STEPS)
        self._steps += len(chunk)
        rows = pieces.rows[picks]
        if not len(rows) or (observations := _states(steps, OBSERVATION, rows)) is None:
            return
        successors, lost = _states(steps, NEXT_OBSERVATION, rows), chunk.flags(MISSING)[rows]
        if successors is None or successors.shape != observations.shape:
            successors, lost = observations, np.ones(len(rows), bool)
        rewards = one_per_row(steps, REWARD)
        self._parts.append(
            Samples(
                chunk.first_row + rows,
                pieces.episodes[own],
                links.steps_before[own] + picks - pieces.starts[own],
                observations,
                successors,
                lost,
                np.full(len(rows), np.nan) if rewards is None else as_numbers(rewards[rows]),
            )
        )
        self._bytes += sum(column.nbytes for column in self._parts[-1])

    def seams(self, episodes: Episodes) -> "Seams | None":
        """None where the data has no observations."""
        if not self._parts:
            return None
        found = Samples(*map(np.concatenate, zip(*self._parts, strict=True)))
        order = np.lexsort((found.positions, found.episodes))
        return Seams(Samples(*(column[order] for column in found)), episodes)


class Seams:
    """Each array has an entry for each sample, and an index is that of a sample."""

    def __init__(self, samples: Samples, episodes: Episodes) -> None:
        self.samples = samples
        numbers, positions = samples.episodes, samples.positions
        remaining = episodes.lengths[numbers] - 1 - positions
        self.is_first, self.is_last = positions == 0, remaining == 0
        self.is_flagged = self.is_last & episodes.finished[numbers]
        self.is_terminal = self.is_last & episodes.terminated[numbers]
        self.is_interleaved = bool(
            (episodes.last_rows - episodes.first_rows >= episodes.lengths).any()
        )
        self.ends = np.flatnonzero(
            self.is_flagged & (samples.rows < samples.rows[self.is_first].max())
        )
        """The flagged rows that some episode begins after."""

        self._after = self._link()
        self.is_linked = self._after >= 0
        """Whether the row that its environment wrote next is known."""
        self._before = np.full(len(numbers), -1)
        self._before[self._after[self.is_linked]] = np.flatnonzero(self.is_linked)
        self.is_ordinary = self.is_linked & (positions >= REACH) & (remaining > REACH)

        following = samples.observations[self._after]
        differs = np.abs(samples.successors - following) > 1e-6 * np.abs(following) + 1e-12
        is_known = self.is_linked & ~samples.lost
        self.mismatches = is_known & differs.any(1)
        """The stored successor is not the following observation."""
        self.matches = is_known & ~self.mismatches
        sizes, shares = _step_sizes(samples.observations, following, self.is_ordinary)
        self.is_smooth = bool(sizes.any())
        """Whether steps are small enough for a reset to stand out."""
        sizes[~self.is_linked] = 0
        self.is_far = sizes > 1
        """The following observation is further off than an ordinary step goes."""
        around = np.append(sizes, 0)[[self._before, self._after]].max(0)
        self.leaps = self.is_far & (sizes > 2 * around) & (shares > 0.5)
        """As a reset does, and neither a burst of speed nor a skipped reading."""
        self.breaks = self.mismatches | self.leaps

    def beside(self, indexes: Array, rows: int) -> Array:
        """The samples that many of their environment's rows later, or -1."""
        for _ in range(abs(rows)):
            indexes = np.where(
                indexes < 0, -1, (self._after if rows > 0 else self._before)[indexes]
            )
        return indexes

    def _link(self) -> Array:
        """Ids need not say which episode an environment went on with, so that is inferred."""
        samples = self.samples
        inside = np.flatnonzero(
            (np.diff(samples.episodes) == 0) & (np.diff(samples.positions) == 1)
        )
        after = np.full(len(samples.rows), -1)
        after[inside] = inside + 1
        # Environments in lockstep each write every so many rows.
        stride = int(np.median(np.diff(samples.rows)[inside])) if len(inside) else 1
        firsts = np.flatnonzero(self.is_first).tolist()
        by_row = dict(zip(samples.rows[firsts].tolist(), firsts, strict=True))
        by_state = defaultdict(list)
        for first in firsts if self.is_interleaved else ():
            by_state[samples.observations[first].tobytes()].append(first)
        for last in np.flatnonzero(self.is_last).tolist():
            row = int(samples.rows[last])
            after[last] = by_row.get(row + stride, -1)
            # Out of step, only a start that no other episode shares tells.
            alike = by_state.get(samples.successors[last].tobytes(), ())
            if len(alike) == 1 and samples.rows[alike[0]] > row and not samples.lost[last]:
                after[last] = alike[0]
        return after


def _picks(links: Links, *, with_ordinary: bool) -> tuple[Array, Array]:
    """Places in the order of the pieces, and the piece of each."""
    starts, count = links.pieces.starts, len(links.ends)
    is_early = links.pieces.episodes < _MOST_EPISODES
    near = np.arange(REACH + 1)
    parts = [starts[is_early, None] + near, (starts + links.lengths)[is_early, None] - 1 - near]
    if with_ordinary:
        parts.append(np.arange(0, count, count // _ORDINARY_STEPS + 1)[:, None] + np.arange(2))
    picks = np.unique(np.concatenate([part.ravel() for part in parts]).clip(0, count - 1))
    own = np.searchsorted(starts, picks, side="right") - 1
    return picks[is_early[own]], own[is_early[own]]


def _states(steps: Steps, root: Key, rows: Array) -> Array | None:
    """Pictures and text have no distances, so a hash stands in where there is nothing else."""
    vectors, fields = as_vectors(steps, root, rows), fields_under(steps, root)
    if vectors is not None or not fields:
        return vectors
    hashes = row_hashes(*(fields[key][rows] for key in sorted(fields)))
    return hashes[:, None].astype(np.float64)


def _step_sizes(observations: Array, following: Array, is_ordinary: Array) -> Array:
    """[2, samples]: over the largest ordinary step, and over the observations' spread.

    All are 0 where a step can go anywhere, so that a reset looks like any other.
    """
    unknown = np.zeros((2, len(observations)))
    if is_ordinary.sum() < _FEWEST_ORDINARY_STEPS:
        return unknown
    changes = np.abs(_finite(following - observations))
    scale, spread = np.sqrt(np.mean(changes[is_ordinary] ** 2, 0)), _finite(observations).std(0)
    moves = (scale > 0) & (spread > 0) & np.isfinite(scale)
    if not (scale <= 0.7 * spread)[moves].any():
        return unknown
    sizes, shares = ((changes[:, moves] / unit[moves]).max(1) for unit in (scale, spread))
    return np.stack([sizes / max(1, np.quantile(sizes[is_ordinary], 0.99)), shares])


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)

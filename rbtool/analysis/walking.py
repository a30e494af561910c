"""Going through a dataset's chunks while knowing each row's episode, and the row before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.episodes import EpisodeTracker, Pieces, end_flags
from rbtool.data.limits import grown
from rbtool.data.steps import (
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    TERMINATED,
    Array,
    Key,
    Steps,
    count_rows,
    fields_under,
    one_per_row,
)

# Episodes that never end would pile up, so only the latest are followed across chunks.
MOST_OPEN_EPISODES = 4096


@dataclass(frozen=True)
class Links:
    """How a chunk's rows hang together. "Joined" is the rows kept from before, then the chunk's."""

    pieces: Pieces
    ends: Array
    steps_before: Array
    """For each piece, its episode's steps in earlier chunks."""
    previous: Array
    """For each row, where the one before it in its episode is among the joined; else itself."""
    has_previous: Array
    numbers: Array
    """Of the joined rows, in the dataset."""
    kept: Array
    """The joined rows that a later chunk may continue."""

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.pieces.starts, append=len(self.ends))

    @cached_property
    def episodes(self) -> Array:
        """Of each row."""
        return self._by_row(np.repeat(self.pieces.episodes, self.lengths))

    @cached_property
    def positions(self) -> Array:
        """Each row's step number in its episode."""
        offsets = np.repeat(self.steps_before - self.pieces.starts, self.lengths)
        return self._by_row(np.arange(len(offsets)) + offsets)

    def _by_row(self, by_piece: Array) -> Array:
        values = np.empty_like(by_piece)
        values[self.pieces.rows] = by_piece
        return values


@dataclass(frozen=True)
class Chunk:
    steps: Steps
    first_row: int
    links: Links | None
    """None where the rows form no episodes."""

    def __len__(self) -> int:
        return count_rows(self.steps)

    def flags(self, key: Key) -> Array:
        """False where the field is absent."""
        found = one_per_row(self.steps, key)
        return np.zeros(len(self), bool) if found is None else found != 0

    @cached_property
    def are_transitions(self) -> Array:
        """Whether a value update can use each step: it is terminal, or its successor is known."""
        has_successors = bool(fields_under(self.steps, NEXT_OBSERVATION))
        return self.flags(TERMINATED) | (~self.flags(MISSING) & has_successors)


class Recall:
    """Remembers one value of each episode's latest row, from chunk to chunk."""

    def __init__(self) -> None:
        self._kept: Array | None = None

    def previous(self, links: Links, values: Array) -> Array:
        """The value in the row before each row. An episode's first row has its own."""
        joined = values if self._kept is None else np.concatenate([self._kept, values])
        self._kept = joined[links.kept]
        return joined.take(links.previous, axis=0)


def walk(dataset: Dataset) -> Iterator[Chunk]:
    """Episodes are numbered from 0, in the order in which they begin."""
    linker, first_row = _Linker(), 0
    for steps in dataset.chunks():
        if count := count_rows(steps):
            yield Chunk(steps, first_row, linker.link(steps) if dataset.episodic else None)
            first_row += count


class _Linker:
    def __init__(self) -> None:
        self._tracker = EpisodeTracker()
        self._open: Array = np.zeros(0, np.int64)
        self._lengths: Array = np.zeros(0, np.int64)

    def link(self, steps: Steps) -> Links | None:
        count, first_row = count_rows(steps), self._tracker.next_row
        ids, ends = one_per_row(steps, EPISODE_ID), end_flags(steps)
        if ids is None and ends is None:
            return None
        ends = np.zeros(count, bool) if ends is None else ends
        pieces, carried = self._tracker.split(ids, ends), len(self._open)
        firsts, lasts = pieces.rows[pieces.starts], pieces.last_rows

        previous, has_previous = np.empty(count, np.int64), np.ones(count, bool)
        previous[pieces.rows[1:]] = carried + pieces.rows[:-1]
        goes_on = np.isin(pieces.follows, self._open)
        continued = np.searchsorted(self._open, pieces.follows)
        previous[firsts] = np.where(goes_on, continued, carried + firsts)
        has_previous[firsts] = goes_on

        numbers = np.concatenate([self._open, np.arange(first_row, first_row + count)])
        waiting = np.setdiff1d(np.arange(carried), continued[goes_on])
        kept = np.append(waiting, carried + np.sort(lasts[~ends[lasts]]))[-MOST_OPEN_EPISODES:]
        self._open = numbers[kept]

        self._lengths = grown(self._lengths, self._tracker.episodes, None)
        before = self._lengths[pieces.episodes]
        links = Links(pieces, ends, before, previous, has_previous, numbers, kept)
        self._lengths[pieces.episodes] = before + links.lengths
        return links

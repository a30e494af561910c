"""A dataset's episodes, followed through its chunks.

`walk` yields each chunk with the episodes that `data.episodes.EpisodeTracker` finds in it, and
`Lookback` gives a row's predecessor even if that lies in an earlier chunk. `EpisodeTally` gathers
each episode's length, return and ending. Memory grows with the episodes, but not with the steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rbtool.analysis.sample import row_hashes
from rbtool.data.dataset import Dataset
from rbtool.data.episodes import NO_ROW, EpisodeTracker, Pieces, end_flags
from rbtool.data.limits import grown
from rbtool.data.statistics import Spread, as_numbers, spread
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
    fields_under,
    one_per_row,
    take_rows,
)
from rbtool.errors import InputError

ROW: Key = ()
"""A key that no field has, under which `episode_steps` gives each step's row number."""
_MOST_CARRIED_ROWS = 4096
"""The most unfinished episodes whose latest row is carried from one chunk to the next."""


@dataclass(frozen=True)
class ChunkLinks:
    """Which episode each row of a chunk is in, and which row comes before it.

    The latest row of each unfinished episode is carried over to the next chunk. The *window* is
    those carried rows followed by the chunk's own, so it holds each row's predecessor.
    """

    pieces: Pieces
    ends: Array
    """Whether each row ends its episode."""
    steps_before: Array
    """For each piece, how many steps its episode has in earlier chunks."""
    window: Array
    """The window's row numbers in the dataset, in ascending order."""

    @property
    def carried(self) -> int:
        """How many rows of the window come from earlier chunks."""
        return len(self.window) - len(self.ends)

    @property
    def first_rows(self) -> Array:
        """Where each piece begins in the chunk."""
        return self.pieces.rows[self.pieces.starts]

    @cached_property
    def episodes(self) -> Array:
        """The number of each row's episode."""
        return self.pieces.episode_of_each_row

    @cached_property
    def positions(self) -> Array:
        """How many steps of its episode come before each row."""
        offsets = np.repeat(self.steps_before - self.pieces.starts, self.pieces.lengths)
        positions = np.empty_like(offsets)
        positions[self.pieces.rows] = np.arange(len(offsets)) + offsets
        return positions

    @cached_property
    def has_previous(self) -> Array:
        """Whether the window holds each row's predecessor."""
        has_previous = np.ones(len(self.ends), bool)
        has_previous[self.first_rows] = np.isin(self.pieces.follows, self.window[: self.carried])
        return has_previous

    @cached_property
    def previous(self) -> Array:
        """Where each row's predecessor is in the window, or the row itself if it has none."""
        rows, firsts = self.pieces.rows, self.first_rows
        previous = np.empty_like(rows)
        previous[rows[1:]] = self.carried + rows[:-1]
        continued = np.searchsorted(self.window[: self.carried], self.pieces.follows)
        previous[firsts] = np.where(self.has_previous[firsts], continued, self.carried + firsts)
        return previous

    @cached_property
    def still_open(self) -> Array:
        """The places in the window of the rows to carry over to the next chunk."""
        waiting = np.flatnonzero(~np.isin(self.window[: self.carried], self.pieces.follows))
        lasts = self.pieces.last_rows
        unfinished = self.carried + np.sort(lasts[~self.ends[lasts]])
        return np.append(waiting, unfinished)[-_MOST_CARRIED_ROWS:]


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a dataset. `links` is None where the rows form no episodes."""

    steps: Steps
    first_row: int
    links: ChunkLinks | None

    def __len__(self) -> int:
        return count_rows(self.steps)

    def flags(self, key: Key) -> Array:
        """Return a field as one flag for each row, which is false if the field is absent."""
        found = one_per_row(self.steps, key)
        return np.zeros(len(self), bool) if found is None else found != 0

    def timestamps(self) -> Array | None:
        """Return each row's time in seconds, if the rows have one."""
        times = one_per_row(self.steps, TIMESTAMP)
        return None if times is None or times.dtype.kind not in "iuf" else times.astype(np.float64)

    @cached_property
    def are_transitions(self) -> Array:
        """Whether a value update can use each step: it is terminal, or its successor is known."""
        has_successors = bool(fields_under(self.steps, NEXT_OBSERVATION))
        return self.flags(TERMINATED) | (~self.flags(MISSING) & has_successors)


def walk(dataset: Dataset) -> Iterator[Chunk]:
    """Yield the chunks that have rows. Episodes are numbered from 0, in the order they begin."""
    tracker, first_row = EpisodeTracker(), 0
    lengths: Array = np.zeros(0, np.int64)
    carried: Array = np.zeros(0, np.int64)
    for steps in filter(count_rows, dataset.chunks()):
        count, links = count_rows(steps), None
        ids, ends = one_per_row(steps, EPISODE_ID), end_flags(steps)
        if dataset.episodic and (ids is not None or ends is not None):
            ends = np.zeros(count, bool) if ends is None else ends
            pieces = tracker.split(ids, ends)
            lengths = grown(lengths, tracker.episodes, None)
            window = np.append(carried, np.arange(first_row, first_row + count))
            links = ChunkLinks(pieces, ends, lengths[pieces.episodes], window)
            lengths[pieces.episodes] += pieces.lengths
            carried = window[links.still_open]
        yield Chunk(steps, first_row, links)
        first_row += count


class Lookback:
    """Looks one step back in one field. It must be given every chunk of a walk, in order."""

    def __init__(self) -> None:
        self._carried: Array | None = None

    def previous(self, links: ChunkLinks, values: Array) -> Array:
        """Return the value in each row's predecessor, or the row's own if it has none."""
        window = values if self._carried is None else np.concatenate([self._carried, values])
        self._carried = window[links.still_open]
        return window.take(links.previous, axis=0)


class Episodes(NamedTuple):
    """Arrays with one entry for each episode, in the order in which the episodes begin."""

    lengths: Array = np.zeros(0, np.int64)
    returns: Array = np.zeros(0, np.float64)
    """The sums of the rewards, which are NaN if the data has no rewards."""
    finished: Array = np.zeros(0, bool)
    terminated: Array = np.zeros(0, bool)
    truncated: Array = np.zeros(0, bool)
    """Whether each episode was truncated. It may have terminated as well."""
    first_rows: Array = np.zeros(0, np.int64)
    last_rows: Array = np.zeros(0, np.int64)
    ids: Array = np.zeros(0, np.int64)
    """The data's own ids if they are integers, and otherwise the episodes' numbers."""
    digests: Array = np.zeros(0, np.uint64)
    """Hashes of the observations, actions and rewards. They are 0 unless they were asked for."""
    start_digests: Array = np.zeros(0, np.uint64)
    """Hashes of the first observations, which are computed along with `digests`."""

    @staticmethod
    def joined(parts: "Sequence[Episodes]") -> "Episodes":
        return Episodes(*map(np.concatenate, zip(*parts, strict=True)))

    def finished_returns(self) -> Spread | None:
        return spread(self.returns[self.finished])

    def copies(self) -> Array:
        """Return whether each episode repeats an earlier one, step for step."""
        repeats = np.ones(len(self.digests), bool)
        repeats[np.unique(self.digests, return_index=True)[1]] = False
        return repeats


class EpisodeTally:
    """Gathers `Episodes` from the chunks of a walk. Digests cost time, so they are optional."""

    def __init__(self, digests: bool) -> None:
        self._wants_digests = digests
        self._count = 0
        self._table = Episodes()

    def update(self, chunk: Chunk) -> None:
        if (links := chunk.links) is None:
            return
        pieces = links.pieces
        numbers, lasts, is_new = pieces.episodes, pieces.last_rows, pieces.follows == NO_ROW
        new, firsts = numbers[is_new], links.first_rows[is_new]
        self._count += len(new)
        table = self._table = Episodes(*(grown(one, self._count, None) for one in self._table))

        table.lengths[numbers] = links.steps_before + pieces.lengths
        table.finished[numbers] = links.ends[lasts]
        table.terminated[numbers] = chunk.flags(TERMINATED)[lasts]
        table.truncated[numbers] = chunk.flags(TRUNCATED)[lasts]
        table.first_rows[new] = chunk.first_row + firsts
        table.last_rows[numbers] = chunk.first_row + lasts
        ids, rewards = one_per_row(chunk.steps, EPISODE_ID), one_per_row(chunk.steps, REWARD)
        table.ids[numbers] = ids[lasts] if ids is not None and ids.dtype.kind in "iu" else numbers
        if rewards is None:
            table.returns[numbers] = np.nan
        else:
            _add_by_episode(table.returns, pieces, as_numbers(rewards))

        if self._wants_digests:
            # A step's hash covers its position, so the sum of the hashes depends on their order.
            observations, actions, outcomes = (
                fields_under(chunk.steps, root).values() for root in (OBSERVATION, ACTION, REWARD)
            )
            hashes = row_hashes(links.positions, *observations, *actions, *outcomes)
            _add_by_episode(table.digests, pieces, hashes)
            if len(new):
                starts = (column[firsts] for column in observations)
                table.start_digests[new] = row_hashes(links.positions[firsts], *starts)

    def episodes(self) -> Episodes:
        return Episodes(*(column[: self._count] for column in self._table))


@np.errstate(invalid="ignore")
def _add_by_episode(totals: Array, pieces: Pieces, values: Array) -> None:
    sums = np.add.reduceat(values[pieces.rows], pieces.starts, dtype=totals.dtype)
    totals[pieces.episodes] += sums


def episode_steps(dataset: Dataset, number: int) -> Steps:
    """Return the steps of one episode, with their row numbers under `ROW`."""
    parts, episodes_seen = [], 0
    for chunk in walk(dataset):
        if chunk.links is None:
            break
        episodes_seen = max(episodes_seen, int(chunk.links.episodes.max()) + 1)
        rows = np.flatnonzero(chunk.links.episodes == number)
        if len(rows):
            parts.append({ROW: chunk.first_row + rows} | take_rows(chunk.steps, rows))
            if chunk.links.ends[rows[-1]]:
                break
    if not parts:
        fix = "Its rows form no episodes."
        if episodes_seen:
            fix = f"Choose from 0 to {episodes_seen - 1}."
        raise InputError(f"{dataset.path} has no episode {number}. {fix}")
    return concatenate(parts)

"""Giving new ids to the episodes that a second source writes to a buffer with `extend`.

Every collector numbers its episodes from 0, so two of them use the same ids. A buffer stores ids
as they are given while it has one source. Once it has several, an episode that is new and has a
used id gets an unused one. Within one write, the rows with one id are always one episode.
"""

import copy
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rbtool.buffers.altered import forget_spaces
from rbtool.buffers.tensors import Leaf, to_host
from rbtool.buffers.trees import flatten
from rbtool.containers import find
from rbtool.data.locks import give_lock
from rbtool.data.metadata import Metadata
from rbtool.data.steps import DONE, EPISODE_ID, NEXT_OBSERVATION, OBSERVATION, Array, Key

Data = TypeVar("Data")
_MARK = "_rbtool_origin"
_MOST_OPEN_IDS = 1 << 16
_MOST_SOURCES = 64
_ROWS_TO_RECALL = 1000
_PAIRS_TO_COMPARE = 8


class Origin(NamedTuple):
    """Which collector made a batch. A copy of the batch does not have this mark."""

    collector: str | None
    first_new_id: float = math.inf
    """The episodes from this id on begin in this batch."""
    altered: tuple[Key, ...] = ()
    """Which of its observations and actions a transform or a postproc changed."""


FINAL_IDS = Origin(None, 0)
"""Marks a batch whose ids must be stored as they are, such as a dataset's."""
_UNKNOWN = Origin(None)


def marked(batch: Data, origin: Origin) -> Data:
    """Return the batch, marked with its origin if it is a TensorDict."""
    if isinstance(batch, TensorDictBase):
        vars(batch)[_MARK] = tuple(origin)  # A plain tuple unpickles without rbtool.
    return batch


class _Destination(Protocol):
    """The members of a buffer that `EpisodeIds` uses."""

    metadata: Metadata

    @property
    def resets(self) -> object: ...

    @property
    def write_count(self) -> int: ...

    def reserve_episode_ids(self, count: int) -> int: ...

    def last_written(self, count: int) -> Any: ...


class _OpenEpisode(NamedTuple):
    stored_id: int
    collector: str | None
    successor: int | None
    """The checksum of its last row's next observation."""


class EpisodeIds:
    """One buffer's record of its unfinished episodes. It is never saved."""

    def __init__(self) -> None:
        self._resets: object = None
        self._forget()
        self._lock: Any
        give_lock(self, "_lock")

    def __getstate__(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        give_lock(self, "_lock")

    def _forget(self) -> None:
        self._open: dict[int, list[_OpenEpisode]] = {}
        """The unfinished episodes under the ids they came with, least recently written first."""
        self._first_id: int | None = None
        self._first_collector: str | None = None
        self._has_several_sources = self._has_continued = False
        self._write_count = 0
        """The buffer's count of rows after the last `extend`."""
        self._recorded_count = 0
        """The buffer's count of rows when `_open` was last brought up to date."""

    @contextmanager
    def renumbered(self, data: Any, buffer: _Destination) -> Iterator[Any]:
        """Give a block the batch to write: the data, or a shallow copy of it with other ids.

        Its episodes are recorded only if the block succeeds.
        """
        mark = getattr(data, "__dict__", {}).get(_MARK)
        origin = _UNKNOWN if mark is None else Origin(*mark)
        if origin == FINAL_IDS or (ids := _ids_of(data)) is None:
            yield data
        else:
            with self._lock:
                written = self._catch_up(buffer)
                if not self._has_several_sources and self._is_first_source(ids, origin):
                    yield data
                else:
                    self._recall(buffer, written - self._recorded_count)
                    yield from self._renumber(_IncomingEpisodes(data, ids), origin, buffer)
                    self._recorded_count = written + len(ids)
                self._write_count = written + len(ids)
        if origin.altered:
            forget_spaces(buffer.metadata, origin.altered)

    def _catch_up(self, buffer: _Destination) -> int:
        """Allow for changes to the buffer since the last `extend`, and return its write count."""
        if self._resets != buffer.resets:
            self._resets = buffer.resets
            self._forget()
        # Rows that were loaded, or written in another way, count as another source's.
        written = buffer.write_count
        self._has_several_sources |= written != self._write_count
        return written

    def _is_first_source(self, ids: Array | list[int], origin: Origin) -> bool:
        """Return whether the rows are the first collector's, or unmarked and without its id."""
        if origin.collector:
            return origin.collector == self._first_collector
        return self._first_id is not None and self._first_id not in ids

    def _recall(self, buffer: _Destination, unrecorded: int) -> None:
        """Record the unfinished episodes among the buffer's newest rows."""
        rows = buffer.last_written(min(unrecorded, _ROWS_TO_RECALL)) if unrecorded > 0 else None
        if (ids := _ids_of(rows)) is not None:
            self._remember(_IncomingEpisodes(rows, ids).open_episodes({}, None))

    def _renumber(
        self, steps: "_IncomingEpisodes", origin: Origin, buffer: _Destination
    ) -> Iterator[Any]:
        """Yield the batch once, with the ids to store, and afterwards record its episodes."""
        continued = self._continued(steps, origin)
        ids = {given: episode.stored_id for given, episode in continued.items()}
        new = [given for given in steps.first_rows if given not in continued]
        is_other = self._first_id is not None and not self._is_first_source(new, origin)
        self._has_continued |= bool(continued)
        # Made-up steps, whose observations do not follow each other, keep their ids.
        if (
            new
            and (self._has_several_sources or is_other)
            and (origin.collector or steps.successors_follow(unknown=self._has_continued))
        ):
            self._has_several_sources = True
            if (first := buffer.reserve_episode_ids(len(new))) > new[0]:
                ids.update(zip(new, range(first, first + len(new)), strict=True))
        # This comes before the write, since a write transform may change observations in place.
        still_open = steps.open_episodes(ids, origin.collector)
        yield steps.with_ids(ids)
        for given, episode in continued.items():
            self._open[given].remove(episode)
        self._remember(still_open)
        if self._first_id is None:
            self._first_id, self._first_collector = min(new, default=0), origin.collector

    def _continued(self, steps: "_IncomingEpisodes", origin: Origin) -> dict[int, _OpenEpisode]:
        """Find the open episode that each id continues, by its collector or its observation."""
        found = {}
        for given in self._open.keys() & steps.first_rows.keys():
            episodes = [one for one in self._open[given] if one.collector == origin.collector]
            if not (origin.collector and episodes):
                start = steps.checksum(OBSERVATION, steps.first_rows[given])
                episodes = [
                    one
                    for one in self._open[given]
                    if one.successor == start is not None and given < origin.first_new_id
                    if not (one.collector and origin.collector)
                ]
            if episodes:
                found[given] = episodes[0]
        return found

    def _remember(self, episodes: dict[int, _OpenEpisode]) -> None:
        for given, episode in episodes.items():
            others = [e for e in self._open.pop(given, ()) if e.stored_id != episode.stored_id]
            self._open[given] = [*others[-_MOST_SOURCES:], episode]
        if len(self._open) > 2 * _MOST_OPEN_IDS:
            self._open = dict(list(self._open.items())[-_MOST_OPEN_IDS:])


def _ids_of(data: Any) -> Array | None:
    """Return a batch's episode ids, flat, or None unless it has a whole number for each step."""
    given = find(data, EPISODE_ID) if isinstance(data, dict | TensorDictBase) else None
    if not isinstance(given, torch.Tensor | np.ndarray) or not given.ndim:
        return None
    ids = to_host(given)
    is_unfolded = ids.ndim > 1 and getattr(data, "names", [""])[-1:] == ["time"]
    count = data.numel() if is_unfolded else len(ids)
    are_ids = ids.dtype.kind in "iu" and ids.itemsize >= 4 and 0 < count == ids.size
    return ids.reshape(-1) if are_ids else None


class _IncomingEpisodes:
    """The episodes in one batch, whose rows are counted over all of its batch dimensions."""

    def __init__(self, data: Any, ids: Array) -> None:
        self._data, self.ids = data, ids
        self._leaves: dict[Key, list[Leaf]] = {}
        self._order = order = ids.argsort(kind="stable")
        ordered = ids[order]
        bounds = np.concatenate(([True], ordered[1:] != ordered[:-1], [True])).nonzero()[0]
        if ordered[0] < 0:  # A negative id marks a collector's padding.
            bounds = bounds[bounds >= ordered.searchsorted(0)]
        firsts, self._last_rows = order[bounds[:-1]], order[bounds[1:] - 1]
        self.first_rows = dict(zip(ids[firsts].tolist(), firsts.tolist(), strict=True))
        """Each id's first row, from the lowest id up."""

    def open_episodes(self, ids: dict[int, int], collector: str | None) -> dict[int, _OpenEpisode]:
        """Return the unfinished episodes by their given ids. `ids` maps those to stored ones."""
        rows, done = self._last_rows, to_host(find(self._data, DONE))
        if done.size == len(self.ids) and not done.dtype.hasobject:
            rows = rows[done.reshape(-1)[rows] == 0]
        return {
            one: _OpenEpisode(ids.get(one, one), collector, self.checksum(NEXT_OBSERVATION, row))
            for one, row in zip(self.ids[rows].tolist(), rows.tolist(), strict=True)
        }

    def successors_follow(self, unknown: bool) -> bool:
        """Return whether any of the first few steps has the next one's observation as successor.

        If no episode has two steps here, the answer is `unknown`.
        """
        order = self._order
        ordered = self.ids[order]
        pairs = ((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)).nonzero()[0]
        for place in pairs[:_PAIRS_TO_COMPARE].tolist():
            successor = self.checksum(NEXT_OBSERVATION, order.item(place))
            if successor is None:
                break
            if successor == self.checksum(OBSERVATION, order.item(place + 1)):
                return True
        return unknown and not len(pairs)

    def checksum(self, root: Key, row: int) -> int | None:
        """Return a checksum of one row's arrays under `root`, or None if there are none."""
        if root not in self._leaves:
            self._leaves[root] = self._arrays_under(root)
        checksum = None
        for leaf in self._leaves[root]:
            checksum = zlib.crc32(to_host(leaf[row]).tobytes(), checksum or 0)
        return checksum

    def with_ids(self, stored: dict[int, int]) -> Any:
        """Return a shallow copy of the data, with these ids in place of the given ones."""
        if all(given == own for given, own in stored.items()):
            return self._data
        given = find(self._data, EPISODE_ID)
        known = np.array(list(self.first_rows))
        ids = np.array([stored.get(one, one) for one in self.first_rows], self.ids.dtype)
        new: Any = np.where(self.ids < 0, self.ids, ids[known.searchsorted(self.ids)])
        new = new.reshape(given.shape)
        if isinstance(given, torch.Tensor):
            new = torch.from_numpy(new).to(given.device)
        if isinstance(self._data, TensorDictBase):
            return self._data.clone(recurse=False).set(EPISODE_ID, new)
        group, name = EPISODE_ID
        return {**self._data, group: {**self._data[group], name: new}}

    def _arrays_under(self, root: Key) -> list[Leaf]:
        if isinstance(self._data, LazyStackedTensorDict):  # Its rows may differ in shape.
            return []
        found: dict[Key, Any] = {}
        flatten(find(self._data, root), True, (), found)
        return [
            leaf.reshape(len(self.ids), -1)
            for _, leaf in sorted(found.items())
            if isinstance(leaf, np.ndarray | torch.Tensor) and leaf.dtype != object
            if (size := math.prod(leaf.shape)) and not size % len(self.ids)
        ]

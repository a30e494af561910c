"""Keeping apart episodes that are written under the same id, as by two collectors.

Every collector counts its episodes from 0. So a buffer decides for itself whether new rows go on
with an episode that it has, and gives them an unused id where they do not. It goes by two signs:

- A collector marks each batch with its `Origin`. Batches of two collectors never join.
- Rows go on with an episode only if their first observation is its last successor. This also
  serves for a batch that was reshaped or copied, and so has lost the mark.

In made-up data, successors are often not the next observations at all. Its ids stay as they are.
"""

import copy
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rbtool.buffers.leaves import Leaf, to_host
from rbtool.buffers.trees import flatten
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.forks import give_lock
from rbtool.data.steps import END_KEYS, EPISODE_ID, NEXT_OBSERVATION, OBSERVATION, Array, Key
from rbtool.transforms.nested import find

Data = TypeVar("Data")
_MARK = "_rbtool_origin"
_MOST_IDS = 1 << 16
_MOST_OPEN_UNDER_ONE_ID = 256
_PAIRS_TO_PROBE = 16


class Origin(NamedTuple):
    collector: str | None
    first_new_id: int = 0
    """The episodes from this id on begin in this batch."""


FINAL_IDS = Origin(None)
"""Marks a batch whose ids are to be stored as they are, such as those that the buffer gave out."""


def marked(batch: Data, origin: Origin) -> Data:
    if isinstance(batch, TensorDictBase):
        vars(batch)[_MARK] = tuple(origin)  # So that a pickled batch opens without rbtool.
    return batch


class _Run(NamedTuple):
    """Consecutive steps of one episode, with checksums of the observations at both ends."""

    given_id: int
    observation: int
    successor: int
    ends: bool


class _OpenEpisode(NamedTuple):
    stored_id: int
    collector: str | None
    successor: int


@dataclass
class _Write:
    """What a write changes in the record, once it has succeeded."""

    buffer: Any
    origin: Origin | None
    successors_follow: bool | None
    open: dict[int, list[_OpenEpisode]] = field(default_factory=dict)
    taken: set[int] = field(default_factory=set)

    # A remote buffer is asked each of these at most once.
    @cached_property
    def first_unused_id(self) -> int:
        return int(self.buffer.reserve_episode_ids(0))

    @cached_property
    def all_rows(self) -> int:
        return int(self.buffer.write_count)


class EpisodeIds:
    """One buffer's record of the episodes that are being written to it. It is never saved."""

    def __init__(self) -> None:
        self._open: dict[int, list[_OpenEpisode]] = {}
        """By the id that they were written with, the least recently written first."""
        self._successors_follow: bool | None = None
        """Whether each step's successor is the next one's observation, as far as is known."""
        self._last_rows: dict[int, int | None] = {}
        """The ids in use at the last scan, each with its newest row, and those written since."""
        self._ids_since_scan = 0
        self._others_rows_at_scan: int | None = None
        self._rows_written = 0
        self._resets: object = None
        self._lock: Any
        give_lock(self, "_lock")

    def __getstate__(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        give_lock(self, "_lock")

    def write(self, buffer: Any, data: Any, batched: bool, store: Callable[[Any], Data]) -> Data:
        """Call `store` with the data, or with a shallow copy of it that has other ids."""
        mark = vars(data).get(_MARK) if isinstance(data, TensorDictBase) else None
        origin = Origin(*mark) if mark else None
        if origin == FINAL_IDS or (not batched and self._successors_follow is False):
            return store(data)
        steps = _Steps.of(data, batched)
        if steps is None or not (steps.observations or origin):
            return store(data)
        with self._lock:
            if self._resets != (resets := buffer._resets()):
                self._open, self._others_rows_at_scan, self._resets = {}, None, resets
            follow = steps.successors_follow()
            write = _Write(buffer, origin, self._successors_follow if follow is None else follow)
            if write.successors_follow is not False or origin:
                runs, lengths = steps.runs(cut_at_jumps=bool(follow) and not origin)
                ids = self._number(runs, write)
                if ids != [run.given_id for run in runs]:
                    data = steps.with_ids(np.repeat(ids, lengths))
            result = store(data)
            self._commit(write, len(steps.order))
        return result

    def _number(self, runs: Sequence[_Run], write: _Write) -> list[int]:
        """The id to store for each run."""
        ids, fresh = [], 0
        for run in runs:
            if run.given_id not in write.open:
                write.open[run.given_id] = list(self._open.get(run.given_id, ()))
            if (stored_id := self._known_id(run, write)) is None:
                fresh += 1
                stored_id = -fresh  # Until they are all reserved at once.
            ids.append(stored_id)
            write.taken.add(stored_id)
            if not run.ends:
                collector = write.origin.collector if write.origin else None
                write.open[run.given_id].append(_OpenEpisode(stored_id, collector, run.successor))
        if not fresh:
            return ids
        # The ids that this write keeps are in no row yet, so they are reserved too.
        kept = max(max(ids) + 1 - write.first_unused_id, 0)
        before = write.buffer.reserve_episode_ids(kept + fresh) + kept - 1
        for episodes in write.open.values():
            episodes[:] = [
                one if one.stored_id >= 0 else one._replace(stored_id=before - one.stored_id)
                for one in episodes
            ]
        ids = [one if one >= 0 else before - one for one in ids]
        write.taken = set(ids)
        return ids

    def _known_id(self, run: _Run, write: _Write) -> int | None:
        """The id of the episode that a run goes on with, or its own. None if it needs a new one."""
        origin, waiting = write.origin, write.open[run.given_id]
        if origin and run.given_id >= origin.first_new_id:
            return None
        possible = [e for e in waiting if not origin or e.collector in (None, origin.collector)]
        followed = [one for one in possible if one.successor == run.observation]
        if followed and write.successors_follow is None:
            write.successors_follow = True
        for episode in followed[:1] or ([] if write.successors_follow else possible[-1:]):
            waiting.remove(episode)
            return episode.stored_id
        if not (write.successors_follow or origin):
            return run.given_id
        is_free = run.given_id not in write.taken and self._is_free_for(run, write)
        return run.given_id if is_free else None

    def _is_free_for(self, run: _Run, write: _Write) -> bool:
        """Whether no row has the run's id, or it goes on from a row that came by another way."""
        buffer = write.buffer
        others_rows = write.all_rows - self._rows_written
        if others_rows != self._others_rows_at_scan:
            if run.given_id >= write.first_unused_id:
                return True
            slots, ids = buffer._stored_ids()
            self._last_rows = dict(zip(ids.tolist(), slots.tolist(), strict=True))
            self._last_rows |= {one.stored_id: None for own in self._open.values() for one in own}
            self._others_rows_at_scan, self._ids_since_scan = others_rows, 0
        if (slot := self._last_rows.get(run.given_id)) is None:
            return run.given_id not in self._last_rows
        row = _Steps.of(buffer.storage.get(slot), batched=False)
        return any(
            (last.given_id, last.successor, last.ends) == (run.given_id, run.observation, False)
            for last in (row.runs(cut_at_jumps=False)[0] if row else ())
        )

    def _commit(self, write: _Write, rows: int) -> None:
        self._successors_follow = write.successors_follow
        if not write.taken:  # The ids were not looked at, so the next scan must find them.
            return
        self._rows_written += rows
        for given_id, episodes in write.open.items():
            self._open.pop(given_id, None)
            if episodes:
                self._open[given_id] = episodes[-_MOST_OPEN_UNDER_ONE_ID:]
        if len(self._open) > 2 * _MOST_IDS:
            self._open = dict(list(self._open.items())[-_MOST_IDS:])
        if self._others_rows_at_scan is not None:
            self._ids_since_scan += len(write.taken - self._last_rows.keys())
            self._last_rows |= dict.fromkeys(write.taken)
            if self._ids_since_scan > _MOST_IDS:  # A ring has dropped many of them by now.
                self._last_rows, self._others_rows_at_scan = {}, None


class _Steps:
    """The fields of a write that tell its episodes apart, with one flat row for each step."""

    def __init__(
        self, data: Any, ids: Array, observations: list[tuple[Leaf, Leaf]], ends: Array | None
    ) -> None:
        self.data, self.ids, self._ends = data, ids, ends
        self.observations = observations
        """Each part of the observation, with its successor."""
        order = ids.argsort(kind="stable")
        self.order = order[ids[order] >= 0] if ids.item(order.item(0)) < 0 else order
        """The rows, id after id, without a collector's padding."""

    @classmethod
    def of(cls, data: Any, batched: bool) -> Self | None:
        """None unless these are steps with a whole number each as their id."""
        if batched and isinstance(data, list):
            return cls._of_items(data)
        given = find(data, EPISODE_ID) if isinstance(data, TensorDictBase | dict) else None
        if not isinstance(given, torch.Tensor | np.ndarray | np.integer | int):
            return None
        ids = to_host(given)
        is_unfolded = batched and ids.ndim > 1 and getattr(data, "names", [""])[-1:] == ["time"]
        count = data.numel() if is_unfolded else len(ids) if batched and ids.ndim else 1
        if ids.dtype.kind not in "iu" or ids.itemsize < 4 or not 0 < count == ids.size:
            return None
        # The observations of a lazy stack may differ in shape.
        is_lazy = isinstance(data, LazyStackedTensorDict)
        observations = [] if is_lazy else _observations(data, count, batched)
        steps = cls(data, ids.reshape(-1), observations, None)
        return steps if len(steps.order) else None

    @classmethod
    def _of_items(cls, items: list[Any]) -> Self | None:
        """Each item's observations are stood in for by their checksums, so shapes may differ."""
        runs = []
        for item in items:
            step = cls.of(item, batched=False)
            if step is None or not step.observations:
                return None
            runs += step.runs(cut_at_jumps=False)[0]
        if not runs:
            return None
        ids, observations, successors, ends = map(np.array, zip(*runs, strict=True))
        return cls(items, ids, [(observations[:, None], successors[:, None])], ends)

    def successors_follow(self) -> bool | None:
        """Whether most steps lead to the next of their episode. None if there is no such pair."""
        if len(self.order) == 1:
            return None
        pairs = self._goes_on().nonzero()[0]
        probed = pairs[:: -(-len(pairs) // _PAIRS_TO_PROBE) or 1]
        if not len(probed):
            return None
        return 2 * int(np.count_nonzero(self._follows(probed))) > len(probed)

    def runs(self, cut_at_jumps: bool) -> tuple[list[_Run], list[int]]:
        """In the order of `order`, with their lengths."""
        order, stops = self.order, [len(self.order)]
        if len(order) > 1:
            goes_on = self._goes_on()
            if cut_at_jumps:
                pairs = goes_on.nonzero()[0]
                size = rows_per_chunk(sum(own[0].nbytes for own, _ in self.observations))
                for part in (pairs[start : start + size] for start in range(0, len(pairs), size)):
                    goes_on[part] = self._follows(part)
            stops = [*((~goes_on).nonzero()[0] + 1).tolist(), *stops]
        runs, lengths, ends = [], [], self._end_flags()
        for start, stop in zip([0, *stops], stops, strict=False):
            first, last = order.item(start), order.item(stop - 1)
            checksums = self._checksum(0, first), self._checksum(1, last)
            runs.append(_Run(self.ids.item(first), *checksums, ends.item(last)))
            lengths.append(stop - start)
        return runs, lengths

    def with_ids(self, ordered_ids: Array) -> Any:
        ids = self.ids.copy()
        ids[self.order] = ordered_ids
        if isinstance(self.data, list):
            return [_with_ids(item, ids[n : n + 1]) for n, item in enumerate(self.data)]
        return _with_ids(self.data, ids)

    def _goes_on(self) -> Array:
        """For each row in `order` but the last, whether ids and flags join it to the next."""
        ids = self.ids[self.order]
        goes_on: Array = (ids[1:] == ids[:-1]) & ~self._end_flags()[self.order[:-1]]
        return goes_on

    def _follows(self, pairs: Array) -> Array:
        """For these places in `order`, whether the successor is the next row's observation."""
        follows = np.ones(len(pairs), bool)
        earlier, later = self.order[pairs], self.order[pairs + 1]
        for observations, successors in self.observations:
            # As bytes, so that NaN equals itself.
            ours = np.ascontiguousarray(to_host(observations[later]))
            theirs = np.ascontiguousarray(to_host(successors[earlier]))
            as_bytes = f"V{ours[0].nbytes}"
            follows &= (ours.view(as_bytes) == theirs.view(as_bytes))[:, 0]
        return follows

    def _checksum(self, side: int, row: int) -> int:
        if isinstance(self.data, list):
            return int(self.observations[0][side][row, 0])
        checksum = 0
        for pair in self.observations:
            checksum = zlib.crc32(to_host(pair[side][row]).tobytes(), checksum)
        return checksum

    def _end_flags(self) -> Array:
        if self._ends is None:
            self._ends = np.zeros(len(self.ids), bool)
            for key in END_KEYS:
                if (given := find(self.data, key)) is not None:
                    flags = to_host(given)
                    if flags.size == len(self.ids) and flags.dtype.kind in "biuf":
                        np.logical_or(self._ends, flags.reshape(-1), out=self._ends)
        return self._ends


def _observations(data: Any, count: int, batched: bool) -> list[tuple[Leaf, Leaf]]:
    """The parts of the observation that are numbers and have a successor of their kind."""
    ours: dict[Key, Any] = {}
    theirs: dict[Key, Any] = {}
    flatten(find(data, OBSERVATION), batched, (), ours)
    flatten(find(data, NEXT_OBSERVATION), batched, (), theirs)
    found = []
    for key in sorted(ours.keys() & theirs.keys()):
        own, successor = (
            one if isinstance(one, torch.Tensor) else np.asarray(one, _dtype_of(one))
            for one in (ours[key], theirs[key])
        )
        size = own.numel() if isinstance(own, torch.Tensor) else own.size
        if own.dtype == successor.dtype != object and size and not size % count:
            found.append((own.reshape(count, -1), successor))
    return [(own, other.reshape(own.shape)) for own, other in found if other.nbytes == own.nbytes]


def _dtype_of(value: Any) -> Any:
    return None if isinstance(value, np.ndarray | int | float) else object


def _with_ids(data: Any, ids: Array) -> Any:
    """A shallow copy, whose ids are of the kind that the data's were."""
    given = find(data, EPISODE_ID)
    shaped = ids.astype(to_host(given).dtype).reshape(np.shape(given))
    new: Any
    if isinstance(given, torch.Tensor):
        new = torch.from_numpy(shaped).to(given.device)
    else:
        new = shaped.item() if isinstance(given, int) else shaped[()]
    if isinstance(data, TensorDictBase):
        return data.clone(recurse=False).set(EPISODE_ID, new)
    group, name = EPISODE_ID
    return {**data, group: {**data[group], name: new}}

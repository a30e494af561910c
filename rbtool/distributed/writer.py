"""A remote buffer's writer: it picks each row's shard, so that every episode stays on one."""

import copy
import dataclasses
import threading
import time
import uuid
import zlib
from collections.abc import Collection, Iterable
from typing import Any, Self

import numpy as np

from rbtool.buffers.rows import Rows, encode_rows, matches, reconcile
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.tensors import to_host
from rbtool.buffers.trees import Tree
from rbtool.collectors.episodes import StepTally
from rbtool.data.steps import END_KEYS, EPISODE_ID_KEYS, Array, Steps, count_rows, one_per_row
from rbtool.distributed.actors import ShardActors
from rbtool.distributed.shard import Receipt, RowFormat, by_shard
from rbtool.errors import JobError
from rbtool.options import CountOrZero, checked


class EpisodeRouter:
    """Gives each row a number that its whole episode shares, going by the sampler's keys.

    An episode id is its own number, so all writers agree without asking each other. Without ids,
    the episodes that end flags divide take turns. Without those too, single rows do.
    """

    def __init__(self, sampler: Any, turn: int = 0) -> None:
        traj_key, end_key = getattr(sampler, "traj_key", None), getattr(sampler, "end_key", None)
        self._id_keys = [traj_key] if traj_key else list(EPISODE_ID_KEYS)
        self._end_keys = [end_key] if end_key else list(END_KEYS)
        self.turn = turn
        """Where rows have no ids, the number of the episode that is under way."""

    def number(self, columns: Steps) -> tuple[Array, int]:
        """Return each row's number, and how many last rows are of an open episode without an id."""
        for key in self._id_keys:
            if (ids := one_per_row(columns, key)) is not None:
                return _as_numbers(ids), 0
        flags = [one != 0 for k in self._end_keys if (one := one_per_row(columns, k)) is not None]
        ends = np.any(flags, axis=0) if flags else np.ones(count_rows(columns), bool)
        episodes = self.turn + np.cumsum(ends) - ends
        self.turn += int(np.count_nonzero(ends))
        return episodes, int(np.count_nonzero(episodes == self.turn))


def _as_numbers(ids: Array) -> Array:
    if ids.dtype.kind in "biu":
        return ids.astype(np.int64)
    # Python's own hash of a string differs from process to process.
    return np.array([zlib.crc32(str(one).encode()) for one in ids.tolist()], np.int64)


def shard_of(episodes: Array, num_shards: int, lost: Collection[int]) -> Array:
    """Return each episode's shard, which changes only if that shard is lost. One must survive."""
    homes = episodes % num_shards
    shards = homes.copy()
    for attempt in range(num_shards - 1 if lost else 0):
        moving = np.isin(shards, list(lost))
        # Each episode tries the others in an order of its own, so the survivors share the load.
        steps = 1 + (episodes[moving] // num_shards + attempt) % (num_shards - 1)
        shards[moving] = (homes[moving] + steps) % num_shards
    return shards


def rows_to_send(rows: Rows, places: Array) -> Rows:
    """Return some of the rows without their tree, which travels in the `RowFormat`."""
    is_all = len(places) == rows.count
    columns = {key: column if is_all else column[places] for key, column in rows.columns.items()}
    return Rows(columns, len(places), needs_ids=rows.needs_ids)


class WriteHandle:
    """Writes to the shards. The buffer has one, and gives one to each of a collector's workers.

    Args:
        receipt: What a worker has written so far. The buffer's own handle has none.
    """

    def __init__(
        self, shards: ShardActors, sampler: Any, turn: int = 0, receipt: Receipt | None = None
    ) -> None:
        self._shards, self._sampler, self._receipt = shards, sampler, receipt
        self._lock = threading.RLock()
        self._next_stamp = self._lowest_id = 0
        self.is_retired = False
        self.restart(turn)

    @classmethod
    def for_worker(cls, shards: ShardActors, sampler: Any, number: int) -> Self:
        blank = copy.copy(sampler)
        blank.on_reset()  # A pass in progress is as large as the buffer.
        return cls(shards.silent_copy(), blank, number, Receipt(uuid.uuid4().hex))

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteHandle, (self._shards, self._sampler, self.router.turn, self._receipt)

    def restart(self, turn: int = 0) -> None:
        """Start afresh, because the shards have been emptied or loaded."""
        self.router = EpisodeRouter(self._sampler, turn)
        self._form: RowFormat | None = None

    @checked
    def reserve_episode_ids(self, count: CountOrZero) -> int:
        """Reserve `count` consecutive ids that are unique in the buffer, and return the first."""
        # Other writers may have put ids of their own on any shard.
        unused = [status.next_episode_id for status in self._shards.ask_all("status").values()]
        first = self._shards.ask_first("reserve", count, max(self._lowest_id, *unused))
        self._lowest_id = max(self._lowest_id, first + count)
        return first

    def write(self, steps: Steps) -> None:
        """Write a chunk of steps, and return once the shards hold them."""
        if count := count_rows(steps):
            tree = Tree.of_steps({key: rows.dtype for key, rows in steps.items()})
            self.append(Rows(dict(steps), count, tree))

    def retire(self) -> StepTally:
        """Have the shards refuse this writer and its copies, and return all that it has written."""
        assert self._receipt is not None
        self.is_retired = True
        try:
            receipts = self._shards.ask_all("retire", self._receipt.writer).values()
        except JobError:
            return StepTally()
        before = max(receipt.before for receipt in receipts)
        return sum((receipt.taken for receipt in receipts if receipt.before == before), before)

    def encode(self, data: Any, batched: bool) -> Rows:
        """Return a user's item or batch as rows on the host."""
        form = self._form
        rows = encode_rows(data, batched, form and form.layout)
        if form is not None and not matches(rows.columns, form.layout):
            # Another handle may have emptied the buffer, which would make this its first write.
            rows.tree = encode_rows(data, batched, None).tree
        rows.tree = rows.tree or (form and form.tree)
        rows.columns = {key: to_host(column) for key, column in rows.columns.items()}
        return rows

    def append(self, rows: Rows) -> Array:
        """Send rows to their episodes' shards, and return each row's index."""
        with self._lock:
            form = self._require_fit(rows)
            episodes, open_rows = self.router.number(rows.columns)
            # Stamps order the rows of different shards in a save, and only ever rise here.
            stamps = max(self._next_stamp, time.time_ns()) + np.arange(rows.count)
            self._next_stamp = stamps.item(-1) + 1
            # An open episode without an id goes last, or rows from a lost shard would continue it.
            cut = rows.count - (open_rows if len(self._shards) > 1 else 0)
            index = np.empty(rows.count, np.int64)
            for waiting in np.split(np.arange(rows.count), [cut]):
                while len(waiting):
                    waiting = self._send(form, rows, waiting, episodes, stamps, index)
            if (receipt := self._receipt) is not None:
                self._receipt = receipt._replace(before=receipt.before + StepTally.of(rows.columns))
        return index

    def assign(self, rows: Rows, owners: Array, slots: Array) -> None:
        """Write rows over those in these slots of these shards."""
        form, places = self._require_fit(rows), by_shard(owners)
        arguments = {k: (form, rows_to_send(rows, own), slots[own]) for k, own in places.items()}
        self.spread_highest(self._shards.ask("assign", arguments).values())

    def spread_highest(self, priorities: Iterable[float]) -> None:
        """Tell all shards of a new highest priority, since that is where new rows start."""
        highest = max(priorities, default=0.0)
        if highest and len(self._shards) > 1:
            self._shards.ask_all("raise_highest", highest)

    def _send(
        self,
        form: RowFormat,
        rows: Rows,
        waiting: Array,
        episodes: Array,
        stamps: Array,
        index: Array,
    ) -> Array:
        """Send the `waiting` rows, fill in their `index`, and return those whose shard is lost."""
        owners = shard_of(episodes[waiting], len(self._shards), self._shards.lost)
        places = {shard: waiting[own] for shard, own in by_shard(owners).items()}
        arguments = {
            shard: (form, rows_to_send(rows, own), stamps[own], self._receipt)
            for shard, own in places.items()
        }
        replies = self._shards.ask("write", arguments)
        for shard, (written, _) in replies.items():
            index[places.pop(shard)] = written
        self.spread_highest(highest for _, highest in replies.values())
        return np.sort(np.concatenate([waiting[:0], *places.values()]))

    def _require_fit(self, rows: Rows) -> RowFormat:
        """Refuse here what a shard would refuse, so that no other shard takes its part."""
        sampler, form = self._sampler, self._form
        if isinstance(sampler, PrioritizedSampler):
            sampler.first_priorities(rows.columns.get(sampler.priority_key), rows.count)
        if form is None or not matches(rows.columns, form.layout):
            form = self._shards.ask_first("agree", RowFormat(rows.tree, rows.layout()))
            trial = dataclasses.replace(rows, columns=dict(rows.columns), unstored={})
            reconcile(trial, form.layout, sampler.optional_fields())
            self._form = form
        return form

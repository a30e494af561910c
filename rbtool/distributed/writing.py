"""Writing to the shards, from the learner or straight from a collector's worker."""

import copy
import dataclasses
import threading
import time
import uuid
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from rbtool.buffers.rows import Rows, encode_rows, matches, reconcile
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.tensors import to_host
from rbtool.buffers.trees import Tree
from rbtool.collectors.episodes import StepTally
from rbtool.data.steps import Array, Steps, count_rows
from rbtool.distributed.actors import Shards
from rbtool.distributed.indices import by_shard, to_index
from rbtool.distributed.receipts import Receipt, committed
from rbtool.distributed.routing import Router, place
from rbtool.distributed.shard import RowFormat
from rbtool.errors import JobError, require_count


class WriteHandle:
    """One writer's way to the shards. It is small, and can be sent to a Ray task or actor."""

    def __init__(
        self,
        shards: Shards,
        sampler: Any,
        turn: int = 0,
        lowest_id: int = 0,
        receipt: Receipt | None = None,
    ) -> None:
        self._shards, self._sampler, self._lowest_id = shards, sampler, lowest_id
        self._receipt = receipt
        self._lock = threading.RLock()
        self._stamp = 0
        self.is_retired = False
        self.restart(router_for(sampler, turn))

    @classmethod
    def for_worker(cls, shards: Shards, sampler: Any, number: int, lowest_id: int) -> Self:
        pattern = copy.copy(sampler)
        pattern.on_reset()  # A pass in progress is as large as the buffer.
        return cls(shards, pattern, number, lowest_id, Receipt(uuid.uuid4().hex, StepTally()))

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.turn, self._lowest_id, self._receipt
        return WriteHandle, (self._shards, self._sampler, *state)

    def reserve_episode_ids(self, count: int) -> int:
        """Reserve `count` consecutive ids that are unique in the buffer, and return the first."""
        require_count("count", count, minimum=0)
        first = self._shards.ask_first("reserve", int(count), self._lowest_id)
        self.avoid_ids_below(first + int(count))
        return first

    def write(self, steps: Steps) -> None:
        """Write arrays by their keys, as tuples. It returns once the shards hold them."""
        if count := count_rows(steps):
            tree = Tree.of_steps({key: rows.dtype for key, rows in steps.items()})
            self.append(Rows(dict(steps), count, tree))

    def retire(self) -> StepTally:
        """Have the shards refuse this writer and its copies. Returns what it has committed."""
        assert self._receipt is not None
        self.is_retired = True
        try:
            return committed(self._shards.ask_all("retire", self._receipt.writer).values())
        except JobError:
            return StepTally()

    # For the buffer itself

    @property
    def turn(self) -> int:
        """Where rows have no ids, the number of the episode that is under way."""
        return self._router.turn

    def avoid_ids_below(self, lowest: int) -> None:
        self._lowest_id = max(self._lowest_id, lowest)

    def restart(self, router: Router) -> None:
        """The shards have been emptied or loaded."""
        self._router = router
        self._form: RowFormat | None = None

    def encode(self, data: Any, batched: bool) -> Rows:
        form = self._form
        rows = encode_rows(data, batched, form and form.layout)
        if form is not None and not matches(rows.columns, form.layout):
            # Another handle may have emptied the buffer, which would make this its first write.
            rows.tree = encode_rows(data, batched, None).tree
        rows.tree = rows.tree or (form and form.tree)
        rows.columns = {key: to_host(column) for key, column in rows.columns.items()}
        return rows

    def append(self, rows: Rows) -> Array:
        """Returns each row's index."""
        with self._lock:
            form = self._checked(rows)
            episodes = self._router.episodes(rows.columns)
            # Stamps order the rows of different shards in a save, and only ever rise here.
            stamps = max(self._stamp, time.time_ns()) + np.arange(rows.count)
            self._stamp = stamps.item(-1) + 1
            # Rows that come from a lost shard would seem to continue an open episode before them.
            held = self._router.open_rows(rows.columns, episodes) if len(self._shards) > 1 else 0
            index = np.empty(rows.count, np.int64)
            for waiting in np.split(np.arange(rows.count), [rows.count - held]):
                while len(waiting):
                    waiting = self._send(form, rows, waiting, episodes, stamps, index)
            if (receipt := self._receipt) is not None:
                self._receipt = receipt._replace(before=receipt.before + StepTally.of(rows.columns))
        return index

    def assign(self, rows: Rows, owners: Array, slots: Array) -> None:
        form, parts = self._checked(rows), by_shard(owners)
        arguments = {k: (form, part_of(rows, own), slots[own]) for k, own in parts.items()}
        self.spread_highest(self._shards.ask("assign", arguments).values())

    def spread_highest(self, priorities: Iterable[float]) -> None:
        """A new row starts at the highest priority that any shard has seen."""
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
        """Fills in `index` for the `waiting` rows that arrive, and returns those that do not."""
        shards = self._shards
        homes = by_shard(place(episodes[waiting], len(shards), shards.lost))
        parts = {shard: waiting[places] for shard, places in homes.items()}
        arguments = {
            shard: (form, part_of(rows, own), stamps[own], self._receipt)
            for shard, own in parts.items()
        }
        replies = shards.ask("write", arguments)
        for shard, (slots, _) in replies.items():
            index[parts.pop(shard)] = to_index(shard, slots, len(shards))
        self.spread_highest(highest for _, highest in replies.values())
        return np.sort(np.concatenate([waiting[:0], *parts.values()]))

    def _checked(self, rows: Rows) -> RowFormat:
        """Refuse here what a shard would, so that no other takes its part of the rows."""
        sampler, form = self._sampler, self._form
        if isinstance(sampler, PrioritizedSampler):
            sampler.first_priorities(rows.columns.get(sampler.priority_key), rows.count)
        if form is None or not matches(rows.columns, form.layout):
            form = self._shards.ask_first("agree", RowFormat(rows.tree, rows.layout()))
            trial = dataclasses.replace(rows, columns=dict(rows.columns), unstored={})
            reconcile(trial, form.layout, sampler.optional_fields())
            self._form = form
        return form


def router_for(sampler: Any, turn: int = 0) -> Router:
    return Router(getattr(sampler, "traj_key", None), getattr(sampler, "end_key", None), turn)


def part_of(rows: Rows, places: Array) -> Rows:
    """Without the tree, which travels in the form."""
    whole = len(places) == rows.count
    columns = {key: column if whole else column[places] for key, column in rows.columns.items()}
    return Rows(columns, len(places), needs_ids=rows.needs_ids)

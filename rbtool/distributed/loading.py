"""Dealing a save's rows out to the shards, which keep their old ones until all have arrived."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rbtool.buffers.rows import Rows, layout_of
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.snapshots import Snapshot, warn_of_dropped_priorities
from rbtool.buffers.storages.columns import row_bytes
from rbtool.buffers.storages.ring import Ring
from rbtool.buffers.trees import Tree
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, count_rows
from rbtool.distributed.actors import Shards
from rbtool.distributed.indices import by_shard, to_index
from rbtool.distributed.recipe import Recipe
from rbtool.distributed.routing import Router, place
from rbtool.distributed.saving import owners_dtype
from rbtool.distributed.shard import RowFormat
from rbtool.distributed.writing import part_of, router_for
from rbtool.errors import InputError


@dataclass
class Loaded:
    router: Router
    owners: Array
    """The shard that each saved row went to."""
    highest: float
    rings: dict[int, Ring]
    pending: Array | None
    """The rest of the saved pass, if it is of use to the sampler."""


class Dealing:
    def __init__(
        self, shards: Shards, recipe: Recipe, snapshot: Snapshot, types: Iterable[type]
    ) -> None:
        self._shards, self._recipe, self._snapshot = shards, recipe, snapshot
        self._count = count_rows(dict(snapshot.columns))
        self._storage = snapshot.parts.get("storage", {}).get("state", {})
        self._sampler = snapshot.parts.get("sampler", {}).get("state", {})
        self._form = self._saved_form(types) if self._count else None
        appended, size = self._storage.get("appended", self._count), self._storage.get("max_size")
        self._first_slot = (appended - self._count) % (size or self._count or 1)

    def run(self, episodic: bool, next_episode_id: int) -> Loaded:
        self._snapshot.verify()
        warn_of_dropped_priorities(self._recipe.sampler, self._sampler)
        shards, saved = self._shards, self._storage
        next_episode_id = max(next_episode_id, saved.get("next_episode_id", 0))
        flags = episodic and saved.get("episodic", True), saved.get("needs_ids", False)

        def load(name: str) -> Loaded:
            loaded = self._deal(name)
            ending = name, self._form, next_episode_id, loaded.highest, *flags
            loaded.rings = shards.ask_all("finish_load", *ending)
            return loaded

        loaded = shards.run_transfer(load)
        if (held := sum(ring.length for ring in loaded.rings.values())) < self._count:
            loaded.pending = None
            warnings.warn(
                f"The shards hold {held:,} of the {self._count:,} rows, since each has its own "
                "share of max_size. Raise that, or leave it out, to hold them all.",
                stacklevel=4,
            )
        return loaded

    def _saved_form(self, types: Iterable[type]) -> RowFormat:
        if not self._storage.get("regular", True):
            raise InputError(
                "The saved rows differ in shape, which only a list storage can hold, and that "
                "cannot be sharded. Load them with ReplayBuffer.load."
            )
        layout = layout_of(self._snapshot.columns)
        if saved := self._storage.get("tree"):
            tree = Tree.from_json(saved, list(types))
            tree.expect_fields(self._snapshot.columns, batch_dims=1)
            return RowFormat(tree, layout)
        return RowFormat(Tree.of_steps({key: dtype for key, (dtype, _) in layout.items()}), layout)

    def _deal(self, name: str) -> Loaded:
        shards, sampler, count = self._shards, self._recipe.sampler, self._count
        lost, router = shards.lost, router_for(sampler)
        shards.ask_each("begin_load", dict.fromkeys(shards.survivors(), (name,)))
        is_prioritized = isinstance(sampler, PrioritizedSampler)
        by_slot = self._sampler.get("rows.priority") if is_prioritized else None
        pending = self._pending_rows()
        highest = self._sampler.get("highest", 0.0) if is_prioritized else 0.0
        owners = np.zeros(count, owners_dtype(len(shards)))
        index = np.zeros(0 if pending is None else count, np.int64)
        size = rows_per_chunk(row_bytes(self._form.layout) if self._form else 0)
        for start in range(0, count, size):
            numbers = np.arange(start, min(start + size, count))
            columns = self._snapshot.columns.items()
            rows = Rows({k: np.asarray(c[start : start + size]) for k, c in columns}, len(numbers))
            owners[numbers] = place(router.episodes(rows.columns), len(shards), lost)
            parts, arguments = by_shard(owners[numbers]), {}
            for shard, own in parts.items():
                saved_slots = (self._first_slot + numbers[own]) % count
                priorities = None if by_slot is None else by_slot[saved_slots]
                # As stamps, the rows' numbers put them ahead of any later write.
                arguments[shard] = name, self._form, part_of(rows, own), numbers[own], priorities
            for shard, (slots, own_highest) in shards.ask_each("load_rows", arguments).items():
                highest = max(highest, own_highest if by_slot is None else 0.0)
                if pending is not None:
                    index[numbers[parts[shard]]] = to_index(shard, slots, len(shards))
        return Loaded(router, owners, highest, {}, None if pending is None else index[pending])

    def _pending_rows(self) -> Array | None:
        sampler, count = self._recipe.sampler, self._count
        slots = self._sampler.get(sampler.entry) if isinstance(sampler, PassSampler) else None
        if slots is None or not len(slots):
            return None
        rows = (np.asarray(slots) - self._first_slot) % count
        if "pass_began" in self._sampler:  # A later row in an episode's slot is another episode.
            first = self._storage.get("appended", count) - count
            rows = rows[first + rows < self._sampler["pass_began"]]
        return rows


def learner_parts(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved parts, without the state that refers to rows or slots."""
    parts = dict(saved)
    if sampler := parts.get("sampler"):
        state = {k: v for k, v in sampler["state"].items() if not k.startswith(("rows.", "slots."))}
        parts["sampler"] = sampler | {"state": state}
    return parts

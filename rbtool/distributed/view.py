"""Reading the shards' rows as those of one storage."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rbtool.buffers.storages.ring import as_key, as_slots
from rbtool.buffers.tensors import to_host
from rbtool.buffers.trees import Tree
from rbtool.data.steps import Array, Key, Steps, dotted
from rbtool.distributed.actors import Shards
from rbtool.distributed.indices import SPAN, by_shard, from_index, from_positions
from rbtool.distributed.pieces import join_fields
from rbtool.distributed.shard import Status
from rbtool.errors import nearest


class StorageView:
    """Takes the indices that writes and samples give, and positions counted shard after shard."""

    holds_items = False

    def __init__(self, shards: Shards, max_size: int | None) -> None:
        self._shards, self.max_size = shards, max_size

    def __len__(self) -> int:
        return sum(status.length for status in self.statuses().values())

    def __repr__(self) -> str:
        return f"StorageView({len(self._shards)} shards, max_size={self.max_size})"

    def __getitem__(self, index: Any) -> Any:
        return self.read_index(index, lambda rows: rows)

    def read_index(self, index: Any, change: Callable[[Any], Any]) -> Any:
        """`self[index]`, with whole rows passed through `change`."""
        if (key := as_key(index)) is not None:
            return self._get_field(key)
        index, *inner = index if isinstance(index, tuple) else (index,)
        tree, leaves, shape = self._read(index, ())
        rows = change(tree.build(leaves, shape))
        return rows[(slice(None),) * len(shape) + tuple(inner)] if inner else rows

    def statuses(self) -> dict[int, Status]:
        return self._shards.ask_all("status")

    def row_bytes(self) -> int:
        return max(status.row_bytes for status in self.statuses().values())

    def locate(self, index: Any) -> tuple[Array, Array]:
        """The shard and the slot of each row, in the index's shape."""
        shards, given = self._shards, to_host(index)
        is_named = np.zeros(given.shape, bool)
        if given.dtype.kind in "iu" and len(shards) > 1:
            is_named = given.astype(np.int64) >= SPAN
            if is_named.all():
                return from_index(given.astype(np.int64), len(shards))
        lengths = np.zeros(len(shards), np.int64)
        for shard, status in self.statuses().items():
            lengths[shard] = status.length
        positions = np.where(is_named, 0, given) if is_named.any() else index
        found = from_positions(as_slots(positions, int(lengths.sum())), lengths)
        found = np.where(is_named, given, found) if is_named.any() else found
        return from_index(np.asarray(found), len(shards))

    def require_surviving(self, owners: Array) -> None:
        if gone := self._shards.lost.intersection(np.unique(owners).tolist()):
            raise IndexError(f"Some of those rows were on shard {min(gone)}, which is lost.")

    def get(self, index: Any) -> Any:
        """Copies of filled rows, of the kind that was written, with the index's shape."""
        tree, leaves, shape = self._read(index, ())
        return tree.build(leaves, shape)

    def _get_field(self, key: Key) -> Any:
        """One field of all rows."""
        tree, leaves, shape = self._read(slice(None), key)
        if (part := tree.find(key)) is None:
            known = map(dotted, self._read(slice(1), ())[1])
            raise KeyError(f"The rows have no '{dotted(key)}'. {nearest(dotted(key), known)}")
        return part.build(leaves, shape)

    def field(self, key: Key, slots: Array | slice) -> Array | None:
        """One field of some rows, as an array. None if the rows have no such field."""
        return self._read(slots, key)[1].get(key)

    def _read(self, index: Any, root: Key) -> tuple[Tree, Steps, tuple[int, ...]]:
        while True:
            lost, (owners, slots) = self._shards.lost, self.locate(index)
            self.require_surviving(owners)
            places = by_shard(owners.reshape(-1)) or {self._filled_shard(): slots.reshape(-1)}
            arguments = {k: (slots.reshape(-1)[own], root) for k, own in places.items()}
            replies = list(self._shards.ask("read", arguments).values())
            if lost == self._shards.lost:  # Or the positions have moved.
                break
        leaves = join_fields([one for _, one in replies], np.concatenate(list(places.values())))
        shaped = {
            key: rows.reshape((*slots.shape, *rows.shape[1:])) for key, rows in leaves.items()
        }
        return replies[0][0], shaped, slots.shape

    def _filled_shard(self) -> int:
        for shard, status in self.statuses().items():
            if status.length:
                return shard
        raise IndexError("The storage has no rows yet.")

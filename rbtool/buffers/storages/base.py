"""What every storage offers to users and to the other parts."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from rbtool.buffers.devices import resolve_device
from rbtool.buffers.leaves import Leaf, to_host
from rbtool.buffers.part import Listener, Part
from rbtool.buffers.rows import Layout, Rows, encode_rows, matches, reconcile
from rbtool.buffers.saving import SaveMark
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages import copying, writing
from rbtool.buffers.storages.columns import Columns, Pools, row_bytes
from rbtool.buffers.storages.episodes import StorageEpisodes
from rbtool.buffers.storages.indexing import as_slots, read_index, require_slot_for_each
from rbtool.buffers.storages.listeners import Listeners
from rbtool.buffers.storages.pools import Pool
from rbtool.buffers.storages.ring import Ring
from rbtool.buffers.storages.sharing import SharedFile, require_shareable, share
from rbtool.buffers.trees import CPU, Tree
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.frames import Framing
from rbtool.data.limits import capacity_for
from rbtool.data.locks import give_lock
from rbtool.data.steps import Array, Key, Steps, concatenate
from rbtool.errors import require_count


class Storage(Part):
    """Holds rows, one array per field. A subclass says where, by implementing `allocate`.

    Users rely on `get`, `set`, `[]`, `len` and the saving methods. The rest is for the other parts.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        device: Where rows come back. "auto" is the device of the first write.
    """

    role = "storage"
    holds_items: ClassVar[bool] = False
    """Whether its one column is of whole items, rather than a column for each field."""
    sees_all_changes: ClassVar[bool] = True
    """False where the user may change the rows directly, so that every save must be whole."""

    ring: Ring
    columns: Columns
    episodes: StorageEpisodes
    lock: Any
    listeners: Listeners
    framing = Framing()
    """Which fields are kept as frames: in saves, and here if `new_pool` gives a place for them."""
    _only_extras = False

    def __init__(self, max_size: int | None = None, *, device: str | torch.device = "cpu") -> None:
        if isinstance(max_size, float) and max_size.is_integer():
            max_size = int(max_size)  # As in 1e6.
        if max_size is not None:
            require_count("max_size", max_size)
        self.max_size = max_size and int(max_size)
        self.device = None if device == "auto" else _row_device(resolve_device(device))
        self.tree: Tree | None = None
        self.episodic = True
        """False once a writer has picked single steps out of their episodes."""
        self.needs_ids = False
        """True once environments have been written side by side, which flags cannot tell apart."""
        self.resets = 0
        """How often it has been emptied or loaded."""
        self.save_mark: SaveMark | None = None
        self._shared: SharedFile | None = None
        self._pid = os.getpid()
        self._start(Ring(self.max_size), Columns({}))

    @abstractmethod
    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        """For each field, an array of `capacity` rows with the dtype and shape in `layout`."""

    def new_pool(self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Pool | None:
        """A place for the frames of `capacity` rows. With None, their fields are plain arrays."""
        return None

    def __len__(self) -> int:
        with self.lock:
            return self.ring.length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows, max_size={self.max_size})"

    # Reading

    def get(self, index: Any) -> Any:
        """Copies of filled rows, of the kind that was written, with the index's shape."""
        with self.lock:
            slots = self.ring.locate(as_slots(index, self.ring.length))
            if self.tree is None:
                raise IndexError("The storage has no rows yet.")
            if slots.ndim:
                return self.tree.build(self.columns.gather(slots), slots.shape, self.device)
            leaves = {key: rows[0, ...] for key, rows in self.columns.gather(slots[None]).items()}
            return self.tree.build(leaves, (), self.device)

    def get_unchecked(self, slots: Array) -> Any:
        """As `get`, for a batch of slots that are known to be filled. Hold the lock."""
        assert self.tree is not None
        leaves = self.columns.gather(self.ring.locate(slots))
        return self.tree.build(leaves, slots.shape, self.device)

    def __getitem__(self, index: Any) -> Any:
        with self.lock:
            return read_index(self, index, self.get)

    def collate(self, rows: Any, shape: tuple[int, ...]) -> Any:
        """What `get` gave for an index of this shape, as one batch."""
        return rows

    def leaves(self, slots: Array) -> tuple[Tree, dict[Key, Leaf]]:
        """The structure of filled rows, and copies of all their fields."""
        assert self.tree is not None
        return self.tree, self.columns.gather(slots)

    def take(self, key: Key, slots: Array) -> Leaf:
        """Copies of one of the fields that `leaves` gives."""
        return self.columns.take(key, slots)

    def field(self, key: Key, slots: Array) -> Array | None:
        """One field of some rows, on the host. None if the rows have no such field."""
        return to_host(self.columns.take(key, slots)) if key in self.columns.layout else None

    def field_of(self, rows: Rows, key: Key) -> Array | None:
        """As `field`, for rows on their way in."""
        values = rows.columns.get(key, rows.unstored.get(key))
        return None if values is None else to_host(values)

    def row_bytes(self) -> int:
        """What a filled row takes here, on average."""
        return self.columns.held_bytes(len(self)) // max(1, len(self))

    def chunks(self, start: int = 0) -> Iterator[Steps]:
        """Copies of the rows on the host, oldest first, leaving out the `start` oldest."""
        size = rows_per_chunk(row_bytes(self.columns.layout))
        if start < len(self):
            self.columns.verify()
        for first in range(start, len(self), size):
            leaves = self.columns.gather(self.ring.slots_by_age(first, first + size))
            yield {key: to_host(rows) for key, rows in leaves.items()}

    def copy_rows(self) -> dict[Key, Any]:
        """All the rows on the host, oldest first, with frames as compact as they are here."""
        if self.columns.frames and len(self):
            return self.columns.copy(self.ring.slots_by_age())
        chunks = list(self.chunks())
        return concatenate(chunks) if chunks else {}

    # Writing

    def set(self, cursor: Any, data: Any) -> None:
        """Write at the slots in `cursor`: the ring's next ones append, and others replace."""
        with self.lock:
            slots, rows = self._encode_at(cursor, data)
            if np.array_equal(slots, self.ring.next_slots(rows.count)):
                self.append(rows)
            else:
                rows.assigned_to = slots
                self.replace(slots, rows)

    def __setitem__(self, index: Any, data: Any) -> None:
        with self.lock:
            slots, rows = self._encode_at(index, data)
            rows.assigned_to = slots
            self.replace(slots, rows)

    def encode(self, data: Any, *, batched: bool) -> Rows:
        """Data as rows that fit this storage. Nothing is written yet."""
        known = self.columns.layout
        rows = encode_rows(data, batched, known if self.tree else None)
        if self.tree is not None and not matches(rows.columns, known):
            optional = {
                k: v for part in self.listeners() for k, v in part.optional_fields().items()
            }
            reconcile(rows, known, optional)
        return rows

    def append(self, rows: Rows) -> Array:
        """Write at the cursor, over the oldest rows once full. Returns each row's slot."""
        return writing.append(self, rows)

    def replace(self, slots: Array, rows: Rows) -> None:
        """Write over filled rows, leaving the cursor. Slots just past those are filled in turn."""
        writing.replace(self, slots, rows)

    def empty(self) -> None:
        with self.lock:
            self.ring.clear()
            self.episodic, self.needs_ids = True, False
            if not self.is_shared:
                self.tree, self.columns = None, Columns({})
            self._announce_reset()

    def borrow(
        self,
        tree: Tree,
        arrays: Mapping[Key, Any],
        ring_state: Mapping[str, Any],
        verify: Callable[[], None],
    ) -> None:
        """Take over rows, oldest first, and copy them only when they are first written to."""
        length = len(next(iter(arrays.values())))
        self.ring.restore(ring_state, length)
        first_slot = self.ring.slots(self.ring.appended - length)
        self.columns = Columns(arrays, borrowed=True, first_slot=first_slot, verify=verify)
        self.tree, self.device = tree, self.device or CPU
        self._announce_reset()
        if self.device != CPU:
            self.own_columns()

    def own_columns(self, length: int = 0) -> None:
        """Make sure of columns that may be written to, with room for `length` rows."""
        columns = self.columns
        if columns.borrowed or (length > columns.capacity and columns.capacity != self.max_size):
            capacity = capacity_for(max(length, len(self)), self.max_size)
            pools = self._new_pools(capacity, columns.layout) if columns.borrowed else columns.pools
            self.columns = columns.moved(self.allocate, capacity, len(self), pools)

    def start_columns(self, layout: Layout, length: int) -> None:
        capacity = capacity_for(length, self.max_size)
        pools = self._new_pools(capacity, layout)
        self.columns = Columns.allocated(self.allocate, capacity, layout, pools)

    # Other parts and other processes

    def subscribe(self, listener: Listener) -> None:
        """Tell `listener` of each write, for as long as something else keeps it alive."""
        if self.is_shared:
            require_shareable(self, [listener])
        self.listeners.add(listener)

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def shared_folder(self) -> Path | None:
        """Where the rows go once they are shared. None is memory."""
        return None

    def share_memory(self) -> None:
        with self.lock:
            if not self.is_shared:
                share(self)

    # State

    def state(self) -> dict[str, Any]:
        """Everything but the rows."""
        tree = self.tree and self.tree.to_json()
        flags = {"episodic": self.episodic, "needs_ids": self.needs_ids}
        return {"tree": tree, **flags, **self.ring.state()}

    def options(self) -> dict[str, Any]:
        """Devices and folders belong to the machine, and are left out."""
        chosen = {} if self.framing.store_once is None else {"store_once": self.framing.store_once}
        return {"max_size": self.max_size, **chosen}

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            return {} if self._only_extras else Snapshot.take({"storage": self}).to_state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self.lock:
            if not self._only_extras:
                restore({"storage": self}, Snapshot.from_state_dict(state_dict))

    @contextmanager
    def only_extras(self) -> Iterator[None]:
        """Within this, the state dict is just what a subclass adds, without the rows."""
        self._only_extras = True
        try:
            yield
        finally:
            self._only_extras = False

    def checkpoint(self) -> Callable[[], None]:
        return copying.checkpoint(self)

    def __getstate__(self) -> dict[str, Any]:
        return copying.copy_state(self, private=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        copying.adopt_state(self, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        state = copying.copy_state(self, private=True) if self.is_shared else self.__getstate__()
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def _start(self, ring: Ring, columns: Columns) -> None:
        self.ring, self.columns, self.episodes = ring, columns, StorageEpisodes(self)
        self.listeners = Listeners()
        give_lock(self, "lock")

    def _new_pools(self, capacity: int, layout: Layout) -> Pools:
        groups = self.framing.groups(layout)
        pools = {keys: self.new_pool(capacity, *layout[keys[0]]) for keys in groups}
        return {keys: pool for keys, pool in pools.items() if pool is not None}

    def _encode_at(self, index: Any, data: Any) -> tuple[Array, Rows]:
        slots = as_slots(index, len(self), self.max_size or np.iinfo(np.int64).max)
        rows = self.encode(data, batched=slots.ndim > 0)
        require_slot_for_each(slots, rows.count)
        return slots.reshape(-1), rows

    def _announce_reset(self) -> None:
        self.resets += 1
        self.episodes.clear()
        for listener in self.listeners():
            listener.on_reset()


def _row_device(device: torch.device) -> torch.device:
    return CPU if device.type == "cpu" else device

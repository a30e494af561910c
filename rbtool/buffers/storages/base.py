"""The base class of storages.

A storage is made of a `Ring`, which says which slots are filled, `Columns`, which hold the rows,
and `StorageEpisodes`, which links them. The sections below cover reading, writing, the writers and
samplers that listen, sharing with other processes, and saving and copying.
"""

import copy
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.parts import BufferPart, FrozenListener, StorageListener
from rbtool.buffers.rows import Rows, encode_rows, matches, plain_as_list, reconcile
from rbtool.buffers.saving import SaveMark
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages.columns import Columns, FramePool, Pools, row_bytes
from rbtool.buffers.storages.episodes import StorageEpisodes
from rbtool.buffers.storages.mapped import SharedFile
from rbtool.buffers.storages.ring import Ring, as_key, as_slots, require_slot_for_each
from rbtool.buffers.tensors import CPU, Leaf, device_of, resolve_device, to_host
from rbtool.buffers.trees import Tree
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.frames import Framing
from rbtool.data.limits import capacity_for
from rbtool.data.locks import give_lock
from rbtool.data.steps import Array, Key, Layout, Steps, concatenate, count_rows, dotted, is_under
from rbtool.errors import InputError, nearest
from rbtool.options import Count, checked


class Storage(BufferPart):
    """Holds rows, as one array for each field. A subclass says where, by implementing `allocate`.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        device: Where rows come back. "auto" is the device of the first write.
    """

    role = "storage"
    holds_items: ClassVar[bool] = False
    """Whether it has one column of whole items, rather than a column for each field."""
    sees_all_changes: ClassVar[bool] = True
    """Whether all changes go through it. If the user can edit the rows, each save must be whole."""
    framing = Framing()
    """Which fields are kept as frames. Saves follow it, and so do the rows if there is a pool."""

    lock: Any
    _only_extras = False

    @checked
    def __init__(
        self, max_size: Count | None = None, *, device: str | torch.device = "cpu"
    ) -> None:
        self.max_size = max_size
        self.device = None if device == "auto" else resolve_device(device)
        if self.device is not None and self.device.type == "cpu":
            self.device = CPU
        self.tree: Tree | None = None
        """The structure of an item, which is known from the first write on."""
        self.episodic = True
        """Whether the rows form episodes, which ends once a writer picks single steps."""
        self.needs_ids = False
        """Whether environments were written side by side, so that only ids tell them apart."""
        self.resets = 0
        """How often it has been emptied or loaded."""
        self.save_mark: SaveMark | None = None
        self._shared: SharedFile | None = None
        self._pid = os.getpid()
        self._start(Ring(max_size), Columns({}))

    def _start(self, ring: Ring, columns: Columns) -> None:
        self.ring, self.columns = ring, columns
        self.episodes = StorageEpisodes(self)
        self._listeners: list[weakref.ref[StorageListener]] = []
        give_lock(self, "lock")

    @abstractmethod
    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        """Return for each field an array of `capacity` rows, of its dtype and shape in `layout`."""

    def new_pool(
        self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> FramePool | None:
        """Return a place for the frames of `capacity` rows, or None to keep them in columns."""
        return None

    def __len__(self) -> int:
        with self.lock:
            return self.ring.length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows, max_size={self.max_size})"

    # Reading

    def get(self, index: Any) -> Any:
        """Return copies of filled rows, of the kind that was written, in the index's shape."""
        with self.lock:
            slots = self.ring.locate(as_slots(index, self.ring.length))
            if self.tree is None:
                raise IndexError("The storage has no rows yet.")
            if slots.ndim:
                return self.tree.build(self.columns.gather(slots), slots.shape, self.device)
            leaves = {key: rows[0, ...] for key, rows in self.columns.gather(slots[None]).items()}
            return self.tree.build(leaves, (), self.device)

    def get_unchecked(self, slots: Array) -> Any:
        """Return a batch of rows whose slots are known to be filled. The caller holds the lock."""
        assert self.tree is not None
        leaves = self.columns.gather(self.ring.locate(slots))
        return self.tree.build(leaves, slots.shape, self.device)

    def __getitem__(self, index: Any) -> Any:
        return self.read_index(index, self.get)

    def read_index(self, index: Any, read_rows: Callable[[Array], Any]) -> Any:
        """Return the field or the rows that an index means, with rows read by `read_rows`."""
        with self.lock:
            if (key := as_key(index)) is not None:
                return self._read_key(key)
            index, *inner = index if isinstance(index, tuple) else (index,)
            slots = as_slots(index, len(self))
            rows = read_rows(slots)
            return rows[(slice(None),) * slots.ndim + tuple(inner)] if inner else rows

    def collate(self, rows: Any, shape: tuple[int, ...]) -> Any:
        """Make one batch of what `get` returned for an index of this shape."""
        return rows

    def leaves(self, slots: Array) -> tuple[Tree, dict[Key, Leaf]]:
        """Return the structure of some filled rows, and copies of all their fields."""
        assert self.tree is not None
        return self.tree, self.columns.gather(slots)

    def take(self, key: Key, slots: Array) -> Leaf:
        """Return copies of one of the fields that `leaves` gives."""
        return self.columns.take(key, slots)

    def field(self, key: Key, slots: Array) -> Array | None:
        """Return one field of some rows on the host, or None if the rows have no such field."""
        return to_host(self.columns.take(key, slots)) if key in self.columns.layout else None

    def field_of(self, rows: Rows, key: Key) -> Array | None:
        """Return one field of rows that are on their way in, or None if they lack it."""
        values = rows.columns.get(key, rows.unstored.get(key))
        return None if values is None else to_host(values)

    def row_bytes(self) -> int:
        """Return how many bytes a filled row takes here, on average."""
        return self.columns.held_bytes(len(self)) // max(1, len(self))

    def chunks(self, start: int = 0) -> Iterator[Steps]:
        """Yield copies of the rows on the host, oldest first, leaving out the `start` oldest."""
        size = rows_per_chunk(row_bytes(self.columns.layout))
        if start < len(self):
            self.columns.verify()
        for first in range(start, len(self), size):
            leaves = self.columns.gather(self.ring.slots_by_age(first, first + size))
            yield {key: to_host(rows) for key, rows in leaves.items()}

    def _read_key(self, key: Key) -> Any:
        """Return what all the rows have under a key, which may be a field or a group of them."""
        slots = self.ring.locate(np.arange(len(self)))
        tree, fields = self.leaves(slots[:1]) if len(slots) else (None, {})
        part = tree and tree.find(key)
        if part is None:
            otherwise = None if fields else "There are none."
            advice = nearest(dotted(key), map(dotted, fields), otherwise)
            raise KeyError(f"The rows have no '{dotted(key)}'. {advice}")
        if self.holds_items and not part.children:
            values = self.field(key, slots)  # The items may differ in their other fields.
            assert values is not None
            if values.dtype.hasobject:
                return values.tolist()
            return part.build({key: values}, slots.shape, self.device)
        leaves = {field: self.take(field, slots) for field in fields if is_under(field, key)}
        return part.build(leaves, slots.shape, self.device)

    # Writing. All that can fail comes first, so that a refused write changes nothing.

    def encode(self, data: Any, *, batched: bool) -> Rows:
        """Return the data as rows that fit this storage, without writing them."""
        if self.tree is None:
            return encode_rows(data, batched, None)
        layout = self.columns.layout
        rows = encode_rows(data, batched, layout)
        if not matches(rows.columns, layout):
            optional: dict[Key, float] = {}
            for listener in self.listeners():
                optional |= listener.optional_fields()
            reconcile(rows, layout, optional)
        return rows

    def append(self, rows: Rows) -> Array:
        """Write at the cursor, over the oldest rows once it is full. Return each row's slot."""
        ring, count, before = self.ring, rows.count, self.ring.appended
        slots = kept = ring.next_slots(count)
        listeners = self._prepare_write(rows, ring.length + count)
        if self.max_size and count > self.max_size:
            rows, kept = rows.take(slice(-self.max_size, None)), slots[-self.max_size :]
        stored = self.columns.to_stored(rows.columns, ring.length)
        start = kept.item(0)
        wraps = start + rows.count > self.columns.capacity
        ring.retire(count)
        try:
            self.columns.write(kept if wraps else slice(start, start + rows.count), stored)
            ring.advance(count)
            self.episodes.on_append(rows, count)
            for listener in listeners:
                listener.on_write(kept, rows)
        except KeyboardInterrupt:
            self._finish_write(kept, rows, uncounted=before + count - ring.appended)
            raise
        return slots

    def replace(self, slots: Array, rows: Rows) -> None:
        """Write over filled rows, and leave the cursor. The next free slots may be filled too."""
        if self.is_shared:
            raise InputError(
                "Rows of a shared buffer cannot be assigned to: a kill could tear them."
            )
        length = len(self)
        new = np.unique(slots[slots >= length])
        if len(new) and new[-1] != length + len(new) - 1:
            raise IndexError(f"Writing row {new[-1]} would leave a gap: {length} rows are filled.")
        listeners = self._prepare_write(rows, length + len(new))
        stored = self.columns.to_stored(rows.columns, length, slots)
        self.episodes.before_replace(slots, rows)
        self.ring.advance(len(new))
        try:
            if len(new) < len(slots):
                self.ring.mark_replaced(slots)
            self.columns.write(slots, stored)
            for listener in listeners:
                listener.on_write(slots, rows)
        except KeyboardInterrupt:
            self._finish_write(slots, rows, uncounted=0)
            raise

    def set(self, cursor: Any, data: Any) -> None:
        """Write at the slots in `cursor`. If those are the ring's next ones, this appends."""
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

    def empty(self) -> None:
        with self.lock:
            self.ring.clear()
            self.episodic, self.needs_ids = True, False
            if not self.is_shared:
                self.tree, self.columns = None, Columns({})
            self._announce_reset()

    def _encode_at(self, index: Any, data: Any) -> tuple[Array, Rows]:
        limit = self.max_size or np.iinfo(np.int64).max
        slots = as_slots(index, len(self), limit)
        rows = self.encode(plain_as_list(data) if slots.ndim else data, batched=slots.ndim > 0)
        if isinstance(index, slice) and index.stop is None and index.step is None:
            # A slice with no end also takes as many free slots as the rows need.
            first = slots.item(0) if len(slots) else max(0, index.start or 0)
            stop = max(len(self), first + rows.count)
            slots = as_slots(slice(first, stop), len(self), limit)
        require_slot_for_each(slots, rows.count)
        return slots.reshape(-1), rows

    def _prepare_write(self, rows: Rows, length: int) -> list[StorageListener]:
        """Let the listeners refuse the rows, make room for `length`, and return the listeners."""
        if self._pid != os.getpid() and not self.is_shared:
            raise RuntimeError(
                "This buffer belongs to another process, which would never see this write. "
                "Call share_memory() on it before starting the process."
            )
        listeners = self.listeners()
        for listener in listeners:
            listener.check_write(rows)
        if self.tree is None:
            self.device = self.device or device_of(rows.columns)
            capacity, layout = capacity_for(length, self.max_size), rows.layout()
            pools = self._new_pools(capacity, layout)
            self.columns = Columns.allocated(self.allocate, capacity, layout, pools)
            self.tree = rows.tree
        else:
            self._make_writable(length)
        return listeners

    def _make_writable(self, length: int = 0) -> None:
        """Move to new columns if the present ones are borrowed, or too small for `length` rows."""
        columns = self.columns
        if columns.borrowed or (length > columns.capacity and columns.capacity != self.max_size):
            capacity = capacity_for(max(length, len(self)), self.max_size)
            pools = self._new_pools(capacity, columns.layout) if columns.borrowed else columns.pools
            self.columns = columns.moved(self.allocate, capacity, len(self), pools)

    def _new_pools(self, capacity: int, layout: Layout) -> Pools:
        groups = self.framing.groups(layout)
        pools = {keys: self.new_pool(capacity, *layout[keys[0]]) for keys in groups}
        return {keys: pool for keys, pool in pools.items() if pool is not None}

    def _finish_write(self, slots: Array, rows: Rows, uncounted: int) -> None:
        """Complete a write that Ctrl-C interrupted, so that no row is half old and half new."""
        self.columns.write(slots, self.columns.to_stored(rows.columns, len(self)))
        self.ring.advance(uncounted)
        self.episodes.clear()
        for listener in self.listeners():
            listener.on_write(slots, rows)

    # The writers and samplers that listen

    def listeners(self) -> list[StorageListener]:
        return [listener for ref in self._listeners if (listener := ref()) is not None]

    def subscribe(self, listener: StorageListener) -> None:
        """Tell `listener` of each write, for as long as something else keeps it alive."""
        if self.is_shared:
            self.require_shareable([listener])
        self.unsubscribe(listener)
        self._listeners.append(weakref.ref(listener))

    def unsubscribe(self, listener: StorageListener) -> None:
        self._listeners = [weakref.ref(one) for one in self.listeners() if one is not listener]

    def _announce_reset(self) -> None:
        self.resets += 1
        self.episodes.clear()
        for listener in self.listeners():
            listener.on_reset()

    # Sharing with other processes

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def shared_folder(self) -> Path | None:
        """Return the folder in which the rows are shared, or None to share them in memory."""
        return None

    def share_memory(self) -> None:
        """Move the rows and the ring to a file that other processes can map."""
        with self.lock:
            if self.is_shared:
                return
            self.require_shareable(self.listeners())
            assert self.max_size is not None
            shared = SharedFile.create(self.shared_folder(), self.max_size, self.columns.layout)
            self.columns = self.columns.moved(
                lambda *_: shared.arrays, self.max_size, len(self), {}
            )
            shared.ring.take_over(self.ring)
            self._shared, self.ring, self.lock = shared, shared.ring, shared.lock
            self.episodes.clear()

    def require_shareable(self, parts: Iterable[Any]) -> None:
        """Raise unless this storage, with these writers and samplers, works across processes."""
        unfit = [part for part in parts if not getattr(part, "shareable", False)]
        objects = [key for key, (dtype, _) in self.columns.layout.items() if dtype.hasobject]
        if self.holds_items:
            cause = "a ListStorage holds Python objects. Use a tensor or memmap storage"
        elif self.framing.store_once:
            cause = (
                "its frames are this process's own. Use a tensor or memmap storage without "
                "store_once"
            )
        elif unfit:
            cause = (
                f"a {type(unfit[0]).__name__} would not hear of other processes' writes. "
                "Use RoundRobinWriter and RandomSampler"
            )
        elif self.tree is None:
            cause = "it has never been written to, so its fields are unknown. Write to it first"
        elif self.max_size is None:
            cause = "it cannot grow once shared. Give the storage a max_size"
        elif objects:
            cause = f"'{dotted(objects[0])}' holds Python objects. Store numbers alone"
        elif any(isinstance(rows, Tensor) for rows in self.columns.arrays.values()):
            cause = f"its rows are on {self.device}. Keep them on the CPU"
        else:
            return
        raise InputError(f"The buffer cannot be shared: {cause}.")

    # Saving and copying

    def options(self) -> dict[str, Any]:
        """Return the options to save. Devices and folders belong to a machine, and are left out."""
        chosen = {} if self.framing.store_once is None else {"store_once": self.framing.store_once}
        return {"max_size": self.max_size, **chosen}

    def state(self) -> dict[str, Any]:
        """Return everything that a save needs besides the rows."""
        tree = self.tree and self.tree.to_json()
        flags = {"episodic": self.episodic, "needs_ids": self.needs_ids}
        return {"tree": tree, **flags, **self.ring.state()}

    def copy_rows(self) -> dict[Key, Any]:
        """Return all rows on the host, oldest first, with frames as compact as they are here."""
        if self.columns.frames and len(self):
            return self.columns.copy(self.ring.slots_by_age())
        chunks = list(self.chunks())
        return concatenate(chunks) if chunks else {}

    def borrow(
        self,
        tree: Tree,
        arrays: Mapping[Key, Any],
        ring_state: Mapping[str, Any],
        verify: Callable[[], None],
    ) -> None:
        """Take over saved rows, which come oldest first. They are copied at the first write."""
        length = count_rows(dict(arrays))
        self.ring.restore(ring_state, length)
        first_slot = self.ring.slots(self.ring.appended - length)
        self.columns = Columns(arrays, borrowed=True, first_slot=first_slot, verify=verify)
        self.tree, self.device = tree, self.device or CPU
        self._announce_reset()
        if self.device != CPU:
            self._make_writable()

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            return {} if self._only_extras else Snapshot.take({"storage": self}).to_state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self.lock:
            if not self._only_extras:
                restore({"storage": self}, Snapshot.from_state_dict(state_dict))

    @contextmanager
    def only_extras(self) -> Iterator[None]:
        """Limit the state dict, within this block, to the entries that a subclass adds to it."""
        self._only_extras = True
        try:
            yield
        finally:
            self._only_extras = False

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that undoes a load, also in the listeners. Hold the lock meanwhile."""
        attributes = {**vars(self), "ring": self.ring.copy()}
        listeners = [(listener, listener.copy_attributes()) for listener in self.listeners()]
        # A load makes new columns, except where it writes into the user's own data.
        filled = np.arange(len(self))
        rows = None if self.sees_all_changes else self.columns.gather(filled)

        def undo() -> None:
            vars(self).update(attributes)
            if rows is not None and not self.columns.borrowed:
                self.columns.write(filled, rows)
            self.episodes.clear()
            for listener, own in listeners:
                vars(listener).update(own)

        return undo

    def __getstate__(self) -> dict[str, Any]:
        return self._copy_state(with_rows=not self.is_shared)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pid=state["_pid"] or os.getpid())
        if self.device == CPU:
            self.device = CPU  # The fast paths know it by identity.
        if self._shared is None:
            self._start(self.ring, Columns(state["columns"], borrowed=True))
        else:
            self._start(self._shared.ring, Columns(self._shared.arrays))
            self.lock = self._shared.lock

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        state = self._copy_state(with_rows=True) if self.is_shared else self.__getstate__()
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def _copy_state(self, with_rows: bool) -> dict[str, Any]:
        """Return the state of a copy, or without the rows, that of a handle to the shared file."""
        with self.lock:
            state = {**vars(self), "save_mark": None, "ring": None, "columns": None}
            if with_rows:
                rows = self.columns.copy(self.ring.locate(np.arange(len(self))))
                state |= {"columns": rows, "ring": self.ring.copy(), "_shared": None}
            state["_listeners"] = [FrozenListener(listener) for listener in self.listeners()]
        del state["lock"], state["episodes"]
        # A copy that starts a process keeps the parent's pid, so that it refuses writes.
        return state | {"_pid": self._pid if get_spawning_popen() else None}

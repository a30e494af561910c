"""What every storage does: check writes, keep count of rows, and tell other parts."""

import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.leaves import Leaf, resolve_device, to_host
from rbtool.buffers.part import Listener, Part
from rbtool.buffers.rows import (
    Layout,
    Rows,
    batch_rows,
    describe_difference,
    field_name,
    item_rows,
    matches,
    stacked_rows,
    unfold_time,
)
from rbtool.buffers.saving import SaveMark
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages.columns import Columns, row_bytes
from rbtool.buffers.storages.indexing import as_key, as_slots
from rbtool.buffers.storages.ring import Ring
from rbtool.buffers.trees import CPU, Tree, describe
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key, Steps, count_rows, dotted
from rbtool.errors import InputError, nearest, require_count

# What a sample adds to the rows. Writing a sample back must not count as a change of fields.
_SAMPLE_KEYS = (("index",), ("write_id",), ("priority_weight",))


class Storage(Part):
    """Holds rows, one array per field. A subclass says where, by implementing `allocate`.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        device: Where rows come back. "auto" is the device of the first write.
    """

    role = "storage"

    def __init__(self, max_size: int | None = None, *, device: str | torch.device = "cpu") -> None:
        if max_size is not None:
            require_count("max_size", max_size)
        self.max_size = max_size and int(max_size)
        self.device = None if device == "auto" else _row_device(resolve_device(device))
        self.ring = Ring(self.max_size)
        self.tree: Tree | None = None
        self.columns = Columns({})
        self.episodic = True
        """False once a writer has picked single steps out of their episodes."""
        self.save_mark: SaveMark | None = None
        self.lock: Any = threading.RLock()
        self._listeners: list[weakref.ref[Listener]] = []
        self._pid = os.getpid()

    @abstractmethod
    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        """For each field, an array of `capacity` rows with the dtype and shape in `layout`."""

    def __len__(self) -> int:
        return self.ring.length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} rows, max_size={self.max_size})"

    def get(self, index: Any) -> Any:
        """Copies of filled rows, of the kind that was written, with the index's shape."""
        with self.lock:
            slots = as_slots(index, self.ring.length)
            if slots.ndim:
                return self.build(self.columns.gather(slots), slots.shape)
            leaves = self.columns.gather(slots[None])
            return self.build({key: rows[0, ...] for key, rows in leaves.items()}, ())

    def set(self, index: Any, data: Any) -> None:
        """Write at the given slots. Writing at the cursor appends; elsewhere it replaces."""
        with self.lock:
            slots, rows = self._encode_at(index, data)
            if np.array_equal(slots, self.ring.next_slots(rows.count)):
                self.append(rows)
            else:
                self.replace(slots, rows)

    def __getitem__(self, index: Any) -> Any:
        if (key := as_key(index)) is not None:
            return self._get_field(key)
        if isinstance(index, tuple):
            rows, inner = self.get(index[0]), index[1:]
            leading = 1 if isinstance(index[0], slice) else np.ndim(index[0])
            return rows[(slice(None),) * leading + inner] if inner else rows
        return self.get(index)

    def __setitem__(self, index: Any, data: Any) -> None:
        with self.lock:
            self.replace(*self._encode_at(index, data))

    def encode(self, data: Any, *, batched: bool) -> Rows:
        """Data as rows that fit this storage. Nothing is written yet."""
        known = self.columns.layout
        if batched and isinstance(data, list):
            rows, example, batched = stacked_rows(data, known), data[0], False
        else:
            example = unfold_time(data) if batched else data
            rows = (batch_rows if batched else item_rows)(example, known)
        if self.tree is None:
            rows.tree = describe(example, batched)
        elif not matches(rows.columns, known):
            self._reconcile(rows)
        return rows

    def append(self, rows: Rows) -> Array:
        """Write at the cursor, over the oldest rows once full. Returns each row's slot."""
        ring, count = self.ring, rows.count
        slots = kept_slots = ring.next_slots(count)
        listeners = self._prepare(rows, ring.length + count)
        if self.max_size and count > self.max_size:
            rows, kept_slots = rows.take(slice(-self.max_size, None)), slots[-self.max_size :]
        start = int(kept_slots[0])
        fits = start + rows.count <= self.columns.capacity
        self.columns.write(slice(start, start + rows.count) if fits else kept_slots, rows.columns)
        ring.advance(count)
        for listener in listeners:
            listener.on_write(kept_slots, rows)
        return slots

    def replace(self, slots: Array, rows: Rows) -> None:
        """Write over filled rows, leaving the cursor. Slots just past those are filled in turn."""
        length = len(self)
        new = np.unique(slots[slots >= length])
        if len(new) and new[-1] != length + len(new) - 1:
            raise IndexError(f"Writing row {new[-1]} would leave a gap: {length} rows are filled.")
        listeners = self._prepare(rows, length + len(new))
        self.columns.write(slots, rows.columns)
        self.ring.advance(len(new))
        if len(new) < len(slots):
            self.ring.mark_replaced(slots)
        for listener in listeners:
            listener.on_write(slots, rows)

    def empty(self) -> None:
        with self.lock:
            self.ring.clear()
            self.episodic = True
            self._release()
            self._announce_reset()

    def build(self, leaves: Mapping[Key, Any], shape: tuple[int, ...]) -> Any:
        if self.tree is None:
            raise IndexError("The storage has no rows yet.")
        return self.tree.build(leaves, shape, self.device)

    def field(self, key: Key, slots: Array) -> Array | None:
        """One field of some rows, on the host. None if the rows have no such field."""
        return to_host(self.columns.take(key, slots)) if key in self.columns.layout else None

    def row_bytes(self) -> int:
        return row_bytes(self.columns.layout)

    def chunks(self, start: int = 0) -> Iterator[Steps]:
        """Copies of the rows on the host, oldest first, leaving out the `start` oldest."""
        size = rows_per_chunk(self.row_bytes())
        for first in range(start, len(self), size):
            leaves = self.columns.gather(self.ring.slots_by_age(first, first + size))
            yield {key: to_host(rows) for key, rows in leaves.items()}

    def borrow(self, tree: Tree, arrays: Mapping[Key, Any], ring_state: dict[str, Any]) -> None:
        """Take over rows, oldest first, and copy them only when they are first written to."""
        length = len(next(iter(arrays.values())))
        self.ring.restore(ring_state, length)
        first_slot = self.ring.slots(self.ring.appended - length)
        self.tree, self.columns = tree, Columns(arrays, borrowed=True, first_slot=first_slot)
        self.device = self.device or CPU
        if self.device != CPU:
            self._reserve(length)
        self._announce_reset()

    def as_batch(self, tree: Tree, steps: Steps) -> Any:
        """Saved rows as something that `extend` takes."""
        count = count_rows(steps)
        if tree.kind in ("list", "number"):  # As a batch, these would be taken for other kinds.
            rows = (
                {key: column[row, ...] for key, column in steps.items()} for row in range(count)
            )
            return [tree.build(leaves, ()) for leaves in rows]
        return tree.build(steps, (count,))

    def subscribe(self, listener: Listener) -> None:
        """Tell `listener` of each write, for as long as something else keeps it alive."""
        self.unsubscribe(listener)
        self._listeners.append(weakref.ref(listener))

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners = [weakref.ref(one) for one in self._alive() if one is not listener]

    def state(self) -> dict[str, Any]:
        """Everything but the rows."""
        tree = self.tree and self.tree.to_json()
        return {"tree": tree, "episodic": self.episodic, **self.ring.state()}

    def options(self) -> dict[str, Any]:
        return {"max_size": self.max_size}  # Devices and folders belong to the machine.

    def state_dict(self) -> dict[str, Any]:
        return Snapshot.take({"storage": self}).to_state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore({"storage": self}, Snapshot.from_state_dict(state))

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            slots = np.arange(len(self))
            state = {**self.__dict__, "columns": self.columns.gather(slots)}
            state["ring"] = (self.ring.state(), len(self))
        del state["lock"], state["_listeners"]
        # A copy made to start a process is one whose writes the parent would never see.
        state["_pid"] = self._pid if get_spawning_popen() else None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, lock=threading.RLock(), _listeners=[])
        self._pid = state["_pid"] or os.getpid()
        self.ring, self.columns = Ring(self.max_size), Columns(state["columns"], borrowed=True)
        self.ring.restore(*state["ring"])

    def _encode_at(self, index: Any, data: Any) -> tuple[Array, Rows]:
        slots = as_slots(index, len(self), self.max_size or np.iinfo(np.int64).max)
        rows = self.encode(data, batched=slots.ndim > 0)
        if slots.ndim > 1 or rows.count != slots.size:
            raise InputError(
                f"An index of shape {list(slots.shape)} cannot take {rows.count} rows. "
                "Give a flat index with one slot for each row."
            )
        return slots.reshape(-1), rows

    def _reconcile(self, rows: Rows) -> None:
        """Allow for the fields that a write may add or omit, and refuse any other difference."""
        known = self.columns.layout
        optional: dict[Key, float] = dict.fromkeys(_SAMPLE_KEYS, 0.0)
        for listener in self._alive():
            optional |= listener.optional_fields()
        for key, default in optional.items():
            if key in rows.columns and key not in known:
                rows.unstored[key] = rows.columns.pop(key)
            elif key in known and key not in rows.columns and key not in _SAMPLE_KEYS:
                rows.columns[key] = np.full((rows.count, *known[key][1]), default, known[key][0])
        if difference := describe_difference(rows.layout(), known, "the buffer"):
            raise InputError(
                f"The write was refused: {difference}. Make it like the first write, or use a "
                "ListStorage for items that differ."
            )

    def _prepare(self, rows: Rows, length: int) -> list[Listener]:
        """Do all that can fail before a write changes anything."""
        if self._pid != os.getpid():
            raise RuntimeError(
                "This buffer belongs to another process, which would never see this write. "
                "Call share_memory() on it before starting the process."
            )
        listeners = self._alive() if self._listeners else []
        for listener in listeners:
            listener.check_write(rows)
        if self.tree is None:
            devices = (leaf.device for leaf in rows.columns.values() if isinstance(leaf, Tensor))
            self.device = self.device or next(devices, CPU)
            self.columns = Columns(self.allocate(self._capacity_for(length), rows.layout()))
            self.tree = rows.tree
        else:
            self._reserve(length)
        return listeners

    def _reserve(self, length: int) -> None:
        columns = self.columns
        if columns.borrowed or (length > columns.capacity and columns.capacity != self.max_size):
            self.columns = columns.moved(self.allocate, self._capacity_for(length), len(self))

    def _capacity_for(self, length: int) -> int:
        return self.max_size or length + length // 2

    def _release(self) -> None:
        self.tree, self.columns = None, Columns({})

    def _alive(self) -> list[Listener]:
        return [listener for ref in self._listeners if (listener := ref()) is not None]

    def _announce_reset(self) -> None:
        for listener in self._alive():
            listener.on_reset()

    def _get_field(self, key: Key) -> Any:
        with self.lock:
            tree = self.tree or Tree("dict")
            for name in key:
                children = {child.key[-1]: child for _, child in tree.children}
                if name not in children:
                    known = map(dotted, self.columns.layout)
                    raise KeyError(f"The rows have no {field_name(key)}. {nearest(name, known)}")
                tree = children[name]
            slots = np.arange(len(self))
            fields = (field for field in self.columns.layout if field[: len(key)] == key)
            leaves = {field: self.columns.take(field, slots) for field in fields}
            return tree.build(leaves, slots.shape, self.device)


def _row_device(device: torch.device) -> torch.device:
    return CPU if device.type == "cpu" else device

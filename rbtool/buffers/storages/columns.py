"""One array per field, on the host, on a device, or borrowed from a saved buffer."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.copies import copy_objects
from rbtool.buffers.leaves import Leaf, to_host, to_tensor
from rbtool.buffers.rows import Layout, layout_of
from rbtool.buffers.storages.pools import Pool
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.frames import FrameColumn, Frames, copy_frames, read_frames
from rbtool.data.steps import Array, Key

Allocate: TypeAlias = Callable[[int, Layout], dict[Key, Leaf]]
Pools: TypeAlias = Mapping[tuple[Key, ...], Pool]
"""By the fields that share each."""


def trusted() -> None:
    """The check for rows that come from no file."""


class Columns:
    """Reads and writes rows by slot, and knows nothing of which slots are filled.

    For a field that is given as a `FrameColumn`, `arrays` has numbers that refer to `frames`.

    Borrowed arrays are never written to. They hold the oldest row first, which is in the slot
    `first_slot`. `verify` raises if their source is damaged, and is called before they are copied.
    """

    def __init__(
        self,
        arrays: Mapping[Key, Any],
        *,
        borrowed: bool = False,
        first_slot: int = 0,
        verify: Callable[[], None] = trusted,
    ) -> None:
        framed = {key: rows for key, rows in arrays.items() if isinstance(rows, FrameColumn)}
        self.arrays = dict(arrays) | {key: rows.numbers for key, rows in framed.items()}
        self.frames: dict[Key, Frames] = {key: rows.frames for key, rows in framed.items()}
        self.pools: Pools = {}
        self.borrowed, self.verify = borrowed, verify
        self._first_slot = first_slot
        self.capacity = len(next(iter(arrays.values()), ()))
        self.layout = layout_of(arrays)
        self._plain = all(
            isinstance(rows, np.ndarray) and rows.flags.c_contiguous and not rows.dtype.hasobject
            for rows in self.arrays.values()
        )

    @classmethod
    def allocated(
        cls, allocate: Allocate, capacity: int, layout: Layout, pools: Pools
    ) -> "Columns":
        pool_of = {key: pool for keys, pool in pools.items() for key in keys}
        arrays: dict[Key, Any] = allocate(
            capacity, layout | dict.fromkeys(pool_of, (np.dtype(np.int64), ()))
        )
        columns = cls(arrays | {key: FrameColumn(arrays[key], pool_of[key]) for key in pool_of})
        columns.pools = pools
        return columns

    @cached_property
    def can_stack_numbers(self) -> bool:
        """Whether there are frames, and a field's numbers mean the same as its successor's."""
        pairs = ((key, ("next", *key)) for key in self.layout if ("next", *key) in self.layout)
        return bool(self.frames) and all(self.frames.get(a) is self.frames.get(b) for a, b in pairs)

    def gather(self, slots: Array) -> dict[Key, Leaf]:
        """Copies of whole rows."""
        rows = self.gather_stored(slots)
        return read_frames(rows, self.frames) if self.frames else rows

    def gather_stored(self, slots: Array) -> dict[Key, Leaf]:
        """As `gather`, with numbers for frames."""
        positions = self._positions(slots)
        if self._plain:
            return {key: rows.take(positions, 0) for key, rows in self.arrays.items()}
        first = next((rows for rows in self.arrays.values() if isinstance(rows, Tensor)), None)
        index = None if first is None else _beside(first, positions)
        return {
            key: rows[index] if isinstance(rows, Tensor) else _take(rows, positions)
            for key, rows in self.arrays.items()
        }

    def copy(self, slots: Array) -> dict[Key, Any]:
        """As `gather`, with the frames as compact as they are here."""
        self.verify()
        return copy_frames(self.gather_stored(slots), self.frames)

    def take(self, key: Key, slots: Array) -> Leaf:
        """Copies of one field."""
        rows = self.take_stored(key, slots)
        return read_frames({key: rows}, self.frames)[key] if key in self.frames else rows

    def take_stored(self, key: Key, slots: Array) -> Leaf:
        return _take(self.arrays[key], self._positions(slots))

    def to_stored(
        self, rows: Mapping[Key, Any], length: int, replacing: Array | None = None
    ) -> Mapping[Key, Any]:
        """Rows as `write` takes them. It changes none of the `length` that are filled.

        Args:
            replacing: Their slots, whose frames they keep if those are the same.
        """
        for keys, pool in self.pools.items():
            fields = [to_host(rows[key]) for key in keys]
            in_use = [self.arrays[key][:length] for key in keys]
            if replacing is not None and (replacing < length).all():
                numbers = pool.replace(np.stack([one[replacing] for one in in_use]), fields, in_use)
            else:
                numbers = pool.add(fields, in_use)
            rows = {**rows, **dict(zip(keys, numbers, strict=True))}
        return rows

    def write(self, slots: Array | slice, columns: Mapping[Key, Any]) -> None:
        for key, target in self.arrays.items():
            rows = columns[key]
            if self._plain and type(rows) is np.ndarray:
                target[slots] = rows
            elif isinstance(target, Tensor):
                source = rows if isinstance(rows, Tensor) else to_tensor(np.array(rows))
                where = slots if isinstance(slots, slice) else _beside(target, slots)
                target[where] = source.to(target.device)
            else:
                target[slots] = copy_objects(rows) if target.dtype.hasobject else to_host(rows)

    def moved(self, allocate: Allocate, capacity: int, length: int, pools: Pools) -> "Columns":
        """The first `length` slots in newly allocated columns. Pools that stay are not copied."""
        self.verify()
        moved = Columns.allocated(allocate, capacity, self.layout, pools)
        size = rows_per_chunk(row_bytes(self.layout))
        for start in range(0, length, size):
            slots = np.arange(start, min(start + size, length))
            if pools is self.pools and pools:
                rows: Mapping[Key, Any] = self.gather_stored(slots)
            else:
                rows = moved.to_stored(self.gather(slots), start)
            moved.write(slice(start, start + len(slots)), rows)
        return moved

    def held_bytes(self, length: int) -> int:
        """What `length` filled rows take."""
        arrays = self.layout if self.borrowed else layout_of(self.arrays)
        return length * row_bytes(arrays) + sum(pool.held_bytes() for pool in self.pools.values())

    def _positions(self, slots: Array) -> Array:
        return (slots - self._first_slot) % self.capacity if self._first_slot else slots


def row_bytes(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())


def _beside(rows: Tensor, positions: Array) -> Tensor:
    """On the device of `rows`, without waiting for what a GPU is still doing."""
    return torch.from_numpy(positions.copy()).to(rows.device, non_blocking=rows.is_cuda)


def _take(rows: Any, positions: Array) -> Leaf:
    if isinstance(rows, Tensor):
        return rows[_beside(rows, positions)]
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    is_strided = isinstance(rows, np.ndarray) and not rows.flags.c_contiguous
    taken: Array = rows[positions] if is_strided else rows.take(positions, 0)
    return copy_objects(taken) if taken.dtype.hasobject else taken

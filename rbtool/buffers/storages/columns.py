"""One array per field, on the host, on a device, or borrowed from a saved buffer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.copies import copy_objects
from rbtool.buffers.leaves import Leaf, to_host, to_tensor
from rbtool.buffers.rows import Layout, layout_of
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key

Allocate: TypeAlias = Callable[[int, Layout], dict[Key, Leaf]]


def trusted() -> None:
    """The check for rows that come from no file."""


class Columns:
    """Reads and writes rows by slot, and knows nothing of which slots are filled.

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
        self.arrays = dict(arrays)
        self.borrowed, self.verify = borrowed, verify
        self._first_slot = first_slot
        self.capacity = len(next(iter(arrays.values()), ()))
        self.layout = layout_of(arrays)
        self._plain = all(
            isinstance(rows, np.ndarray) and rows.flags.c_contiguous and not rows.dtype.hasobject
            for rows in arrays.values()
        )

    def gather(self, slots: Array) -> dict[Key, Leaf]:
        """Copies of whole rows."""
        positions = self._positions(slots)
        if self._plain:
            return {key: rows.take(positions, 0) for key, rows in self.arrays.items()}
        return {key: _take(rows, positions) for key, rows in self.arrays.items()}

    def take(self, key: Key, slots: Array) -> Leaf:
        """Copies of one field."""
        return _take(self.arrays[key], self._positions(slots))

    def write(self, slots: Array | slice, columns: Mapping[Key, Any]) -> None:
        for key, target in self.arrays.items():
            rows = columns[key]
            if self._plain and type(rows) is np.ndarray:
                target[slots] = rows
            elif isinstance(target, Tensor):
                source = rows if isinstance(rows, Tensor) else to_tensor(np.array(rows))
                where = slots if isinstance(slots, slice) else torch.tensor(slots)
                target[where] = source.to(target.device)
            else:
                target[slots] = copy_objects(rows) if target.dtype.hasobject else to_host(rows)

    def moved(self, allocate: Allocate, capacity: int, length: int) -> "Columns":
        """The first `length` slots in newly allocated columns."""
        self.verify()
        moved = Columns(allocate(capacity, self.layout))
        size = rows_per_chunk(row_bytes(self.layout))
        for start in range(0, length, size):
            stop = min(start + size, length)
            moved.write(slice(start, stop), self.gather(np.arange(start, stop)))
        return moved

    def _positions(self, slots: Array) -> Array:
        return (slots - self._first_slot) % self.capacity if self._first_slot else slots


def row_bytes(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())


def _take(rows: Any, positions: Array) -> Leaf:
    if isinstance(rows, Tensor):
        return rows[torch.tensor(positions, device=rows.device)]
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    is_strided = isinstance(rows, np.ndarray) and not rows.flags.c_contiguous
    taken: Array = rows[positions] if is_strided else rows.take(positions, 0)
    return copy_objects(taken) if taken.dtype.hasobject else taken

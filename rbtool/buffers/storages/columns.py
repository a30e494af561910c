"""The memory behind a storage: one array for each field, and pools for its frames.

A frame is a large value, such as an image, that is kept once although it is one step's observation
and another's successor. Its field's array then holds numbers, which refer to frames in a pool.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.rows import layout_of
from rbtool.buffers.tensors import Leaf, send, to_host, to_tensor
from rbtool.buffers.trees import copy_objects
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.frames import (
    FrameColumn,
    FrameNumbering,
    FrameStore,
    ZstdFrames,
    copy_frames,
    read_frames,
)
from rbtool.data.steps import Array, Key, Layout, count_rows

Allocate: TypeAlias = Callable[[int, Layout], dict[Key, Leaf]]
Pools: TypeAlias = Mapping[tuple[Key, ...], "FramePool"]
"""Each pool of frames, under the keys of the fields that share it."""


def _nothing_to_verify() -> None:
    """Accept rows that come from no file. Unlike a lambda, this can be pickled."""


class Columns:
    """Reads and writes rows by slot, and knows nothing of which slots are filled.

    Args:
        arrays: Each field's array or tensor, or a `FrameColumn` of numbers and their frames.
        borrowed: Whether the arrays are a save's or a copy's, which are never written to.
        first_slot: The slot of the first row of borrowed arrays, which are in order of age.
        verify: Raises if borrowed arrays are damaged. It is called before they are copied.
    """

    def __init__(
        self,
        arrays: Mapping[Key, Any],
        *,
        borrowed: bool = False,
        first_slot: int = 0,
        verify: Callable[[], None] = _nothing_to_verify,
    ) -> None:
        framed = {key: rows for key, rows in arrays.items() if isinstance(rows, FrameColumn)}
        self.arrays = dict(arrays) | {key: rows.numbers for key, rows in framed.items()}
        self.frames: dict[Key, FrameStore] = {key: rows.frames for key, rows in framed.items()}
        self.pools: Pools = {}
        self.borrowed, self.verify = borrowed, verify
        self._first_slot = first_slot
        self.capacity = count_rows(self.arrays)
        self.layout = layout_of(arrays)
        self._all_plain = all(
            isinstance(rows, np.ndarray) and rows.flags.c_contiguous and not rows.dtype.hasobject
            for rows in self.arrays.values()
        )

    @classmethod
    def allocated(
        cls, allocate: Allocate, capacity: int, layout: Layout, pools: Pools
    ) -> "Columns":
        """Return empty columns. A field that has a pool gets an array of frame numbers."""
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
        """Return copies of whole rows."""
        rows = self.gather_stored(slots)
        return read_frames(rows, self.frames) if self.frames else rows

    def gather_stored(self, slots: Array) -> dict[Key, Leaf]:
        """Return copies of whole rows, with numbers in place of their frames."""
        positions = self._positions(slots)
        if self._all_plain:
            return {key: rows.take(positions, 0) for key, rows in self.arrays.items()}
        first = next((rows for rows in self.arrays.values() if isinstance(rows, Tensor)), None)
        index = None if first is None else _index_for(first, positions)
        return {
            key: rows[index] if isinstance(rows, Tensor) else _take(rows, positions)
            for key, rows in self.arrays.items()
        }

    def copy(self, slots: Array) -> dict[Key, Any]:
        """Return copies of whole rows, with their frames as compact as they are here."""
        self.verify()
        return copy_frames(self.gather_stored(slots), self.frames)

    def take(self, key: Key, slots: Array) -> Leaf:
        """Return copies of one field."""
        rows = self.take_stored(key, slots)
        return read_frames({key: rows}, self.frames)[key] if key in self.frames else rows

    def take_stored(self, key: Key, slots: Array) -> Leaf:
        """Return copies of one field, with numbers in place of its frames."""
        return _take(self.arrays[key], self._positions(slots))

    def to_stored(
        self, rows: Mapping[Key, Any], length: int, replacing: Array | None = None
    ) -> Mapping[Key, Any]:
        """Put the rows' frames in their pools, and return the rows as `write` takes them.

        None of the `length` filled rows changes. If the rows are `replacing` some slots, they keep
        those slots' frames where the frames are equal.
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
            if self._all_plain and type(rows) is np.ndarray:
                target[slots] = rows
            elif isinstance(target, Tensor):
                source = rows if isinstance(rows, Tensor) else to_tensor(np.array(rows))
                where = slots if isinstance(slots, slice) else _index_for(target, slots)
                target[where] = source.to(target.device)
            else:
                target[slots] = copy_objects(rows) if target.dtype.hasobject else to_host(rows)

    def moved(self, allocate: Allocate, capacity: int, length: int, pools: Pools) -> "Columns":
        """Return new columns that hold the first `length` slots. Pools that stay are not copied."""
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
        """Return how many bytes `length` filled rows take."""
        arrays = self.layout if self.borrowed else layout_of(self.arrays)
        return length * row_bytes(arrays) + sum(pool.held_bytes() for pool in self.pools.values())

    def _positions(self, slots: Array) -> Array:
        return (slots - self._first_slot) % self.capacity if self._first_slot else slots


def row_bytes(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())


def _index_for(rows: Tensor, positions: Array) -> Tensor:
    return send(torch.from_numpy(positions.copy()), rows.device)


def _take(rows: Any, positions: Array) -> Leaf:
    if isinstance(rows, Tensor):
        return rows[_index_for(rows, positions)]
    # `take` is the faster, but first copies the whole of an array that is not contiguous.
    is_strided = isinstance(rows, np.ndarray) and not rows.flags.c_contiguous
    taken: Array = rows[positions] if is_strided else rows.take(positions, 0)
    return copy_objects(taken) if taken.dtype.hasobject else taken


class FramePool(FrameStore):
    """Holds the frames that rows refer to by number.

    A sweep now and then finds the frames that no row refers to any more, and reuses their places.
    Unlike counting references, that costs a write nothing, and no interruption can upset it.
    """

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], level: int | None = None
    ) -> None:
        super().__init__(dtype, shape)
        self.frame_bytes = dtype.itemsize * math.prod(shape)
        self._numbering = FrameNumbering(level)
        self._free: list[int] = []
        self._size = self._added_since_sweep = 0

    @abstractmethod
    def _put(self, numbers: list[int], cells: list[bytes]) -> None:
        """Store frames under these numbers. New numbers follow the highest so far with no gap."""

    def held_bytes(self) -> int:
        return self._size * self.frame_bytes

    def add(self, fields: Sequence[Array], in_use: Sequence[Array]) -> Array:
        """Store the fields' frames and return their numbers. `in_use` has those of all rows."""
        if self._added_since_sweep > max(16, self._size // 128):
            self._sweep(in_use)
        return self._numbering.number(fields, self._store)

    def replace(self, old: Array, fields: Sequence[Array], in_use: Sequence[Array]) -> Array:
        """Store frames as `add` does, but let unchanged rows keep their `old` numbers."""
        changed = [
            row
            for row, own in enumerate(old.T)
            if self.read(own)[0].tobytes() != b"".join(field[row].tobytes() for field in fields)
        ]
        if changed:
            old[:, changed] = self.add([field[changed] for field in fields], in_use)
        return old

    def _store(self, cells: list[bytes]) -> list[int]:
        reused = [self._free.pop() for _ in range(min(len(cells), len(self._free)))]
        size = self._size + len(cells) - len(reused)
        numbers = [*reused, *range(self._size, size)]
        self._put(numbers, cells)
        self._size = size
        self._added_since_sweep += len(cells)
        return numbers

    def _sweep(self, in_use: Sequence[Array]) -> None:
        is_live = np.zeros(self._size, bool)
        is_live[0] = True  # The other frames may be compressed against it.
        for numbers in in_use:
            is_live[numbers] = True
        if not is_live.all():
            self._numbering.keep_only(is_live)
        self._free, self._added_since_sweep = np.flatnonzero(~is_live).tolist(), 0


class MemoryPool(FramePool):
    """Keeps each frame as a `bytes` object of its own, so that it grows without moving any."""

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], level: int | None = None
    ) -> None:
        super().__init__(dtype, shape, level)
        self._cells: list[bytes] = []

    def cells(self, numbers: Array) -> list[Any]:
        return list(map(self._cells.__getitem__, numbers.ravel().tolist()))

    def read(self, *numbers: Array) -> list[Array]:
        # Joining the bytes would be shorter, but only NumPy asks for huge pages for a large batch.
        found = [np.empty((*some.shape, *self.shape), self.dtype) for some in numbers]
        size = self.frame_bytes
        for some, frames in zip(numbers, found, strict=True):
            target = frames.reshape(-1).view(np.uint8).data
            for start, cell in zip(range(0, len(target), size), self.cells(some), strict=True):
                target[start : start + size] = cell
        return found

    def _put(self, numbers: list[int], cells: list[bytes]) -> None:
        for number, cell in zip(numbers, cells, strict=True):
            self._cells[number : number + 1] = [cell]


class CompressedPool(MemoryPool, ZstdFrames):
    """Keeps each frame in memory under zstd."""

    read = ZstdFrames.read

    def held_bytes(self) -> int:
        """Estimate the size from a few hundred frames."""
        some = self._cells[:: len(self._cells) // 256 + 1]
        return sum(map(len, some)) * len(self._cells) // max(1, len(some))

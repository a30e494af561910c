"""The storages that keep one array for each field in memory."""

from typing import Annotated, Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rbtool.buffers.rows import batch_rows
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.columns import (
    Columns,
    CompressedPool,
    FramePool,
    MemoryPool,
    row_bytes,
)
from rbtool.buffers.tensors import CPU, Leaf, device_of, leaf_dtype, to_host, to_tensor
from rbtool.buffers.trees import Tree, describe
from rbtool.data.frames import DEFAULT_LEVEL, Framing, require_zstd
from rbtool.data.limits import require_memory
from rbtool.data.steps import Array, Key, Layout
from rbtool.errors import InputError
from rbtool.options import Range, checked

_WAY_OUT = "Lower max_size, or use storage=memmap (LazyMemmapStorage), which keeps rows on disk."


class LazyTensorStorage(Storage):
    """Keeps rows in the memory of `device`, which it allocates at the first write.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        store_once: Keep one copy of an observation that is also the step before's successor.
            With None, that is done on the CPU for those of 4 KiB or more.
        device: Where the rows are. "auto" is the device of the first write.
    """

    def __init__(
        self,
        max_size: int | None = None,
        *,
        store_once: bool | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(max_size, device=device)
        self.framing = Framing(store_once)

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        if self.device == CPU:
            return _host_columns(capacity, layout)
        columns: dict[Key, Leaf] = {}
        for key, (dtype, shape) in layout.items():
            if dtype.hasobject:
                columns[key] = np.zeros((capacity, *shape), dtype)
            else:
                like = to_tensor(np.zeros(0, dtype))
                columns[key] = torch.zeros(capacity, *shape, dtype=like.dtype, device=self.device)
        return columns

    def new_pool(
        self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> FramePool | None:
        if self.device == CPU:
            pool = MemoryPool(dtype, shape)
            require_memory(capacity * pool.frame_bytes, _WAY_OUT)
            return pool
        if self.framing.store_once:
            raise InputError(
                f"store_once keeps frames in the host's memory, not on {self.device}. Leave it "
                "out, or use a memmap or compressed storage, which move each sample."
            )
        return None


class TensorStorage(LazyTensorStorage):
    """Wraps existing data, whose first dimension is the rows, and starts full.

    Writes go into that data. A TensorDict with no keys starts empty, and gets those of the first
    write.
    """

    sees_all_changes = False

    def __init__(
        self, storage: Any, max_size: int | None = None, *, device: str | torch.device = "auto"
    ) -> None:
        if storage is None:
            raise InputError(
                "TensorStorage needs data to wrap. To start empty, use LazyTensorStorage."
            )
        is_keyless = isinstance(storage, TensorDictBase) and storage.ndim and storage.is_empty()
        rows = None if is_keyless else batch_rows(storage, {})
        count = len(storage) if rows is None else rows.count
        if max_size not in (None, count):
            raise InputError(
                f"max_size is {max_size}, and the data has {count} rows. Leave it out."
            )
        super().__init__(count, device=device)
        self._keyless = storage if is_keyless else None
        self._wrapped = Columns({})
        if rows is not None:
            self._wrap(describe(storage, batched=True), rows.columns)

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        if layout != self._wrapped.layout:
            self._wrapped = Columns(super().allocate(capacity, layout))
            for key, leaf in self._wrapped.arrays.items():
                if self._keyless is not None and not layout[key][0].hasobject:
                    self._keyless.set(key, to_tensor(leaf))
            self._keyless = None
        return self._wrapped.arrays

    def new_pool(self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        """Give no pool, since the user's data has a plain column for each field."""

    def borrow(self, *arguments: Any) -> None:
        """Copy loaded rows into the user's own tensors now, rather than at the first write."""
        super().borrow(*arguments)
        self._make_writable()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_keyless": None, "_wrapped": Columns({})}

    def _wrap(self, tree: Tree, leaves: dict[Key, Any]) -> None:
        self.device = self.device or device_of(leaves)
        for key, leaf in leaves.items():
            if self.device != CPU and not leaf_dtype(leaf).hasobject:
                leaves[key] = to_tensor(leaf).to(self.device).contiguous()
            else:
                array = to_host(leaf)
                # The rows of an expanded tensor are one piece of memory, which a write would smear.
                leaves[key] = array.copy() if _is_expanded(array) else array
        self.tree, self.columns = tree, Columns(leaves)
        self._wrapped = self.columns
        self.ring.advance(self.columns.capacity)


class CompressedStorage(Storage):
    """Keeps rows in the host's memory, with each observation stored once, under lossless zstd.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        compression_level: From 1 to 22. Higher ones write more slowly, and read as fast.
        device: Where sampled rows are moved to.
    """

    @checked
    def __init__(
        self,
        max_size: int | None = None,
        *,
        compression_level: Annotated[int, Range(1, 22)] = DEFAULT_LEVEL,
        device: str | torch.device = "cpu",
    ) -> None:
        require_zstd("CompressedStorage")
        super().__init__(max_size, device=device)
        self.framing = Framing(store_once=True, level=compression_level)

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        return _host_columns(capacity, layout)

    def new_pool(
        self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> FramePool | None:
        return CompressedPool(dtype, shape, self.framing.level)

    def options(self) -> dict[str, Any]:
        return {"max_size": self.max_size, "compression_level": self.framing.level}


def _host_columns(capacity: int, layout: Layout) -> dict[Key, Leaf]:
    require_memory(capacity * row_bytes(layout), _WAY_OUT)
    return {key: np.zeros((capacity, *shape), dtype) for key, (dtype, shape) in layout.items()}


def _is_expanded(array: Array) -> bool:
    return any(size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True))

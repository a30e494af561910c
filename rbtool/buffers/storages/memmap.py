"""The storage that keeps its rows on disk."""

import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.columns import FramePool
from rbtool.buffers.storages.mapped import private_columns, reserve
from rbtool.buffers.tensors import Leaf
from rbtool.data.files import make_folder
from rbtool.data.frames import Framing
from rbtool.data.steps import Array, Key, Layout
from rbtool.options import as_path

_WAY_OUT = "Lower max_size, or set scratch_dir to a folder with more room."


class LazyMemmapStorage(Storage):
    """Keeps rows in a scratch file, so that they may outgrow memory. The file is not a save.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        scratch_dir: Where the file goes; by default the system's temporary folder. It has no name
            until it is shared, and goes with the storage.
        store_once: Keep each observation once, as a `LazyTensorStorage` does.
        device: Where sampled rows are moved to.
    """

    def __init__(
        self,
        max_size: int | None = None,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        store_once: bool | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(max_size, device=device)
        self.framing = Framing(store_once)
        self.scratch_dir = None if scratch_dir is None else as_path("scratch_dir", scratch_dir)
        if self.scratch_dir is not None:
            # Try the folder now. A loaded buffer's first write may be hours away.
            for folder in make_folder(self.scratch_dir):
                folder.rmdir()

    def shared_folder(self) -> Path:
        return self.scratch_dir or Path(tempfile.gettempdir())

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        numeric = {key: field for key, field in layout.items() if not field[0].hasobject}
        mapped = private_columns(self.shared_folder(), capacity, numeric, _WAY_OUT)
        return {
            key: mapped[key] if key in mapped else np.zeros((capacity, *shape), dtype)
            for key, (dtype, shape) in layout.items()
        }

    def new_pool(
        self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> FramePool | None:
        pool = _FilePool(dtype, shape, self.shared_folder())
        pool.make_room(capacity)
        return pool


class _FilePool(FramePool):
    """Keeps frames in a file that has no name, and so goes with the process however that ends."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], folder: Path) -> None:
        super().__init__(dtype, shape)
        make_folder(folder)
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._array: Array = np.empty((0, *shape), dtype)

    def read(self, *numbers: Array) -> list[Array]:
        return [self._array.take(some, 0) for some in numbers]

    def make_room(self, count: int) -> None:
        size = count * self.frame_bytes
        reserve(self._file.fileno(), self._folder, size, _WAY_OUT)
        mapped = mmap.mmap(self._file.fileno(), size)
        self._array = np.ndarray((count, *self.shape), self.dtype, mapped)

    def _put(self, numbers: list[int], cells: list[bytes]) -> None:
        if (needed := max(numbers, default=0) + 1) > len(self._array):
            self.make_room(needed + needed // 64 + 16)
        frames = np.frombuffer(b"".join(cells), self.dtype)
        self._array[numbers] = frames.reshape(len(cells), *self.shape)

"""A storage in memory-mapped files."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbtool.buffers.leaves import Leaf
from rbtool.buffers.rows import Layout
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.pools import FilePool, Pool
from rbtool.buffers.storages.scratch import private_columns
from rbtool.data.files import make_folder
from rbtool.data.frames import Framing
from rbtool.data.steps import Key

_WAY_OUT = "Lower max_size, or set scratch_dir to a folder with more room."


class LazyMemmapStorage(Storage):
    """Rows in a scratch file, so that they may outgrow memory. The file is not a save.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        scratch_dir: Where the file goes; by default the system's temporary folder. It has no name
            until it is shared, and goes with the storage.
        store_once: As for `LazyTensorStorage`.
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
        self.scratch_dir = None if scratch_dir is None else Path(scratch_dir).expanduser()
        if self.scratch_dir is not None:
            # A loaded buffer needs the folder only at its first write, which may be hours away.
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

    def new_pool(self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Pool | None:
        pool = FilePool(dtype, shape, self.shared_folder(), _WAY_OUT)
        pool.make_room(capacity)
        return pool

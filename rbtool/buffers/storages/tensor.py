"""Storages in memory."""

import numpy as np
import torch

from rbtool.buffers.leaves import Leaf, to_tensor
from rbtool.buffers.rows import Layout
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.columns import row_bytes
from rbtool.buffers.trees import CPU
from rbtool.data.room import require_memory
from rbtool.data.steps import Key


class LazyTensorStorage(Storage):
    """Rows in the memory of `device`, allocated at the first write."""

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        if self.device == CPU:
            way_out = (
                "Lower max_size, or keep the rows on disk (storage=memmap, LazyMemmapStorage)."
            )
            require_memory(capacity * row_bytes(layout), way_out)
        columns: dict[Key, Leaf] = {}
        for key, (dtype, shape) in layout.items():
            if self.device == CPU or dtype.hasobject:
                columns[key] = np.zeros((capacity, *shape), dtype)
            else:
                like = to_tensor(np.zeros(0, dtype))
                columns[key] = torch.zeros(capacity, *shape, dtype=like.dtype, device=self.device)
        return columns

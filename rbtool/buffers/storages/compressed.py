"""A storage that compresses its large fields."""

from typing import Any

import numpy as np
import torch

from rbtool.buffers.leaves import Leaf
from rbtool.buffers.rows import Layout
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.pools import CompressedPool, Pool
from rbtool.buffers.storages.tensor import host_columns
from rbtool.data.frames import DEFAULT_LEVEL, Framing, require_zstd
from rbtool.data.steps import Key
from rbtool.errors import InputError


class CompressedStorage(Storage):
    """Rows in the host's memory, with each observation stored once and under lossless zstd.

    Args:
        max_size: The most rows it holds. With None it grows without limit.
        compression_level: From 1 to 22. Higher ones write more slowly, and read as fast.
        device: Where sampled rows are moved to.
    """

    def __init__(
        self,
        max_size: int | None = None,
        *,
        compression_level: int = DEFAULT_LEVEL,
        device: str | torch.device = "cpu",
    ) -> None:
        require_zstd("CompressedStorage")
        if compression_level not in range(1, 23):
            raise InputError(f"compression_level must be from 1 to 22, not {compression_level!r}.")
        super().__init__(max_size, device=device)
        self.framing = Framing(store_once=True, level=int(compression_level))

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        return host_columns(capacity, layout)

    def new_pool(self, capacity: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Pool | None:
        return CompressedPool(dtype, shape, self.framing.level)

    def options(self) -> dict[str, Any]:
        return {"max_size": self.max_size, "compression_level": self.framing.level}

"""What every writer does."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from rbtool.buffers.part import Listener
from rbtool.buffers.rows import Rows
from rbtool.buffers.storages.base import Storage
from rbtool.data.steps import Array


class Writer(Listener):
    """Picks where rows go. A subclass implements `write`."""

    role = "writer"
    keeps_episodes: ClassVar[bool] = True
    """False for a writer that picks rows one by one."""
    keeps_all: ClassVar[bool] = False
    """True for a writer that never gives the index -1."""

    @abstractmethod
    def write(self, storage: Storage, rows: Rows) -> Array:
        """Place rows with `storage.append` or `storage.replace`.

        Returns each row's slot, or -1 for a row that was not kept.
        """

    def add(self, data: Any) -> int:
        """Write one item, and return its index."""
        return int(self._write(data, batched=False)[0])

    def extend(self, data: Any) -> Tensor:
        """Write a batch or a list of items, and return their indices."""
        return torch.from_numpy(self._write(data, batched=True))

    def _write(self, data: Any, batched: bool) -> Array:
        storage = self.storage
        if storage is None:
            raise RuntimeError("The writer has no storage. Call register_storage(storage) first.")
        with storage.lock:
            return self.write(storage, storage.encode(data, batched=batched))

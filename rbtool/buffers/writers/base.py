"""The base class of writers, and the default writer."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from rbtool.buffers.parts import StorageListener
from rbtool.buffers.rows import Rows, plain_as_list
from rbtool.buffers.storages.base import Storage
from rbtool.data.steps import Array


class Writer(StorageListener):
    """Picks where rows go. A subclass implements `write`."""

    role = "writer"
    storage: Storage | None
    keeps_episodes: ClassVar[bool] = True
    """Whether episodes stay whole. They do not if the writer picks rows one by one."""
    keeps_all: ClassVar[bool] = False
    """Whether it keeps every row, and so never returns the index -1."""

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
        return torch.from_numpy(self._write(plain_as_list(data), batched=True))

    def _write(self, data: Any, batched: bool) -> Array:
        storage = self.storage
        if storage is None:
            raise RuntimeError("The writer has no storage. Call register_storage(storage) first.")
        with storage.lock:
            return self.write(storage, storage.encode(data, batched=batched))


class RoundRobinWriter(Writer):
    """Keeps the newest rows: once the storage is full, each write replaces the oldest."""

    shareable = True
    keeps_all = True

    def write(self, storage: Storage, rows: Rows) -> Array:
        return storage.append(rows)

"""The first-in, first-out writer."""

from rbtool.buffers.rows import Rows
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.writers.base import Writer
from rbtool.data.steps import Array


class RoundRobinWriter(Writer):
    """Keeps the newest rows: once the storage is full, each write replaces the oldest."""

    shareable = True
    keeps_all = True

    def write(self, storage: Storage, rows: Rows) -> Array:
        return storage.append(rows)

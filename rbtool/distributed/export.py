"""A shard's rows as they were at one moment, handed out a chunk at a time while writes go on."""

from collections import deque
from dataclasses import dataclass

from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.ring import Ring
from rbtool.buffers.trees import Tree
from rbtool.data.steps import Array, Steps, count_rows, take_rows


@dataclass(frozen=True)
class Contents:
    """All that a save needs of a shard, but the rows."""

    ring: Ring
    tree: Tree | None
    row_bytes: int
    episodic: bool
    needs_ids: bool
    next_episode_id: int
    priorities: Array | None
    """Oldest first."""
    highest: float


class Export:
    """Rows are copied only when they are asked for, or when a write is about to replace them."""

    def __init__(self, storage: Storage, stamps: Array) -> None:
        self._storage, self._stamps = storage, stamps
        self._stop = storage.ring.appended
        self._next = self._stop - len(storage)
        self._copied: deque[Steps] = deque()

    def keep_last(self, count: int) -> Array:
        """Leave out all but the newest rows, before any is taken. Returns their stamps."""
        first = self._stop - count
        self._next = max(self._next, first)
        surplus = sum(map(count_rows, self._copied)) - (self._next - first)
        while surplus:
            chunk = self._copied.popleft()
            if count_rows(chunk) > surplus:
                self._copied.appendleft(take_rows(chunk, slice(surplus, None)))
            surplus = max(0, surplus - count_rows(chunk))
        return self._stamps[len(self._stamps) - count :]

    def take_chunk(self) -> Steps:
        return self._copied.popleft() if self._copied else self._read()

    def before_append(self, count: int) -> None:
        storage = self._storage
        if storage.max_size is not None:
            self._copy_up_to(storage.ring.appended + count - storage.max_size)

    def before_any_change(self) -> None:
        self._copy_up_to(self._stop)

    def _copy_up_to(self, row: int) -> None:
        while self._next < min(row, self._stop):
            self._copied.append(self._read())

    def _read(self) -> Steps:
        ring = self._storage.ring
        chunk = next(self._storage.chunks(self._next - (ring.appended - ring.length)))
        chunk = take_rows(chunk, slice(self._stop - self._next))
        self._next += count_rows(chunk)
        return chunk

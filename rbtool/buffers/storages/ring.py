"""Which slots of a storage are filled, in what order, and by which write."""

from typing import Any

import numpy as np

from rbtool.data.steps import Array


class Ring:
    """Rows are numbered as they are appended, and row n is in slot n % max_size.

    Each write of a row has an id of its own. Ids follow from the row numbers, and take no memory,
    until a row is replaced in place.
    """

    def __init__(self, max_size: int | None) -> None:
        self.max_size = max_size
        self.appended = 0
        self.length = 0
        self.revision = object()
        """Stays the same object for as long as rows are only appended."""
        self._id_offset = 0
        self._ids: Array | None = None

    @property
    def cursor(self) -> int:
        return self.slots(self.appended)  # type: ignore[no-any-return]

    def slots(self, numbers: Any) -> Any:
        return numbers % self.max_size if self.max_size else numbers

    def next_slots(self, count: int) -> Array:
        cursor = self.cursor
        slots = np.arange(cursor, cursor + count)
        return slots % self.max_size if self.max_size and cursor + count > self.max_size else slots

    def slots_by_age(self, start: int = 0, stop: int | None = None) -> Array:
        """The slots of the live rows from `start` to `stop`, where 0 is the oldest."""
        first = self.appended - self.length
        stop = self.length if stop is None else min(stop, self.length)
        return self.slots(np.arange(first + start, first + stop))  # type: ignore[no-any-return]

    def write_ids(self, slots: Array) -> Array:
        if self._ids is not None:
            return self._ids[slots]
        first = self.appended - self.length
        return self._id_offset + first + self.slots(slots - first)  # type: ignore[no-any-return]

    def advance(self, count: int) -> None:
        if self._ids is not None:
            kept = min(count, self.max_size or count)
            numbers = np.arange(self.appended + count - kept, self.appended + count)
            self._record(self.slots(numbers), self._id_offset + numbers)
        self.appended += count
        self.length = min(self.appended, self.max_size or self.appended)

    def mark_replaced(self, slots: Array) -> None:
        if self._ids is None:
            self._ids = self.write_ids(np.arange(self.length))
        self._record(slots, self._id_offset + self.appended + np.arange(len(slots)))
        self._id_offset += len(slots)
        self.revision = object()

    def clear(self) -> None:
        """Forget the rows. Their ids are never used again, so late updates still miss."""
        self._id_offset += self.appended
        self.appended = self.length = 0
        self._ids, self.revision = None, object()

    def state(self) -> dict[str, Any]:
        state = {"max_size": self.max_size, "appended": self.appended, "id_offset": self._id_offset}
        if self._ids is None:
            return state
        return {**state, "write_ids": self._ids[: self.length].copy()}

    def restore(self, state: dict[str, Any], length: int) -> None:
        self.appended, self.length = state["appended"], length
        self._id_offset, self.revision = state["id_offset"], object()
        self._ids = np.array(state["write_ids"]) if "write_ids" in state else None

    def _record(self, slots: Array, ids: Array) -> None:
        assert self._ids is not None
        self._ids = grown(self._ids, int(slots.max()) + 1, self.max_size)
        self._ids[slots] = ids


def grown(array: Array, size: int, max_size: int | None, fill: Any = 0) -> Array:
    """The array itself if it has `size` entries, and else a copy with room to spare."""
    if len(array) >= size:
        return array
    larger = np.full(min(2 * size, max_size or 2 * size), fill, array.dtype)
    larger[: len(array)] = array
    return larger

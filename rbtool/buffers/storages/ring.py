"""Which slots of a storage are filled, in what order, and by which write."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbtool.data.limits import grown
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
        self.revision = 0
        """Stays the same for as long as rows are only appended."""
        self.next_episode_id = 0
        self._id_offset = 0
        self._ids: Array | None = None

    def slots(self, numbers: Any) -> Any:
        return numbers % self.max_size if self.max_size else numbers

    def numbers(self, slots: Array) -> Array:
        """The number of the row that each filled slot holds."""
        first = self.appended - self.length
        if not first:
            return slots.copy()
        oldest = self.slots(first)
        return slots + (first - oldest) + (slots < oldest) * self.length

    def locate(self, index: Array) -> Array:
        """The slots that a user's index means. They differ only in a shared ring."""
        return index

    def next_slots(self, count: int) -> Array:
        cursor = self.slots(self.appended)
        slots = np.arange(cursor, cursor + count)
        return slots % self.max_size if self.max_size and cursor + count > self.max_size else slots

    def slots_by_age(self, start: int = 0, stop: int | None = None) -> Array:
        """The slots of the live rows from `start` to `stop`, where 0 is the oldest."""
        first = self.appended - self.length
        stop = self.length if stop is None else min(stop, self.length)
        return self.slots(np.arange(first + start, first + stop))

    def write_ids(self, slots: Array) -> Array:
        if self._ids is not None:
            return self._ids[slots]
        numbers = self.numbers(slots)
        return numbers + self._id_offset if self._id_offset else numbers

    def holds(self, slots: Array, ids: Array) -> Array:
        """Whether each slot still has the row of that write."""
        filled = (slots >= 0) & (slots < self.length)
        if not self.length:
            return filled
        return filled & (self.write_ids(slots * filled) == ids)

    def retire(self, count: int) -> None:
        """The next `count` slots are about to be written. Only a shared ring must know."""

    def advance(self, count: int) -> None:
        if self._ids is not None and count:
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
        self.revision += 1

    def clear(self) -> None:
        """Forget the rows. Their ids are never used again, so late updates still miss."""
        self._id_offset += self.appended
        self.appended = self.length = 0
        self._ids = None
        self.revision += 1

    def state(self) -> dict[str, Any]:
        state = {
            "max_size": self.max_size,
            "appended": self.appended,
            "id_offset": self._id_offset,
            "next_episode_id": self.next_episode_id,
        }
        if self._ids is None:
            return state
        return {**state, "write_ids": self._ids[: self.length].copy()}

    def restore(self, state: Mapping[str, Any], length: int) -> None:
        self.appended, self.length, self._id_offset = state["appended"], length, state["id_offset"]
        self.next_episode_id = max(self.next_episode_id, state.get("next_episode_id", 0))
        self._ids = np.array(state["write_ids"]) if "write_ids" in state else None
        self.revision += 1

    def copy(self) -> "Ring":
        """A ring of this process's own, whose slots are what this one's `locate` takes."""
        ring, state = Ring(self.max_size), self.state()
        if self.length != self.max_size:
            state["appended"] = self.length
        ring.restore(state, self.length)
        ring.revision = self.revision
        return ring

    def _record(self, slots: Array, ids: Array) -> None:
        assert self._ids is not None
        self._ids = grown(self._ids, int(slots.max()) + 1, self.max_size)
        self._ids[slots] = ids

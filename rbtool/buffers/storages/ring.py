"""A storage's slots: which are filled, in what order, and which ones an index means."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbtool.buffers.tensors import to_host
from rbtool.data.limits import grown
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError


class Ring:
    """The cursor and length of a storage that overwrites its oldest rows once it is full.

    Rows are numbered as they are appended, and row n is in slot n % max_size. Each write of a row
    also has an id, by which a late priority update can tell that its row has gone. The ids follow
    from the row numbers, and take no memory, until a row is replaced in place.
    """

    def __init__(self, max_size: int | None) -> None:
        self.max_size = max_size
        self.appended = 0
        self.length = 0
        self.revision = 0
        """Counts the changes other than appending. Each makes what is known of rows stale."""
        self.next_episode_id = 0
        self._id_offset = 0
        self._ids: Array | None = None

    def slots(self, numbers: Any) -> Any:
        """Return the slots of the rows with these numbers."""
        return numbers % self.max_size if self.max_size else numbers

    def numbers(self, slots: Array) -> Array:
        """Return the number of the row that each filled slot holds."""
        first = self.appended - self.length
        if not first:
            return slots.copy()
        oldest = self.slots(first)
        return slots + (first - oldest) + (slots < oldest) * self.length

    def locate(self, index: Array) -> Array:
        """Return the slots that a user's index means. The two differ only in a shared ring."""
        return index

    def next_slots(self, count: int) -> Array:
        cursor = self.slots(self.appended)
        slots = np.arange(cursor, cursor + count)
        return slots % self.max_size if self.max_size and cursor + count > self.max_size else slots

    def slots_by_age(self, start: int = 0, stop: int | None = None) -> Array:
        """Return the slots of the live rows from `start` to `stop`, where 0 is the oldest."""
        first = self.appended - self.length
        stop = self.length if stop is None else min(stop, self.length)
        return self.slots(np.arange(first + start, first + stop))

    def write_ids(self, slots: Array) -> Array:
        if self._ids is not None:
            return self._ids[slots]
        numbers = self.numbers(slots)
        return numbers + self._id_offset if self._id_offset else numbers

    def holds(self, slots: Array, ids: Array) -> Array:
        """Return whether each slot still has the row that was written under that id."""
        filled = (slots >= 0) & (slots < self.length)
        if not self.length:
            return filled
        return filled & (self.write_ids(slots * filled) == ids)

    def retire(self, count: int) -> None:
        """Note that the next `count` slots are about to be written. Only a shared ring cares."""

    def advance(self, count: int) -> None:
        """Count `count` more rows as appended."""
        if self._ids is not None and count:
            kept = min(count, self.max_size or count)
            numbers = np.arange(self.appended + count - kept, self.appended + count)
            self._record(self.slots(numbers), self._id_offset + numbers)
        self.appended += count
        self.length = min(self.appended, self.max_size or self.appended)

    def mark_replaced(self, slots: Array) -> None:
        """Give new write ids to slots that are written in place."""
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
        state: dict[str, Any] = {
            "max_size": self.max_size,
            "appended": self.appended,
            "id_offset": self._id_offset,
            "next_episode_id": self.next_episode_id,
        }
        if self._ids is None:
            return state
        return state | {"write_ids": self._ids[: self.length].copy()}

    def restore(self, state: Mapping[str, Any], length: int) -> None:
        self.appended, self.length, self._id_offset = state["appended"], length, state["id_offset"]
        self.next_episode_id = max(self.next_episode_id, state.get("next_episode_id", 0))
        self._ids = np.array(state["write_ids"]) if "write_ids" in state else None
        self.revision += 1

    def copy(self) -> "Ring":
        """Return a ring of this process's own, whose slots are this one's indices."""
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


def as_slots(index: Any, length: int, limit: int | None = None) -> Array:
    """Return the slots that an index means. Negative ones count back from `length`.

    A slot at or past `limit`, which is `length` by default, raises an `IndexError`.
    """
    limit = length if limit is None else limit
    if index is Ellipsis:
        return np.arange(length)
    if isinstance(index, slice):
        stop = length if index.stop is None else max(length, min(index.stop, limit))
        return np.arange(*index.indices(stop))
    slots = to_host(index)
    if slots.dtype != np.int64:
        if slots.dtype == bool and slots.shape == (length,):
            return np.flatnonzero(slots)
        if slots.dtype.kind not in "iu" and slots.size:
            raise IndexError(
                f"Rows are picked by integers, a slice or a mask of {length} flags, "
                f"not by {slots.dtype} of shape {list(slots.shape)}."
            )
        slots = slots.astype(np.int64)
    # As unsigned numbers, negative slots are out of range too, so one pass finds both.
    if slots.size and np.maximum.reduce(slots.view(np.uint64), None) >= limit:
        wrong = (slots < -length) | (slots >= limit)
        if wrong.any():
            room = f", and {limit} can be written" if limit > length else ""
            raise IndexError(
                f"Row {slots[wrong][0]} is out of range: {length} rows are filled{room}."
            )
        slots = np.where(slots < 0, slots + length, slots)
    return slots


def require_slot_for_each(slots: Array, count: int) -> None:
    if slots.ndim > 1 or count != slots.size:
        raise InputError(
            f"An index of shape {list(slots.shape)} cannot take {count} rows. "
            "Give a flat index with one slot for each row."
        )


def as_key(name: Any) -> Key | None:
    """Return the key that a string or a tuple of strings stands for, or None for another index."""
    if isinstance(name, str):
        return (name,)
    if isinstance(name, tuple) and name and all(isinstance(part, str) for part in name):
        return name
    return None

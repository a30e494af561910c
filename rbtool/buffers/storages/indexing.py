"""Reading a user's index as an array of slots."""

from typing import Any

import numpy as np

from rbtool.buffers.leaves import to_host
from rbtool.data.steps import Array, Key


def as_slots(index: Any, length: int, limit: int | None = None) -> Array:
    """Slots below `limit`, which defaults to `length`. Negative ones count back from `length`."""
    limit = length if limit is None else limit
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
            raise IndexError(f"Row {slots[wrong][0]} is out of range: {length} rows are filled.")
        slots = np.where(slots < 0, slots + length, slots)
    return slots


def as_key(name: Any) -> Key | None:
    """The key that a string or a tuple of strings stands for. None for any other index."""
    if isinstance(name, str):
        return (name,)
    if isinstance(name, tuple) and name and all(isinstance(part, str) for part in name):
        return name
    return None

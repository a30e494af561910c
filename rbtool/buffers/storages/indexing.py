"""What a user's index means: some slots, a field, or a part of some rows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rbtool.buffers.leaves import to_host
from rbtool.data.steps import Array, Key, dotted, is_under
from rbtool.errors import InputError, nearest

if TYPE_CHECKING:
    from rbtool.buffers.storages.base import Storage


def as_slots(index: Any, length: int, limit: int | None = None) -> Array:
    """Slots below `limit`, which defaults to `length`. Negative ones count back from `length`."""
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
            raise IndexError(f"Row {slots[wrong][0]} is out of range: {length} rows are filled.")
        slots = np.where(slots < 0, slots + length, slots)
    return slots


def require_slot_for_each(slots: Array, count: int) -> None:
    if slots.ndim > 1 or count != slots.size:
        raise InputError(
            f"An index of shape {list(slots.shape)} cannot take {count} rows. "
            "Give a flat index with one slot for each row."
        )


def as_key(name: Any) -> Key | None:
    """The key that a string or a tuple of strings stands for. None for any other index."""
    if isinstance(name, str):
        return (name,)
    if isinstance(name, tuple) and name and all(isinstance(part, str) for part in name):
        return name
    return None


def read_index(storage: "Storage", index: Any, read_rows: Callable[[Array], Any]) -> Any:
    """`storage[index]`, with whole rows read by `read_rows`."""
    if (key := as_key(index)) is not None:
        return _read_field(storage, key)
    index, *inner = index if isinstance(index, tuple) else (index,)
    slots = as_slots(index, len(storage))
    rows = read_rows(slots)
    return rows[(slice(None),) * slots.ndim + tuple(inner)] if inner else rows


def _read_field(storage: "Storage", key: Key) -> Any:
    slots = storage.ring.locate(np.arange(len(storage)))
    tree, fields = storage.leaves(slots[:1]) if len(slots) else (None, {})
    part = tree and tree.find(key)
    if part is None:
        advice = nearest(dotted(key), map(dotted, fields), None if fields else "There are none.")
        raise KeyError(f"The rows have no '{dotted(key)}'. {advice}")
    if storage.holds_items and not part.children:
        values = storage.field(key, slots)  # The items may differ in their other fields.
        assert values is not None
        if values.dtype.hasobject:
            return values.tolist()
        return part.build({key: values}, slots.shape, storage.device)
    leaves = {field: storage.take(field, slots) for field in fields if is_under(field, key)}
    return part.build(leaves, slots.shape, storage.device)

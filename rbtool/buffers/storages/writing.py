"""The steps of a write, in an order that leaves a storage whole if one fails or is interrupted."""

import os
from typing import TYPE_CHECKING

import numpy as np

from rbtool.buffers.part import Listener
from rbtool.buffers.rows import Rows
from rbtool.buffers.trees import device_of
from rbtool.data.steps import Array
from rbtool.errors import InputError

if TYPE_CHECKING:
    from rbtool.buffers.storages.base import Storage


def append(storage: "Storage", rows: Rows) -> Array:
    ring, count, before = storage.ring, rows.count, storage.ring.appended
    slots = kept = ring.next_slots(count)
    listeners = _prepare(storage, rows, ring.length + count)
    if storage.max_size and count > storage.max_size:
        rows, kept = rows.take(slice(-storage.max_size, None)), slots[-storage.max_size :]
    stored = storage.columns.to_stored(rows.columns, ring.length)
    start = kept.item(0)
    fits = start + rows.count <= storage.columns.capacity
    ring.retire(count)
    try:
        storage.columns.write(slice(start, start + rows.count) if fits else kept, stored)
        ring.advance(count)
        storage.episodes.on_append(rows, count)
        for listener in listeners:
            listener.on_write(kept, rows)
    except KeyboardInterrupt:
        _finish_write(storage, kept, rows, before + count - ring.appended, listeners)
        raise
    return slots


def replace(storage: "Storage", slots: Array, rows: Rows) -> None:
    if storage.is_shared:
        raise InputError("Rows of a shared buffer cannot be assigned to: a kill could tear them.")
    length = len(storage)
    new = np.unique(slots[slots >= length])
    if len(new) and new[-1] != length + len(new) - 1:
        raise IndexError(f"Writing row {new[-1]} would leave a gap: {length} rows are filled.")
    listeners = _prepare(storage, rows, length + len(new))
    stored = storage.columns.to_stored(rows.columns, length, slots)
    storage.episodes.before_replace(slots, rows)
    storage.ring.advance(len(new))
    try:
        if len(new) < len(slots):
            storage.ring.mark_replaced(slots)
        storage.columns.write(slots, stored)
        for listener in listeners:
            listener.on_write(slots, rows)
    except KeyboardInterrupt:
        _finish_write(storage, slots, rows, 0, listeners)
        raise


def _prepare(storage: "Storage", rows: Rows, length: int) -> list[Listener]:
    """Do all that can fail before a write changes anything."""
    if storage._pid != os.getpid() and not storage.is_shared:
        raise RuntimeError(
            "This buffer belongs to another process, which would never see this write. "
            "Call share_memory() on it before starting the process."
        )
    listeners = storage.listeners()
    for listener in listeners:
        listener.check_write(rows)
    if storage.tree is None:
        storage.device = storage.device or device_of(rows.columns)
        storage.start_columns(rows.layout(), length)
        storage.tree = rows.tree
    else:
        storage.own_columns(length)
    return listeners


def _finish_write(
    storage: "Storage", slots: Array, rows: Rows, missing: int, listeners: list[Listener]
) -> None:
    """Ctrl-C has landed inside a write, which must not leave a row half old and half new."""
    storage.columns.write(slots, storage.columns.to_stored(rows.columns, len(storage)))
    storage.ring.advance(missing)
    storage.episodes.clear()
    for listener in listeners:
        listener.on_write(slots, rows)

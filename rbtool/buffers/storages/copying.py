"""Copies of a storage: for pickling, for `deepcopy`, and to go back to when a load fails."""

import os
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import numpy as np

from rbtool.buffers.pickling import SetAside
from rbtool.buffers.storages.columns import Columns
from rbtool.buffers.storages.sharing import SharedRing
from rbtool.buffers.trees import CPU

if TYPE_CHECKING:
    from rbtool.buffers.storages.base import Storage


def copy_state(storage: "Storage", private: bool) -> dict[str, Any]:
    """The state of a copy. Unless `private`, a shared storage's is that of a handle."""
    with storage.lock:
        state = {**vars(storage), "save_mark": None}
        if storage.is_shared and not private:
            state["ring"] = state["columns"] = None
        else:
            rows = storage.columns.copy(storage.ring.locate(np.arange(len(storage))))
            state |= {"columns": rows, "ring": storage.ring.copy(), "_shared": None}
        state["listeners"] = [SetAside(listener) for listener in storage.listeners()]
    del state["lock"], state["episodes"]
    # A copy made to start a process is one whose writes the parent would never see.
    return state | {"_pid": storage._pid if get_spawning_popen() else None}


def adopt_state(storage: "Storage", state: dict[str, Any]) -> None:
    vars(storage).update(state, _pid=state["_pid"] or os.getpid())
    if storage.device == CPU:
        storage.device = CPU  # The fast paths know it by identity.
    if (shared := storage._shared) is None:
        storage._start(storage.ring, Columns(state["columns"], borrowed=True))
    else:
        storage._start(SharedRing(shared.scratch.capacity, shared.counters), Columns(shared.arrays))
        storage.lock = shared.lock


def checkpoint(storage: "Storage") -> Callable[[], None]:
    """A function that undoes a load, in the storage and its listeners. Hold the lock throughout."""
    attributes = {**vars(storage), "ring": storage.ring.copy()}
    listeners = [(listener, listener.copy_attributes()) for listener in storage.listeners()]
    # A load makes new columns, except where it writes into the user's own data.
    filled = np.arange(len(storage))
    rows = None if storage.sees_all_changes else storage.columns.gather(filled)

    def undo() -> None:
        vars(storage).update(attributes)
        if rows is not None and not storage.columns.borrowed:
            storage.columns.write(filled, rows)
        storage.episodes.clear()
        for listener, own in listeners:
            vars(listener).update(own)

    return undo

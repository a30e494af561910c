"""Opening whatever a user gives as data. Paths need no torch."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.formats.arrays import InMemory, from_columns
from rbtool.formats.detection import open_dataset


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def open_source(source: Any) -> Dataset:
    """A path, a `ReplayBuffer`, or a TensorDict or dict of arrays in the step layout."""
    if is_path(source):
        return open_dataset(source)

    from tensordict import TensorDictBase

    from rbtool.buffers.replay_buffer import ReplayBuffer
    from rbtool.buffers.storages.tensor import LazyTensorStorage

    if isinstance(source, TensorDictBase) or (
        isinstance(source, ReplayBuffer) and source.storage.holds_items and len(source)
    ):
        rows, source = source, ReplayBuffer(storage=LazyTensorStorage(), seed=0)
        if isinstance(rows, ReplayBuffer):
            source.load_state_dict(rows.state_dict())
        else:
            source.extend(rows if "time" in rows.names else rows.reshape(-1))
    if isinstance(source, ReplayBuffer):
        dataset = InMemory(source.storage.chunks, copy.deepcopy(source.metadata))
        dataset.episodic = source.storage.episodic
        return dataset
    if isinstance(source, Mapping):
        return from_columns(dict(_columns(source, ())))
    raise InputError(
        f"Data is a path, a ReplayBuffer, a TensorDict or a dict of arrays, not a "
        f"{type(source).__name__}."
    )


def _columns(fields: Mapping[Any, Any], prefix: Key) -> Iterator[tuple[Key, Array]]:
    from rbtool.buffers.leaves import to_host

    for name, value in fields.items():
        key = (*prefix, *(name if isinstance(name, tuple) else str(name).split(".")))
        if isinstance(value, Mapping):
            yield from _columns(value, key)
        else:
            rows = to_host(value) if hasattr(value, "detach") else np.asarray(value)
            yield key, rows.astype(object) if rows.dtype.kind in "US" else rows

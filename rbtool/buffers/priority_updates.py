"""The forms that a priority update may take, and the way to one priority for each index."""

import math
from collections.abc import Mapping
from typing import Any

from rbtool.buffers.reductions import Reduction, reduce_rows
from rbtool.buffers.trees import is_tensor_collection
from rbtool.data.steps import Array, Key, dotted
from rbtool.errors import InputError
from rbtool.transforms.batch import child, find


def read_update(index: Any, priority: Any, write_id: Any, key: Key) -> tuple[Any, Any, Any]:
    """The index, priorities and write ids of an update, where `index` may be a whole sample."""
    if is_tensor_collection(index) or isinstance(index, Mapping):
        sample, index = index, child(index, "index")
        write_id = child(sample, "write_id") if write_id is None else write_id
        if index is None:
            raise InputError("The sample has no 'index'. Keep that key, or pass the index itself.")
        if priority is None:
            priority = find(sample, key)
    if priority is None:
        raise InputError(f"No priorities: pass them, or set '{dotted(key)}' in the sample.")
    return index, priority, write_id


def flat_update(
    index: Array, values: Array, ids: Array | None, reduction: Reduction, of_slices: bool
) -> tuple[Array, Array, Array | None]:
    """An update as flat arrays, with one priority for each index."""
    if index.dtype == bool:
        raise InputError("Priorities are set by index, not by mask. Pass mask.nonzero()[:, 0].")
    if ids is not None and ids.shape != index.shape:
        raise InputError(
            f"write_id has shape {list(ids.shape)}, and index has {list(index.shape)}. "
            "Pass both as the sample gave them."
        )
    if index.ndim > 1 and index.size and not of_slices and _is_per_trajectory(index):
        index = index.reshape(len(index), -1)[:, 0]
        ids = None if ids is None else ids.reshape(len(index), -1)[:, 0]
    values = _one_for_each(values, index.shape, reduction)
    return index.reshape(-1), values, None if ids is None else ids.reshape(-1)


def _is_per_trajectory(index: Array) -> bool:
    """Whether the index is that of a sample of trajectories, repeated over their steps."""
    steps = index.reshape(len(index), -1)
    return bool((steps == steps[:, :1]).all())


def _one_for_each(values: Array, shape: tuple[int, ...], reduction: Reduction) -> Array:
    count = math.prod(shape)
    if values.shape[: len(shape)] == shape and values.size:
        return reduce_rows(values.reshape(count, -1), reduction)
    if values.size == 1 or values.shape == shape[: values.ndim]:  # One for all, or per slice.
        shared = reduce_rows(values.reshape(-1), reduction)
        return shared.repeat(count // max(1, values.size))
    raise InputError(
        f"The priorities have shape {list(values.shape)}, which does not start with the "
        f"index's {list(shape)}. Give one for each index."
    )

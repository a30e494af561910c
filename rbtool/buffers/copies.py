"""Copying Python objects, so that writes and samples share nothing with the stored rows."""

import copy
from typing import Any

import numpy as np
from torch import Tensor

from rbtool.buffers.trees import is_tensor_collection, object_array
from rbtool.data.steps import Array

_IMMUTABLE = (str, bytes, int, float, bool, type(None))


def copy_objects(cells: Array) -> Array:
    return object_array(map(copy_item, cells.ravel())).reshape(cells.shape)


def copy_item(item: Any) -> Any:
    """Unlike `deepcopy`, this copies a view's own elements and not the whole tensor behind it."""
    kind = type(item)
    if kind in _IMMUTABLE:
        return item
    if isinstance(item, Tensor):
        return item.detach().clone()
    if is_tensor_collection(item):
        return item.detach().clone()
    if kind is np.ndarray and not item.dtype.hasobject:
        return item.copy()
    if kind is dict:
        return {name: copy_item(member) for name, member in item.items()}
    if kind in (list, tuple):
        return kind(map(copy_item, item))
    try:
        return copy.deepcopy(item)
    except TypeError:
        return item  # Such as an open file or a lock, of which there is only the one.

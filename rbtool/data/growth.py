"""Arrays with one entry per slot, for storages that grow."""

from typing import Any

import numpy as np

from rbtool.data.room import require_memory
from rbtool.data.steps import Array

_UNCHECKED_BYTES = 64 << 20  # Finding out what is free takes longer than a small array does.


def capacity_for(size: int, max_size: int | None) -> int:
    """All that a bounded storage can hold, or else `size` with room to spare."""
    return max_size or size + size // 4


def require_slots(capacity: int, bytes_each: int) -> None:
    """A mapped storage's rows take no memory, so its own check does not cover these arrays."""
    if capacity * bytes_each > _UNCHECKED_BYTES:
        require_memory(capacity * bytes_each, "Lower max_size, or use fewer rows.")


def grown(array: Array, size: int, max_size: int | None, fill: Any = 0) -> Array:
    """The array itself if it has `size` entries, and else a larger copy."""
    if len(array) >= size:
        return array
    capacity = capacity_for(size, max_size)
    require_slots(capacity, array.itemsize)
    larger = np.full(capacity, fill, array.dtype)
    larger[: len(array)] = array
    return larger

"""Arrays with one entry per slot, for storages that grow."""

from typing import Any

import numpy as np

from rbtool.data.steps import Array


def capacity_for(size: int, max_size: int | None) -> int:
    """All that a bounded storage can hold, or else `size` with room to spare."""
    return max_size or size + size // 4


def grown(array: Array, size: int, max_size: int | None, fill: Any = 0) -> Array:
    """The array itself if it has `size` entries, and else a larger copy."""
    if len(array) >= size:
        return array
    larger = np.full(capacity_for(size, max_size), fill, array.dtype)
    larger[: len(array)] = array
    return larger

"""Refusing networks that would not fit in memory, before any is allocated."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from rbtool.data.limits import format_bytes, free_memory
from rbtool.errors import InputError

# A low estimate of the rows that an update holds at each hidden layer, for each copy.
ROWS_PER_COPY = 128


def require_room(
    inputs: int, hidden_sizes: Sequence[int], outputs: int, device: torch.device, copies: int
) -> None:
    """For `copies` float32 copies of a network's weights, and the values that pass through them."""
    weights = sum((a + 1) * b for a, b in pairwise((inputs, *hidden_sizes, outputs)))
    needed = 4 * copies * (weights + ROWS_PER_COPY * sum(hidden_sizes))
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if free is not None and needed > free:
        raise InputError(
            f"hidden_sizes={list(hidden_sizes)} with {inputs:,} inputs needs about "
            f"{format_bytes(needed)} of memory on {device}, and {format_bytes(free)} is free. "
            "Use narrower layers."
        )

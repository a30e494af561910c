"""The action space that a schema's bounds describe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from rbtool.errors import InputError
from rbtool.logs.schema import Action
from rbtool.wording import counted


def bounded_space(
    parts: Sequence[tuple[Action, int]], shape: tuple[int, ...], dtype: DTypeLike
) -> spaces.Box:
    """From each entry of the schema, and the number of values that it covers."""
    for action, width in parts:
        if (count := max(len(action.low), len(action.high))) not in (1, width):
            raise InputError(
                f"The schema gives {count} bounds for '{action.column or 'action'}', which has "
                f"{counted(width, 'value')}. Give one bound for all, or one for each."
            )
    low = np.concatenate([np.broadcast_to(action.low, width) for action, width in parts])
    high = np.concatenate([np.broadcast_to(action.high, width) for action, width in parts])
    kind: Any = np.dtype(dtype)
    return spaces.Box(
        low.astype(kind).reshape(shape), high.astype(kind).reshape(shape), shape, kind.type
    )

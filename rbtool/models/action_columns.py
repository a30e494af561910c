"""An action of any kind as one row of numbers, in its own units, as a log or a memory holds it."""

import math
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.data.action_parts import ActionLabels, labels_of
from rbtool.data.spaces import (
    Space,
    describe_space,
    leaf_spaces,
    leaf_value,
    nest_value,
    value_bounds,
)
from rbtool.data.steps import Array, dotted
from rbtool.errors import InputError
from rbtool.logs.names import label_key
from rbtool.wording import quoted_list, shown


class ActionColumns:
    """The cells of an action's leaves side by side, in the order of its space."""

    def __init__(self, space: Space) -> None:
        self.space, self.leaves = space, leaf_spaces(space)
        sizes = [math.prod(leaf.shape or ()) for leaf in self.leaves.values()]
        ends = pairwise(accumulate(sizes, initial=0))
        self.places = {key: slice(*own) for key, own in zip(self.leaves, ends, strict=True)}
        self.width = sum(sizes)

    def join(self, actions: Any, dtype: torch.dtype) -> Tensor:
        """Return a batch of an environment's actions as [B, width]."""
        parts = [
            leaf_value(actions, key).reshape(-1, place.stop - place.start).to(dtype)
            for key, place in self.places.items()
        ]
        return torch.cat(parts, dim=1)

    def split(self, columns: Tensor) -> Any:
        """Undo `join`, but for the dtypes."""
        leaves = {
            key: columns[:, self.places[key]].reshape(-1, *leaf.shape or ())
            for key, leaf in self.leaves.items()
        }
        return nest_value(self.space, leaves)

    def read(self, actions: Any, labels: ActionLabels | None = None) -> Tensor:
        """Check a user's action or batch, and return [B, width]. Amounts may pass their bounds."""
        parts, fix = [], ""
        with suppress(LookupError, TypeError, ValueError, RuntimeError):
            for key, leaf in self.leaves.items():
                own = labels_of(labels, key)
                kind = f"as one of {quoted_list(own)}" if own else "in finite numbers"
                fix = f"with its part {shown(dotted(key))} {kind}" if key else kind
                parts.append(_rows(_numbered(leaf_value(actions, key), own), leaf))
            fix = "with equally many of each part"
            return torch.from_numpy(np.hstack(parts))
        raise InputError(
            f"{actions!r} is no action of {describe_space(self.space)}, nor a batch of them. Give "
            f"one {fix}."
        )


def _numbered(given: Any, labels: list[str] | None) -> Any:
    """Return a choice's number for each of its labels, and any other values as they are."""
    if not labels or isinstance(given, Tensor):
        return given
    numbers = {label_key(label): number for number, label in enumerate(labels)}
    cells = np.asarray(given, object)
    found = [numbers[label_key(one)] if isinstance(one, str) else one for one in cells.ravel()]
    return np.reshape(found, cells.shape)


def _rows(given: Any, leaf: Space) -> Array:
    """Return one leaf as [B, cells], or raise `ValueError`."""
    values = np.array(given.numpy(force=True) if isinstance(given, Tensor) else given, np.float64)
    size = math.prod(leaf.shape or ())
    rows = values.reshape(1 if values.size == size or not values.ndim else len(values), size)
    if isinstance(leaf, spaces.Box):
        is_valid = np.abs(rows) <= np.finfo(np.float32).max
    else:
        low, high = map(np.ravel, value_bounds(leaf))
        is_valid = rows == rows.round().clip(low, high)
    if not (len(rows) and is_valid.all()):
        raise ValueError
    return rows

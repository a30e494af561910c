"""Noticing that a transform has changed the observations or actions that are stored.

A policy that is trained on changed values would be judged wrongly in the bare environment. So the
buffer's metadata then drops the environment and its spaces, and records why.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import LazyStackedTensorDict
from torch import Tensor

from rbtool.buffers.tensors import to_host
from rbtool.buffers.trees import flatten
from rbtool.containers import find
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps

SPACE_NAMES = {OBSERVATION: "observation_space", ACTION: "action_space"}
_COMPARED_ROWS = 1000


@dataclass
class ChangeWatch:
    """Finds out whether a function changes observations or actions, from the first rows."""

    altered: frozenset[Key] = frozenset()
    _rows_seen: int = 0

    def run(self, function: Callable[[Any], Any], data: Any, batched: bool = True) -> Any:
        """Return `function(data)`, and add the keys that it changed to `altered`."""
        if self._rows_seen >= _COMPARED_ROWS:
            return function(data)
        # The rows are copied, since the function may work in place.
        raw, shape = _copy_of_last_rows(data, batched), getattr(data, "batch_size", None)
        result = function(data)
        self._rows_seen += max(map(len, raw.values()), default=1)
        # Rows cannot be paired up if some were dropped or regrouped.
        if raw and (shape is None or getattr(result, "batch_size", shape) == shape):
            self.altered |= changed_roots(raw, _copy_of_last_rows(result, batched).get)
        return result


def _copy_of_last_rows(data: Any, batched: bool) -> Steps:
    leaves: dict[Key, Any] = {}
    if not isinstance(data, LazyStackedTensorDict):  # Its rows may differ in shape.
        for root in SPACE_NAMES:
            flatten(find(data, root), batched, root, leaves)
    return {
        key: to_host(leaf[-_COMPARED_ROWS:] if batched and leaf.ndim else leaf[None]).copy()
        for key, leaf in leaves.items()
        if isinstance(leaf, np.ndarray | Tensor)
    }


def changed_roots(raw: Steps, stored: Callable[[Key], Array | None]) -> set[Key]:
    """Return which of "observation" and "action" differ between raw and stored rows."""
    return {
        key[:1]
        for key, rows in raw.items()
        if key[:1] in SPACE_NAMES and not _same(rows, stored(key))
    }


def forget_spaces(metadata: Metadata, roots: Collection[Key]) -> None:
    """Record that these fields were changed, and drop their spaces and the environment."""
    for root in roots:
        setattr(metadata, SPACE_NAMES[root], None)
        metadata.env = None
    mark = {"altered": sorted(root[0] for root in roots)}
    if roots and mark not in metadata.provenance:
        metadata.provenance.append(mark)


def is_altered(metadata: Metadata) -> bool:
    """Return whether changed observations or actions were stored."""
    return any(entry.get("altered") for entry in metadata.provenance)


def _same(first: Array, second: Array | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    if first.dtype.hasobject:
        return all(map(np.array_equal, first.flat, second.flat))
    if np.array_equal(first, second):
        return True
    are_floats = first.dtype.kind == second.dtype.kind == "f"  # Rounding to float32 is no change.
    return are_floats and bool(np.allclose(first, second, rtol=1e-6, atol=1e-30, equal_nan=True))

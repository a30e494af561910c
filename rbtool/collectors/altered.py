"""Noticing that stored observations or actions are no longer the environment's own."""

from collections.abc import Callable

import numpy as np

from rbtool.collectors.source import SPACE_NAMES
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, Key, Steps
from rbtool.envs.base import Simulator


def altered_roots(simulator: Simulator) -> set[Key]:
    """Which of observations and actions a transform keeps from being the environment's own."""
    return set(getattr(simulator, "altered", ()))


def changed_roots(raw: Steps, stored: Callable[[Key], Array | None]) -> set[Key]:
    return {
        key[:1]
        for key, rows in raw.items()
        if key[:1] in SPACE_NAMES and not _same(rows, stored(key))
    }


def forget_spaces(metadata: Metadata, roots: set[Key]) -> None:
    """A policy trained on transformed values would be judged wrongly in the bare environment."""
    for root in roots:
        setattr(metadata, SPACE_NAMES[root], None)
        metadata.env = None
    mark = {"altered": sorted(root[0] for root in roots)}
    if roots and mark not in metadata.provenance:
        metadata.provenance.append(mark)


def is_altered(metadata: Metadata) -> bool:
    """Whether a collector found that it stored changed observations or actions."""
    return any(entry.get("altered") for entry in metadata.provenance)


def _same(first: Array, second: Array | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    if first.dtype.hasobject:
        return all(map(np.array_equal, first.flat, second.flat))
    if np.array_equal(first, second):
        return True
    are_floats = first.dtype.kind == second.dtype.kind == "f"  # A narrower one is the same value.
    return are_floats and bool(np.allclose(first, second, rtol=1e-6, atol=1e-30, equal_nan=True))

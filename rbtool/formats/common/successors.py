"""Successors for data that stores none: each row is paired with the one after it."""

from collections.abc import Iterable, Iterator

import numpy as np

from rbtool.data.steps import (
    ACTION_MASK,
    DONE,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    Array,
    Steps,
    count_rows,
    is_under,
    take_rows,
)


def with_successors(steps: Steps, ends: Array) -> Steps:
    """Add each observation's and action mask's successor, and `next.missing`.

    The last row, and each that `ends` flags, has no successor and keeps its own observation.
    """
    missing = ends.astype(bool).reshape(-1)
    missing[-1:] = True
    following = np.arange(len(missing)) + ~missing
    successors = {
        ("next", *key): rows[following]
        for key, rows in steps.items()
        if is_under(key, OBSERVATION) or key == ACTION_MASK
    }
    return steps | successors | {MISSING: missing[:, None]}


def paired_chunks(chunks: Iterable[Steps]) -> Iterator[Steps]:
    """`with_successors` across chunks whose episodes come one after another.

    An episode ends at `next.done` or where its id changes, of which either may be absent.
    """
    held = None
    for chunk in filter(count_rows, chunks):
        if held is not None:
            joined = {key: np.concatenate([rows, chunk[key][:1]]) for key, rows in held.items()}
            yield take_rows(with_successors(joined, _ends(joined)), slice(-1))
        held = chunk
    if held is not None:
        yield with_successors(held, _ends(held))


def with_missing(steps: Steps, missing: Array) -> Steps:
    """Flag stored successors as lost, and replace each by a copy of its observation."""
    marked = steps | {MISSING: missing[:, None]}
    for key, rows in steps.items():
        if is_under(key, OBSERVATION):
            marked["next", *key] = steps["next", *key].copy()
            marked["next", *key][missing] = rows[missing]
    return marked


def rows_differ(first: Array, second: Array) -> Array:
    """For each row, whether any of its values differs. NaN equals NaN."""
    differs = first != second
    if first.dtype.kind == "f" and differs.any():
        differs &= ~(np.isnan(first) & np.isnan(second))
    return differs.any(axis=tuple(range(1, differs.ndim)))


def episode_ids(ends: Array, first: int) -> Array:
    """An id for each row, counted up from `first` after each end."""
    return first + np.cumsum(ends, dtype=np.int64) - ends


def _ends(steps: Steps) -> Array:
    ends = np.zeros(count_rows(steps), bool)
    if DONE in steps:
        ends |= steps[DONE].reshape(-1)
    if EPISODE_ID in steps:
        ids = steps[EPISODE_ID].reshape(-1)
        ends[:-1] |= ids[:-1] != ids[1:]
    return ends

"""Shaping what a file stores into chunks of steps: their end flags, successors and sizes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from rbtool.data.dataset import Dataset, Problem, rows_per_chunk
from rbtool.data.steps import (
    DONE,
    EPISODE_ID,
    MISSING,
    OBSERVATION,
    TERMINATED,
    TRUNCATED,
    Array,
    Layout,
    Steps,
    count_rows,
    dotted,
    is_under,
    needs_successor,
    take_rows,
)
from rbtool.errors import InputError

RESERVED_NAMES = frozenset({"observation", "action", "next", "collector"})
"""The step layout uses these names, so a file's own columns cannot keep them."""

_OBJECT_BYTES = 256  # A guess, since a text's length is not known until it is read.


def complete_flags(flags: Steps) -> Steps:
    """Return all three end flags, given those that were stored. A lone `done` is terminal."""
    done = np.logical_or.reduce(list(flags.values()))
    truncated = flags.get(TRUNCATED, np.zeros_like(done))
    terminated = flags.get(TERMINATED, done & ~truncated)
    complete = {TERMINATED: terminated, TRUNCATED: truncated | (done & ~terminated), DONE: done}
    return {key: rows.reshape(-1, 1) for key, rows in complete.items()}


def with_successors(steps: Steps, ends: Array) -> Steps:
    """Take each observation's and action mask's successor from the following row.

    The last row, and each one that `ends` flags, has none. It keeps its own observation, and
    gets `next.missing`.
    """
    missing = ends.astype(bool).reshape(-1)
    missing[-1:] = True
    following = np.arange(len(missing)) + ~missing
    successors = {
        ("next", *key): rows[following] for key, rows in steps.items() if needs_successor(key)
    }
    return steps | successors | {MISSING: missing[:, None]}


def paired_chunks(chunks: Iterable[Steps]) -> Iterator[Steps]:
    """Apply `with_successors` across chunks whose episodes come one after another."""
    held = None
    for chunk in filter(count_rows, chunks):
        if held is not None:
            joined = {key: np.concatenate([rows, chunk[key][:1]]) for key, rows in held.items()}
            yield take_rows(with_successors(joined, _lacks_successor(joined)), slice(-1))
        held = chunk
    if held is not None:
        yield with_successors(held, _lacks_successor(held))


def _lacks_successor(steps: Steps) -> Array:
    """Flag the rows that are done, or are followed by another episode's row."""
    ends = np.zeros(count_rows(steps), bool)
    if DONE in steps:
        ends |= steps[DONE].reshape(-1)
    if EPISODE_ID in steps:
        ids = steps[EPISODE_ID].reshape(-1)
        ends[:-1] |= ids[:-1] != ids[1:]
    return ends


def with_missing(steps: Steps, missing: Array) -> Steps:
    """Flag stored successors as lost, and replace each by a copy of its observation."""
    marked = steps | {MISSING: missing[:, None]}
    for key, rows in steps.items():
        if is_under(key, OBSERVATION):
            marked["next", *key] = steps["next", *key].copy()
            marked["next", *key][missing] = rows[missing]
    return marked


def rows_differ(first: Array, second: Array) -> Array:
    """Tell for each row whether any of its values differs. NaN counts as equal to NaN."""
    differs = first != second
    if first.dtype.kind == "f" and differs.any():
        differs &= ~(np.isnan(first) & np.isnan(second))
    return differs.any(axis=tuple(range(1, differs.ndim)))


def row_bytes(dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> int:
    return (_OBJECT_BYTES if dtype.hasobject else dtype.itemsize) * math.prod(row_shape)


def even_chunks(parts: Iterable[Steps]) -> Iterator[Steps]:
    """Copy parts of any size, which agree in their fields, into chunks of the usual size."""
    chunk: Steps = {}
    size = filled = 0
    for part in filter(count_rows, parts):
        size = size or rows_per_chunk(sum(row_bytes(a.dtype, a.shape[1:]) for a in part.values()))
        taken = 0
        while count := min(count_rows(part) - taken, size - filled):
            if not filled:
                chunk = {key: np.empty((size, *a.shape[1:]), a.dtype) for key, a in part.items()}
            for key, rows in part.items():
                chunk[key][filled : filled + count] = rows[taken : taken + count]
            taken, filled = taken + count, filled + count
            if filled == size:
                yield chunk
                filled = 0
    if filled:
        yield take_rows(chunk, slice(filled))


def episode_chunks(dataset: Dataset, parts: Iterable[tuple[int, Steps]]) -> Iterator[Steps]:
    """Make chunks from data that is stored episode by episode.

    Each part is an episode's number and some of its steps. The first part sets the fields, with
    their shapes and dtypes, and later parts must agree with it.
    """

    def numbered() -> Iterator[Steps]:
        types: Layout = {}
        for episode, steps in parts:
            types = types or {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()}
            ids = np.full(count_rows(steps), episode, np.int64)
            yield _conformed(dataset, episode, steps, types) | {EPISODE_ID: ids}

    return even_chunks(numbered())


def _conformed(dataset: Dataset, episode: int, steps: Steps, types: Layout) -> Steps:
    """Return an episode's steps in the first episode's dtypes, or refuse them."""

    def refuse(difference: str) -> NoReturn:
        raise InputError(
            f"Episode {episode} of {dataset.path} differs from the first: {difference}. Export "
            "episodes of one kind to each dataset."
        )

    if differing := steps.keys() ^ types.keys():
        key = min(differing)
        refuse(f"it {'has' if key in steps else 'lacks'} '{dotted(key)}'")
    conformed = dict(steps)
    for key, (dtype, shape) in types.items():
        rows = steps[key]
        if rows.shape[1:] != shape:
            refuse(f"'{dotted(key)}' has the shape {list(rows.shape[1:])}, not {list(shape)}")
        if rows.dtype == dtype:
            continue
        other_dtype = f"'{dotted(key)}' is {rows.dtype}, not {dtype}"
        if rows.dtype.hasobject or dtype.hasobject:
            refuse(other_dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            conformed[key] = rows.astype(dtype)
        if not np.array_equal(conformed[key], rows, equal_nan=True):
            if dtype.kind != "f":
                refuse(other_dtype)
            message = (
                f"'{dotted(key)}' is {dtype} in the first episode and {rows.dtype} in later "
                "ones, whose values were rounded. Export every episode with the same dtype."
            )
            dataset.note(Problem("narrowed_dtype", "warning", message, field=dotted(key)))
    return conformed

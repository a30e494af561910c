"""Checking other libraries' columns, and shaping them into chunks of steps."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import (
    DONE,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
)
from rbtool.errors import InputError
from rbtool.wording import counted

Layout: TypeAlias = dict[Key, tuple[np.dtype[Any], tuple[int, ...]]]
"""Each field's dtype, and the shape of a row."""


def layout_of(steps: Steps) -> Layout:
    return {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()}


def row_bytes(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())


def gathered(chunks: Iterable[Steps]) -> Iterator[Steps]:
    """Join small chunks that agree in their fields, such as those of many short files."""
    held: list[Steps] = []
    rows = size = 0
    for chunk in filter(count_rows, chunks):
        size = size or rows_per_chunk(row_bytes(layout_of(chunk)))
        if held and rows + count_rows(chunk) > size:
            yield concatenate(held)
            held, rows = [], 0
        held.append(chunk)
        rows += count_rows(chunk)
    if held:
        yield concatenate(held)


def require_equal_lengths(source: object, lengths: Mapping[str, int]) -> None:
    longest = max(lengths, key=lengths.__getitem__)
    for name, length in lengths.items():
        if length != lengths[longest]:
            raise InputError(
                f"'{name}' in {source} has {counted(length, 'row')}, and '{longest}' has "
                f"{lengths[longest]:,}. Export the data again with one row per step."
            )


def one_per_step(source: object, name: str, rows: Array) -> Array:
    if rows.size != len(rows):
        raise InputError(
            f"'{name}' in {source} has rows of shape {list(rows.shape[1:])}, not one value per "
            "step. Export the data again."
        )
    return rows.reshape(-1)


def as_flags(source: object, name: str, rows: Array, first_row: int) -> Array:
    flags = one_per_step(source, name, rows)
    wrong = (flags != 0) & (flags != 1)
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(
            f"'{name}' in {source} is {flags[row]} at row {first_row + row}, not 0 or 1. Correct "
            "that row."
        )
    return flags.astype(bool)


def complete_flags(flags: Steps) -> Steps:
    """All three end flags, from those that were stored. A lone `done` counts as terminal."""
    done = np.logical_or.reduce(list(flags.values()))
    truncated = flags.get(TRUNCATED, np.zeros_like(done))
    terminated = flags.get(TERMINATED, done & ~truncated)
    complete = {TERMINATED: terminated, TRUNCATED: truncated | (done & ~terminated), DONE: done}
    return {key: rows.reshape(-1, 1) for key, rows in complete.items()}


class StreamEpisodes:
    """Numbers the episodes of environments that step side by side, in the order they start."""

    def __init__(self, first: int = 0) -> None:
        self.next_id = first
        self._latest: Array | int = -1
        self._ended: Array | bool = True

    def ids(self, ends: Array) -> Array:
        """The id of each of the next steps. Both arrays have the shape [time, environments]."""
        starts = np.empty(ends.shape, bool)
        starts[0], starts[1:] = self._ended, ends[:-1]
        new = self.next_id - 1 + np.cumsum(starts, dtype=np.int64).reshape(ends.shape)
        ids = np.maximum.accumulate(np.where(starts, new, self._latest))
        self.next_id += int(starts.sum())
        self._latest, self._ended = ids[-1].copy(), ends[-1].copy()
        return ids

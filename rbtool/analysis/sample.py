"""A uniform sample of a dataset's steps, which is the same however they are chunked."""

from typing import NamedTuple

import numpy as np

from rbtool.analysis.hashing import scrambled
from rbtool.analysis.walking import Chunk
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    OBSERVATION,
    REWARD,
    TIMESTAMP,
    Array,
    Steps,
    concatenate,
    is_under,
    take_rows,
)

MOST_ROWS = 20_000
MOST_BYTES = 16 << 20
_ROOTS = (OBSERVATION, ACTION, REWARD, TIMESTAMP)


class Sample(NamedTuple):
    """In random order, so that any first part is a sample too."""

    rows: Array
    steps: Steps

    def joined(self, other: "Sample") -> "Sample":
        """Return the rows of both, with the fields that they have alike."""
        rows = np.concatenate([self.rows, other.rows])
        steps = {}
        for key, ours in self.steps.items():
            if (theirs := other.steps.get(key)) is not None and theirs[0].size == ours[0].size:
                parts = as_numbers(ours), as_numbers(theirs).reshape(-1, *ours.shape[1:])
                steps[key] = np.concatenate(parts)
        order = np.argsort(scrambled(rows), kind="stable")
        return Sample(rows[order], take_rows(steps, order))


class Sampling:
    """Keeps the rows whose numbers have the lowest hashes."""

    def __init__(self) -> None:
        self._parts: list[Sample] = []
        self._held = 0
        self._size = MOST_ROWS
        self._ceiling = np.uint64(np.iinfo(np.uint64).max)

    def update(self, chunk: Chunk) -> None:
        steps = {k: v for k, v in chunk.steps.items() if any(is_under(k, one) for one in _ROOTS)}
        row_bytes = sum(rows[:1].nbytes for rows in steps.values())
        self._size = min(MOST_ROWS, max(8, MOST_BYTES // max(1, row_bytes)))
        rows = np.arange(chunk.first_row, chunk.first_row + len(chunk))
        picked = np.flatnonzero(scrambled(rows) <= self._ceiling)
        self._parts.append(Sample(rows[picked], take_rows(steps, picked)))
        self._held += len(picked)
        if self._held > 2 * self._size:
            kept = self.sample()
            self._parts, self._held = [kept], len(kept.rows)
            self._ceiling = scrambled(kept.rows[-1:])[0]

    def sample(self) -> Sample:
        if not self._parts:
            return Sample(np.zeros(0, np.int64), {})
        rows = np.concatenate([part.rows for part in self._parts])
        order = np.argsort(scrambled(rows))[: self._size]
        steps = concatenate([part.steps for part in self._parts])
        return Sample(rows[order], take_rows(steps, order))

"""A bounded sample of a dataset's steps, and the forms in which rows are compared.

Rows are picked by a hash and not by a random generator, so that a sample is the same however the
data is chunked. To be compared, rows become vectors of floats or 64-bit hashes.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from rbtool.data.statistics import as_numbers
from rbtool.data.steps import Array, Key, Steps, concatenate, fields_under, take_rows

MOST_ROWS = 20_000
MOST_BYTES = 16 << 20
_FEWEST_ROWS = 8
MOST_VALUES = 1000
"""A field with more values in a row is taken for a picture."""


class Sample(NamedTuple):
    """Steps in a random order, so that any first part of them is a sample too."""

    rows: Array
    """The label of each step, which is usually its row number in the dataset."""
    steps: Steps

    def joined(self, other: "Sample") -> "Sample":
        """Return the rows of both samples, with the fields that they have alike."""
        rows = np.concatenate([self.rows, other.rows])
        steps = {}
        for key, ours in self.steps.items():
            theirs = other.steps.get(key)
            if theirs is not None and theirs[0].size == ours[0].size:
                parts = as_numbers(ours), as_numbers(theirs).reshape(-1, *ours.shape[1:])
                steps[key] = np.concatenate(parts)
        order = np.argsort(_scramble(rows), kind="stable")
        return Sample(rows[order], take_rows(steps, order))


class Reservoir:
    """Draws a sample from a stream, by keeping the rows whose labels have the lowest hashes.

    Rows that share a label stay together and in order. For each chunk, ask for the `candidates`
    and `add` only those, so that the other rows are never copied.
    """

    def __init__(self) -> None:
        self._parts: list[Sample] = []
        self._held = 0
        self._capacity = MOST_ROWS
        self._highest_hash = np.uint64(np.iinfo(np.uint64).max)

    def candidates(self, labels: Array) -> Array:
        """Return the positions of the labels that may still get into the sample."""
        hashes = _scramble(labels)
        if np.count_nonzero(hashes <= self._highest_hash) > MOST_ROWS:
            self._highest_hash = np.partition(hashes, MOST_ROWS)[MOST_ROWS]
        return np.flatnonzero(hashes <= self._highest_hash)

    def add(self, labels: Array, steps: Steps, row_bytes: int) -> None:
        if not len(labels):
            return
        self._capacity = min(MOST_ROWS, max(_FEWEST_ROWS, MOST_BYTES // max(1, row_bytes)))
        self._parts.append(Sample(labels, steps))
        self._held += len(labels)
        if self._held > 2 * self._capacity:
            kept = self.sample()
            self._parts, self._held = [kept], len(kept.rows)
            self._highest_hash = _scramble(kept.rows[-1:])[0]

    def sample(self) -> Sample:
        if not self._parts:
            return Sample(np.zeros(0, np.int64), {})
        labels = np.concatenate([part.rows for part in self._parts])
        order = np.argsort(_scramble(labels), kind="stable")[: self._capacity]
        steps = concatenate([part.steps for part in self._parts])
        return Sample(labels[order], take_rows(steps, order))


def as_vectors(steps: Steps, root: Key, rows: Array | slice = slice(None)) -> Array | None:
    """Return the fields under `root` side by side, as [rows, values] in float64.

    Pictures and text are left out. If nothing else is there, the result is None.
    """
    parts = []
    for column in fields_under(steps, root).values():
        size = math.prod(column.shape[1:])
        if 0 < size <= MOST_VALUES and as_numbers(column[:0]).dtype.kind in "biuf":
            parts.append(as_numbers(column[rows]).reshape(-1, size))
    return np.concatenate(parts, axis=1, dtype=np.float64) if parts else None


def row_hashes(*columns: Array) -> Array:
    """Return a 64-bit hash of each row of these columns, which is equal for equal rows."""
    total, words_before = np.zeros(len(columns[0]), np.uint64), 0
    for column in columns:
        words = _as_words(column)
        odd_factors = _scramble(words_before + np.arange(words.shape[1])) | np.uint64(1)
        total += np.einsum("ij,j->i", words, odd_factors)
        words_before += words.shape[1]
    return _scramble(total)


def _as_words(column: Array) -> Array:
    """View each row as words of at most 32 bits. In wider ones, two flipped signs would cancel."""
    if column.dtype.hasobject:
        texts = (ascii(row).encode() for row in column.tolist())
        return np.fromiter(map(zlib.crc32, texts), np.uint32, len(column))[:, None]
    raw = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
    return raw if raw.shape[1] % 4 else raw.view(np.uint32)


def _scramble(numbers: Array) -> Array:
    """Mix each number's bits with the last steps of SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))

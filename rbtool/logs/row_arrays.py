"""Arrays with an entry for each row of a whole log.

A log may be larger than memory. So such an array is computed a block at a time, and lives in a
mapped temporary file once it is large. The last functions compare and fill neighbouring rows.
"""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.episodes import group_by_id
from rbtool.data.steps import Array, Key, dotted
from rbtool.errors import InputError, JobError

MOST_BYTES_IN_MEMORY = 16 << 20


class Spool:
    """An array that grows at its end. Its file has no name, so none is ever left behind."""

    def __init__(self) -> None:
        self.dtype: np.dtype[Any] | None = None
        """The dtype of the first rows, to which all later ones are cast."""
        self._row_shape: tuple[int, ...] = ()
        self._parts: list[Array] = []
        self._file: IO[bytes] | None = None
        self._rows = 0

    def append(self, rows: Array) -> None:
        if self.dtype is None:
            self.dtype, self._row_shape = rows.dtype, rows.shape[1:]
        self._parts.append(np.ascontiguousarray(rows, self.dtype))
        self._rows += len(rows)
        size = self._rows * self.dtype.itemsize * math.prod(self._row_shape)
        if size > MOST_BYTES_IN_MEMORY and not self.dtype.hasobject:
            self._flush()

    def finish(self) -> Array:
        """Return all rows, in a writable array of their own."""
        if self._file is None:
            return np.concatenate(self._parts)
        with self._file as file:
            content = mmap.mmap(file.fileno(), 0)
        return np.frombuffer(content, self.dtype).reshape(self._rows, *self._row_shape)

    def _flush(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.writelines(part.data for part in self._parts)
            self._file.flush()
        except OSError as error:
            raise JobError(
                f"Cannot write scratch data to {tempfile.gettempdir()}: {error.strerror}. Free "
                "some space there, or set TMPDIR to another folder."
            ) from error
        self._parts = []

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def blocks(count: int, row_bytes: int = 64) -> Iterator[slice]:
    """Divide rows into slices of about a chunk each, if working on a row takes `row_bytes`."""
    size = rows_per_chunk(row_bytes)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def build(count: int, part: Callable[[slice], Array], row_bytes: int = 64) -> Array:
    """Compute an array of at least one row, by calling `part` on each block of its rows."""
    spool = Spool()
    for block in blocks(count, row_bytes):
        spool.append(part(block))
    return spool.finish()


def map_rows(function: Callable[[Array], Array], values: Array) -> Array:
    """Return `function(values)`, for a function that treats each row on its own."""
    return build(len(values), lambda block: function(values[block]), 16 * values[0].size)


def find_rows(count: int, marks: Callable[[slice], Array]) -> Array:
    """Return the numbers of the rows that `marks` marks, a block at a time."""
    if not count:
        return np.zeros(0, np.int64)
    return build(count, lambda block: block.start + np.flatnonzero(marks(block)))


def take(values: Array, rows: Array | None) -> Array:
    """Return `values[rows]`. Here and in the rest of this package, None is every row in order."""
    return values if rows is None else build(len(rows), lambda block: values[rows[block]])


def stable_order(values: Array) -> Array:
    order = np.argsort(values, kind="stable")
    return build(len(order), order.__getitem__)


def group_rows(ids: Array | None, count: int) -> tuple[Array | None, Array]:
    """Return the result of `group_by_id`, with its order moved out of memory."""
    order, is_last = group_by_id(ids, count)
    return None if order is None else build(count, order.__getitem__), is_last


def inverse(order: Array) -> Array:
    """Return the place that each row has in an order of all rows."""
    places = build(len(order), lambda block: np.zeros_like(order[block]))
    for block in blocks(len(order)):
        places[order[block]] = np.arange(block.start, block.stop)
    return places


def run_ends(values: Array) -> Array:
    """Mark the last row of each run of equal values."""
    return np.append(values[1:] != values[:-1], True)


def shifted(flags: Array, rows: int) -> Array:
    """Return the flags moved that many rows later, or earlier if it is negative."""
    result = np.zeros_like(flags)
    if rows > 0:
        result[rows:] = flags[:-rows]
    else:
        result[:rows] = flags[-rows:]
    return result


def are_finite(rows: Array) -> Array:
    """Mark the rows whose values are all finite."""
    return np.asarray(np.isfinite(rows).all(axis=tuple(range(1, rows.ndim))))


def are_empty(rows: Array) -> Array:
    """Mark the rows whose values are all NaN."""
    return np.asarray(np.isnan(rows).all(axis=tuple(range(1, rows.ndim))))


def require_finite(rows: Array, key: Key, place: Callable[[int], str]) -> None:
    """Refuse a field with NaN or infinity. `place` says where one of its rows is from."""
    if not (is_finite := are_finite(rows)).all():
        raise InputError(
            f"{place(int(is_finite.argmin()))}: '{dotted(key)}' holds NaN or infinity. Put "
            "`missing: split` or `missing: hold` in the schema."
        )


def are_nonzero(rows: Array) -> Array:
    """Mark the rows that have a value other than 0 and NaN."""
    return np.asarray((np.abs(rows) > 0).any(axis=tuple(range(1, rows.ndim))))


def fingerprints(rows: Array) -> Array:
    """Return a number for each row, which is the same for rows that are equal as float32."""
    with np.errstate(over="ignore"):
        bits = rows.reshape(len(rows), -1).astype(np.float32).view(np.uint32)
    weights = np.random.default_rng(0).integers(1 << 63, size=bits.shape[1], dtype=np.uint64)
    return bits @ weights


def hold_values(values: Array, starts: Array, rows: Array | None = None) -> None:
    """Replace, in place, each value that is not finite by the latest finite one before it.

    Args:
        starts: The places in `rows` where a new series begins, which takes no earlier value.
        rows: The rows of `values`, in the order in which values are carried forward.
    """
    flat = values.reshape(len(values), -1)
    for block in blocks(len(starts), 32 * flat.shape[1]):
        # The row before the block is already filled, and carries its values in.
        span = slice(max(0, block.start - 1), block.stop)
        chosen = span if rows is None else rows[span]
        part = flat[chosen]
        if not (known := np.isfinite(part)).all():
            latest = np.where(known | starts[span, None], np.arange(len(part))[:, None], 0)
            flat[chosen] = np.take_along_axis(part, np.maximum.accumulate(latest), axis=0)

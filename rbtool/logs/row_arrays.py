"""Arrays as long as a dataset, kept in temporary files once they are large."""

import math
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array
from rbtool.errors import JobError

MOST_BYTES_IN_MEMORY = 16 << 20


class Spool:
    """An array that grows at its end. Its file has no name, so none is ever left behind."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._file: IO[bytes] | None = None
        self._rows = 0
        self.shape: tuple[int, ...] = ()
        self.dtype: np.dtype[Any] | None = None
        """That of the first part, like `shape`, which is a row's."""

    def append(self, rows: Array) -> None:
        if self.dtype is None:
            self.dtype, self.shape = rows.dtype, rows.shape[1:]
        self._parts.append(np.ascontiguousarray(rows, self.dtype))
        self._rows += len(rows)
        size = self._rows * self.dtype.itemsize * math.prod(self.shape)
        if size > MOST_BYTES_IN_MEMORY and not self.dtype.hasobject:
            self._flush()

    def finish(self) -> Array:
        """All rows, in a writable array of their own."""
        if self._file is None:
            return np.concatenate(self._parts)
        with self._file as file:
            content = mmap.mmap(file.fileno(), 0)
        return np.frombuffer(content, self.dtype).reshape(self._rows, *self.shape)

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
    size = rows_per_chunk(row_bytes)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def build(count: int, part: Callable[[slice], Array], row_bytes: int = 64) -> Array:
    """An array of at least one row, computed a block at a time."""
    spool = Spool()
    for block in blocks(count, row_bytes):
        spool.append(part(block))
    return spool.finish()


def gathered(values: Array, rows: Array | None) -> Array:
    """`values[rows]`, where None is every row in order."""
    return values if rows is None else build(len(rows), lambda block: values[rows[block]])


def stable_order(values: Array) -> Array:
    order = np.argsort(values, kind="stable")
    return build(len(order), order.__getitem__)


def inverse(order: Array) -> Array:
    """Where each row is in an order of all rows."""
    places = build(len(order), lambda block: np.zeros_like(order[block]))
    for block in blocks(len(order)):
        places[order[block]] = np.arange(block.start, block.stop)
    return places

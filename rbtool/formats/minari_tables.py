"""The Arrow or Parquet table of a Minari episode, presented as columns like those in HDF5."""

import bisect
import itertools
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.formats.columns import Content, StoredColumns
from rbtool.formats.parquet import arrow_errors, open_parquet

_PADDED = ("actions", "rewards", "terminations", "truncations")
"""The columns whose last row only fills the table up to the final observation."""


class EpisodeTable:
    """An episode's file. A long one has several batches, of which only those in use are held."""

    def __init__(self, path: Path, source: Any) -> None:
        import pyarrow as pa

        self.path = path
        self._read: Callable[[int], Any]
        if path.suffix == ".parquet":
            file = open_parquet(source)
            self.schema = file.schema_arrow
            self._read = partial(file.read_row_group, use_threads=False)
            lengths = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        else:
            reader = pa.ipc.open_file(source)
            self.schema = reader.schema
            self._read = lambda number: pa.table(reader.get_batch(number))
            lengths = [reader.get_batch(n).num_rows for n in range(reader.num_record_batches)]
        self.starts = [0, *itertools.accumulate(lengths)]
        self._held: dict[int, Any] = {}
        self._fields = 0

    def columns(self, fields: Any, path: Key, shapes: dict[Key, tuple[int, ...]]) -> StoredColumns:
        """Return the columns under a path. `shapes` has the rows' shapes, which tables flatten."""
        import pyarrow as pa

        limits.require_depth(self.path, len(path))
        self._fields += len(fields)
        limits.require_field_count(self.path, self._fields)
        found: StoredColumns = {}
        for field in fields:
            key = (*path, field.name)
            if pa.types.is_struct(field.type):
                found |= self.columns(field.type, key, shapes)
            else:
                found[key] = _EpisodeColumn(self, key, field, shapes.get(key))
        return found

    def flat_values(self, key: Key, start: int, stop: int) -> Array | None:
        """Return the values in some rows of a column, or None if any is null."""
        import pyarrow as pa

        first = bisect.bisect_right(self.starts, start) - 1
        batches = range(first, bisect.bisect_left(self.starts, stop))
        with arrow_errors(self.path):
            self._held = {n: self._held[n] if n in self._held else self._read(n) for n in batches}
            table = pa.concat_tables(self._held.values())
            rows = table[key[0]].slice(start - self.starts[first], stop - start).combine_chunks()
            for name in key[1:]:
                rows = rows.field(name)
            values = rows.flatten() if pa.types.is_fixed_size_list(rows.type) else rows
            if rows.null_count or values.null_count:
                return None
            return np.asarray(values.to_numpy(zero_copy_only=False))


class _EpisodeColumn:
    """A `StoredColumn` in an episode's table, where each row of an array is a flat list."""

    def __init__(
        self, table: EpisodeTable, key: Key, field: Any, shape: tuple[int, ...] | None
    ) -> None:
        self._table, self._key = table, key
        self.source, self.name = table.path, "/".join(key)
        is_list = hasattr(field.type, "list_size")
        if b"shape" in (field.metadata or {}):
            shape = tuple(map(int, re.findall(rb"[0-9]{1,18}", field.metadata[b"shape"])))
        stored_shape = (field.type.list_size,) if is_list else ()
        if shape is None or math.prod(shape) != math.prod(stored_shape):
            shape = stored_shape
        self.shape = (max(0, table.starts[-1] - (key[0] in _PADDED)), *shape)
        self.dtype, self.content = _describe_type(field.type.value_type if is_list else field.type)
        limits.require_size(self.source, self.name, self.shape, self.dtype.itemsize)
        if key[0] == "infos" and self.content == "numbers":
            batches = (span for span in itertools.pairwise(table.starts) if span[0] < span[1])
            if any(table.flat_values(key, *span) is None for span in batches):
                self.content = "other"

    def read(self, start: int, stop: int) -> Array:
        stop = min(stop, self.shape[0])
        if (values := self._table.flat_values(self._key, start, stop)) is None:
            raise InputError(
                f"'{self.name}' in {self.source} has empty cells. Export the dataset again."
            )
        return values.reshape(stop - start, *self.shape[1:])


def _describe_type(arrow_type: Any) -> tuple[np.dtype[Any], Content]:
    """Return the dtype that an Arrow type is read as, and what it holds."""
    from pyarrow import types

    if any(test(arrow_type) for test in (types.is_boolean, types.is_integer, types.is_floating)):
        return np.dtype(arrow_type.to_pandas_dtype()), "numbers"
    if types.is_string(arrow_type) or types.is_large_string(arrow_type):
        return np.dtype(object), "text"
    is_binary = types.is_binary(arrow_type) or types.is_large_binary(arrow_type)
    return np.dtype(object), "bytes" if is_binary else "other"

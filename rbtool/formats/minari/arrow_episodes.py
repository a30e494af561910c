"""Episodes as Arrow or Parquet tables: a numbered folder for each."""

import bisect
import itertools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.files import require_inside
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError, missing_extra, one_line
from rbtool.formats.common.stored_columns import Columns, Content
from rbtool.formats.minari.episodes import OUTCOMES, Episode
from rbtool.formats.minari.locations import METADATA_FILE

_PADDED = ("actions", *OUTCOMES)
"""Their last row only fills the table up to the final observation."""


@contextmanager
def arrow_episodes(folder: Path, suffix: str, metadata: Metadata) -> Iterator[Iterator[Episode]]:
    try:
        import pyarrow as pa
    except ImportError as error:
        raise missing_extra(f"A Minari dataset in {suffix.capitalize()}", "tables") from error

    spaces = {"observations": metadata.observation_space, "actions": metadata.action_space}
    shapes = {
        key: leaf.shape or ()
        for name, space in spaces.items()
        if space is not None
        for key, leaf in leaf_spaces(space, (name,)).items()
    }
    names = (entry.name for entry in folder.iterdir())
    numbered = sorted((int(name), name) for name in names if name.isascii() and name.isdigit())
    current = folder

    def episodes() -> Iterator[Episode]:
        nonlocal current
        for number, name in numbered:
            current = require_inside(folder, folder / name / f"part-0.{suffix}")
            with ExitStack() as files:
                table = _Table(current, files)
                columns = table.columns(table.schema, (), shapes)
                yield Episode(number, current, columns, partial(_declared_steps, folder, name))

    try:
        yield episodes()
    except (InputError, PermissionError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = "is missing" if not current.exists() else f"is damaged: {one_line(error)}"
        raise InputError(
            f"{current} {cause.rstrip('.')}. Copy or download the dataset again."
        ) from error


def _declared_steps(folder: Path, name: str) -> int | None:
    path = require_inside(folder, folder / name / METADATA_FILE)
    try:
        return int(json.loads(path.read_bytes())["total_steps"])
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


class _Table:
    """An episode's file, of which only the batches in use are held. A long one has several."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        import pyarrow as pa

        self.path = path
        self._read: Callable[[int], Any]
        source = files.enter_context(pa.memory_map(str(path)))
        if path.suffix == ".parquet":
            import pyarrow.parquet as pq

            file = pq.ParquetFile(source, page_checksum_verification=True)
            self.schema, self._read = (
                file.schema_arrow,
                partial(file.read_row_group, use_threads=False),
            )
            lengths = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        else:
            reader = pa.ipc.open_file(source)
            self.schema, self._read = reader.schema, lambda n: pa.table(reader.get_batch(n))
            lengths = [reader.get_batch(n).num_rows for n in range(reader.num_record_batches)]
        self.starts = [0, *itertools.accumulate(lengths)]
        self._held: dict[int, Any] = {}
        self._fields = 0

    def columns(self, fields: Any, path: Key, shapes: dict[Key, tuple[int, ...]]) -> Columns:
        import pyarrow as pa

        limits.require_depth(self.path, len(path))
        self._fields += len(fields)
        limits.require_field_count(self.path, self._fields)
        found: Columns = {}
        for field in fields:
            key = (*path, field.name)
            if pa.types.is_struct(field.type):
                found |= self.columns(field.type, key, shapes)
            else:
                found[key] = _TableColumn(self, key, field, shapes.get(key))
        return found

    def values(self, key: Key, start: int, stop: int) -> Any:
        import pyarrow as pa

        first = bisect.bisect_right(self.starts, start) - 1
        batches = range(first, bisect.bisect_left(self.starts, stop))
        self._held = {n: self._held[n] if n in self._held else self._read(n) for n in batches}
        table = pa.concat_tables(self._held.values())
        values = table[key[0]].slice(start - self.starts[first], stop - start).combine_chunks()
        for name in key[1:]:
            values = values.field(name)
        return values


class _TableColumn:
    """A `Column` in a table, where each row of an array is a flat list."""

    def __init__(self, table: _Table, key: Key, field: Any, shape: tuple[int, ...] | None) -> None:
        import pyarrow as pa

        self._table, self._key = table, key
        self.source: object = table.path
        self.name = "/".join(key)
        self._is_list = pa.types.is_fixed_size_list(field.type)
        if b"shape" in (field.metadata or {}):
            shape = tuple(int(size) for size in field.metadata[b"shape"].split(b",") if size)
        stored = (field.type.list_size,) if self._is_list else ()
        if shape is None or math.prod(shape) != math.prod(stored):
            shape = stored
        self.shape = (max(0, table.starts[-1] - (key[0] in _PADDED)), *shape)
        self.dtype, self.content = _described(
            field.type.value_type if self._is_list else field.type
        )
        limits.require_size(self.source, self.name, self.shape, self.dtype.itemsize)
        if key[0] == "infos" and self.content == "numbers":
            spans = (span for span in itertools.pairwise(table.starts) if span[0] < span[1])
            if any(self._flat(*span) is None for span in spans):
                self.content = "other"

    def read(self, start: int, stop: int) -> Array:
        values = self._flat(start, stop := min(stop, self.shape[0]))
        if values is None:
            raise InputError(
                f"'{self.name}' in {self.source} has empty cells. Export the dataset again."
            )
        return values.to_numpy(zero_copy_only=False).reshape(stop - start, *self.shape[1:])

    def _flat(self, start: int, stop: int) -> Any:
        """None where a value is null."""
        rows = self._table.values(self._key, start, stop)
        values = rows.flatten() if self._is_list else rows
        return None if rows.null_count or values.null_count else values


def _described(arrow_type: Any) -> tuple[np.dtype[Any], Content]:
    from pyarrow import types

    if any(test(arrow_type) for test in (types.is_boolean, types.is_integer, types.is_floating)):
        return np.dtype(arrow_type.to_pandas_dtype()), "numbers"
    if types.is_string(arrow_type) or types.is_large_string(arrow_type):
        return np.dtype(object), "text"
    is_binary = types.is_binary(arrow_type) or types.is_large_binary(arrow_type)
    return np.dtype(object), "bytes" if is_binary else "other"

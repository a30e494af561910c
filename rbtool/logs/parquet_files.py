"""Parquet files, read a batch at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.limits import require_depth, require_size
from rbtool.formats.common.files import first_bytes
from rbtool.formats.common.parquet_arrays import open_parquet, validated
from rbtool.logs.files import Batch, Table, flattened, plain

# PyArrow does not say whether pages have checksums. In Thrift, a page's header starts with three
# integers, and a checksum is a fourth.
_CHECKED_FIRST_PAGE = re.compile(rb"PAR1(\x15[\x80-\xff]{0,4}[\x00-\x7f]){4}")


def _require_limits(path: Path, name: str, kind: pa.DataType, shape: list[int], depth: int) -> None:
    require_depth(path, depth)
    shape = [*shape, kind.list_size] if pa.types.is_fixed_size_list(kind) else shape
    require_size(path, name, shape, 1)
    for position in range(kind.num_fields):
        _require_limits(path, name, kind.field(position).type, shape, depth + 1)


def read_batches(file: pq.ParquetFile, columns: Sequence[str]) -> Iterator[pa.Table]:
    # A column's metadata has its count too, but PyArrow aborts the process if that is damaged.
    first_row = next(file.iter_batches(1, columns=list(columns), use_threads=False), None)
    values = 0 if first_row is None else sum(map(_count_values, first_row.columns))
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        # Decoding takes several bytes for each value, however small the value is.
        row_bytes = max(16 * values, group.total_byte_size / max(1, group.num_rows))
        size = rows_per_chunk(math.ceil(row_bytes))
        for batch in file.iter_batches(size, [number], list(columns), use_threads=False):
            if len(batch):
                yield pa.Table.from_batches([validated(batch)])


def _count_values(cells: pa.Array) -> int:
    if isinstance(cells, pa.ExtensionArray):
        return _count_values(cells.storage)
    if pa.types.is_struct(cells.type):
        return sum(map(_count_values, cells.flatten()))
    return _count_values(cells.values) if cells.type.num_fields else max(1, len(cells))


class ParquetFile(Table):
    format = "parquet"

    def __init__(self, path: Path) -> None:
        with open_parquet(path) as file:
            schema = file.schema_arrow
            for field in schema:
                _require_limits(path, field.name, field.type, [file.metadata.num_rows], 1)
        self._path, self.metadata = path, schema.metadata or {}
        self.has_checksums = bool(_CHECKED_FIRST_PAGE.match(first_bytes(path, 32)))
        roots = [
            (name, field.name)
            for field in schema
            for name in flattened(pa.schema([field]).empty_table()).column_names
        ]
        self._roots = dict(roots)
        super().__init__(path, [name for name, _ in roots])

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        start = 0
        with open_parquet(self._path) as file:
            roots = list(dict.fromkeys(self._roots[name] for name in columns))
            for batch in map(flattened, read_batches(file, roots)):
                rows = np.arange(start, start := start + len(batch))
                yield Batch({name: plain(batch[name]) for name in columns}, rows)

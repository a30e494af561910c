"""Parquet files, read a batch at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from rbtool.formats.parquet import ParquetReader
from rbtool.logs.files import Batch, Table, flattened, plain


class ParquetFile(Table):
    format = "parquet"

    def __init__(self, path: Path) -> None:
        self._reader = ParquetReader(path)
        schema = self._reader.schema
        self.metadata, self.has_checksums = schema.metadata or {}, self._reader.has_checksums
        roots = [
            (name, field.name)
            for field in schema
            for name in flattened(pa.schema([field]).empty_table()).column_names
        ]
        self._roots = dict(roots)
        super().__init__(path, [name for name, _ in roots])

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        start = 0
        roots = list(dict.fromkeys(self._roots[name] for name in columns))
        for records in self._reader.batches(roots):
            batch = flattened(pa.Table.from_batches([records]))
            rows = np.arange(start, start := start + len(batch))
            yield Batch({name: plain(batch[name]) for name in columns}, rows)

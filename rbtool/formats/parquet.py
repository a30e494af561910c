"""Reading Parquet files a batch at a time, and turning Arrow's columns into NumPy arrays.

PyArrow comes with the `tables` extra, so it is imported only once a file needs it.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key
from rbtool.errors import missing_extra, one_line
from rbtool.formats.files import damaged, first_bytes
from rbtool.formats.pickles import NotPlainPickleError, load_plain

# PyArrow does not say whether pages have checksums. In Thrift, a page's header starts with three
# integers, and a checksum is a fourth.
_CHECKED_FIRST_PAGE = re.compile(rb"PAR1(\x15[\x80-\xff]{0,4}[\x00-\x7f]){4}")
_DECODING_BYTES_PER_VALUE = 16


def is_parquet(path: Path) -> bool:
    return first_bytes(path, 4) == b"PAR1"


def open_parquet(source: Any) -> Any:
    """Open a path or an Arrow stream so that it is read in pieces, with checksums verified."""
    import pyarrow.parquet as pq

    return pq.ParquetFile(
        source, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
    )


class ParquetReader:
    """A Parquet file whose declared sizes are within rbtool's limits.

    The file is open only while its batches are being read. Damage raises an `InputError`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            limits.require_field_count(path, file.metadata.num_columns)
            self.schema = file.schema_arrow
            for field in self.schema:
                self._require_limits(field.name, field.type, [file.metadata.num_rows])

    @property
    def has_checksums(self) -> bool:
        """Whether its pages carry checksums, which reading then verifies."""
        return bool(_CHECKED_FIRST_PAGE.match(first_bytes(self.path, 32)))

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Any]:
        """Yield Arrow record batches of the named columns, or of all. No batch is empty."""
        names = None if columns is None else list(columns)
        with self._open() as file:
            # Encoded columns can be far smaller than their values, so one row is measured. The
            # columns' metadata has counts too, but PyArrow aborts the process if that is damaged.
            first_row = next(file.iter_batches(1, columns=names, use_threads=False), None)
            measured = 0 if first_row is None else _bytes_to_decode(first_row)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                declared = group.total_byte_size // max(1, group.num_rows)
                limits.require_size(self.path, "its columns", [0, declared], 1)
                size = rows_per_chunk(max(measured, declared))
                for batch in file.iter_batches(size, [number], names, use_threads=False):
                    if len(batch):
                        yield validated(batch)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with arrow_errors(self.path), open_parquet(self.path) as file:
            yield file

    def _require_limits(self, name: str, kind: Any, shape: list[int], depth: int = 1) -> None:
        limits.require_depth(self.path, depth)
        if hasattr(kind, "list_size"):
            shape = [*shape, kind.list_size]
        limits.require_size(self.path, name, shape, 1)
        for position in range(kind.num_fields):
            self._require_limits(name, kind.field(position).type, shape, depth + 1)


def import_pyarrow(purpose: str) -> Any:
    """Return the `pyarrow` module, or say which extra the `purpose` needs."""
    try:
        import pyarrow
    except ImportError as error:
        raise missing_extra(purpose, "tables") from error
    return pyarrow


@contextmanager
def arrow_errors(path: Path) -> Iterator[None]:
    """Report whatever PyArrow raises while it reads a file as damage to that file."""
    pa = import_pyarrow(f"Reading {path}")
    path.open("rb").close()  # A lack of permission must not be called damage.
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise damaged(path, one_line(error)) from error


def validated(batch: Any) -> Any:
    """Return a batch after checking all of it, since reading does not check that text is UTF-8."""
    batch.validate(full=True)
    return batch


def _bytes_to_decode(row: Any) -> int:
    values = sum(map(_count_values, row.columns))
    return int(max(_DECODING_BYTES_PER_VALUE * values, 2 * row.nbytes))


def _count_values(cells: Any) -> int:
    import pyarrow as pa

    if isinstance(cells, pa.ExtensionArray):
        return _count_values(cells.storage)
    if pa.types.is_struct(cells.type):
        return sum(map(_count_values, cells.flatten()))
    return _count_values(cells.values) if cells.type.num_fields else max(1, len(cells))


def batch_arrays(path: Path, batch: Any) -> dict[Key, Array | None]:
    """Return a record batch as arrays, with a key for each member of a struct.

    A column that has gaps, or rows of several shapes, makes no array and is None.
    """
    arrays: dict[Key, Array | None] = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        arrays |= _leaves(path, (field.name,), field, column)
    return arrays


def _leaves(path: Path, key: Key, field: Any, column: Any) -> dict[Key, Array | None]:
    import pyarrow as pa

    limits.require_depth(path, len(key))
    if not pa.types.is_struct(column.type):
        rows, shape = _to_numpy(column), _tensor_shape(field)
        if rows is not None and shape is not None and math.prod(shape) * len(rows) == rows.size:
            rows = rows.reshape(len(rows), *shape)
        return {key: rows}
    leaves: dict[Key, Array | None] = {}
    for member, values in zip(column.type, column.flatten(), strict=True):
        leaves |= _leaves(path, (*key, member.name), member, values)
    return leaves


def _to_numpy(column: Any) -> Array | None:
    import pyarrow as pa

    shape = [len(column)]
    while not column.null_count and len(shape) <= limits.MOST_DEPTH:
        kind = column.type
        if isinstance(kind, pa.BaseExtensionType):
            column = column.storage
        elif pa.types.is_dictionary(kind):
            column = column.dictionary_decode()
        elif pa.types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            column = column.flatten()
        elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
            lengths = np.diff(column.offsets.to_numpy())
            if not len(lengths) or (lengths != lengths[0]).any():
                return None
            shape.append(int(lengths[0]))
            column = column.flatten()
        elif pa.types.is_nested(kind):
            return None
        else:
            return np.array(column.to_numpy(zero_copy_only=False)).reshape(shape)
    return None


def _tensor_shape(field: Any) -> Sequence[int] | None:
    """Return the shape that a column of tensors declares, whose values are flat lists.

    Arrow has it in the column's type. Ray has it in the metadata, as JSON or as a pickle.
    """
    shape = getattr(field.type, "shape", None)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        entry = metadata.get(b"ARROW:extension:metadata", b"")
        try:
            shape = json.loads(entry) if entry.startswith(b"[") else load_plain(entry)
        except (ValueError, RecursionError, NotPlainPickleError):
            return None
    if not isinstance(shape, list | tuple) or len(shape) > limits.MOST_DEPTH:
        return None
    return shape if all(type(size) is int and size > 0 for size in shape) else None

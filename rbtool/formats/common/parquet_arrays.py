"""The columns of a Parquet file as NumPy arrays, a batch at a time."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key
from rbtool.errors import missing_extra, one_line
from rbtool.formats.common.files import damaged, first_bytes
from rbtool.formats.common.plain_pickles import NotPlainPickleError, load_plain


def is_parquet(path: Path) -> bool:
    return first_bytes(path, 4) == b"PAR1"


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise missing_extra(f"Reading {path}", "tables") from error

    with path.open("rb"):  # So that a lack of permission is not called damage.
        pass
    try:
        with pq.ParquetFile(
            path, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        ) as file:
            limits.require_field_count(path, file.metadata.num_columns)
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise damaged(path, one_line(error)) from error


def validated(batch: Any) -> Any:
    """Reading does not check that text is UTF-8, and whatever uses it later would fail."""
    batch.validate(full=True)
    return batch


def record_batches(path: Path, file: Any, names: Sequence[str] | None = None) -> Iterator[Any]:
    """Batches of about `CHUNK_BYTES`, of the named columns or of all."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if group.num_rows < 1:
            continue
        declared = [file.metadata.num_rows, group.total_byte_size // group.num_rows]
        limits.require_size(path, "its columns", declared, 1)
        read = partial(file.iter_batches, row_groups=[number], columns=names, use_threads=False)
        # Encoded columns can be far smaller than their values, so a row is measured.
        for first in itertools.islice(read(1), 1):
            yield from map(validated, filter(len, read(rows_per_chunk(2 * first.nbytes))))


def batch_arrays(path: Path, batch: Any) -> dict[Key, Array | None]:
    """Structs nest. A column is None where it has gaps or rows of several shapes."""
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
    return {
        leaf: rows
        for member, values in zip(column.type, column.flatten(), strict=True)
        for leaf, rows in _leaves(path, (*key, member.name), member, values).items()
    }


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
    """Arrow's and Ray's tensors are flat lists. Ray gives their shape as JSON or as a pickle."""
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

"""Parquet files that rbtool wrote, whose metadata says what each column is."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rbtool.data import values
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.dataset import Dataset
from rbtool.data.limits import require_depth, require_field_count, require_size
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, Key, Steps, require_distinct, to_key
from rbtool.errors import InputError, one_line
from rbtool.formats.parquet import ParquetReader
from rbtool.wording import shown

METADATA_KEY, VERSION = b"rbtool", 1
_ENCODINGS = ("plain", "bytes", "text", "json")


@dataclass(frozen=True)
class StoredField:
    """A row's values lie flat in one cell, which is a list unless there is exactly one."""

    column: str
    key: Key
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    encoding: str
    """Numbers are plain, or bytes where Parquet lacks their dtype. Objects are text or json."""

    @property
    def width(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.encoding == "bytes" else 1)

    @property
    def item_type(self) -> pa.DataType:
        if self.dtype.hasobject:
            return pa.string()
        return pa.uint8() if self.encoding == "bytes" else pa.from_numpy_dtype(self.dtype)

    @property
    def cell_type(self) -> pa.DataType:
        if self.width < 2:
            return self.item_type if self.width else pa.null()
        return pa.list_(self.item_type, self.width)

    def to_json(self) -> dict[str, Any]:
        dtype = self.dtype.str if self.dtype.kind in "mM" else values.dtype_name(self.dtype)
        layout = {"dtype": dtype, "shape": list(self.shape), "encoding": self.encoding}
        return {"column": self.column, "key": list(self.key), **layout}

    @classmethod
    def from_json(cls, entry: Any, path: Path) -> Self:
        key, dtype = to_key("key", entry["key"]), values.named_dtype(entry["dtype"])
        require_depth(path, len(key))
        require_size(path, entry["column"], [0, *entry["shape"]], dtype.itemsize)
        if entry["encoding"] not in _ENCODINGS[2 * dtype.hasobject :][:2]:
            raise ValueError(f"unknown encoding {entry['encoding']!r}")
        return cls(str(entry["column"]), key, dtype, tuple(entry["shape"]), entry["encoding"])

    def encode(self, rows: Array) -> pa.Array:
        if not self.width:
            return pa.nulls(len(rows))
        flat: Any = np.ascontiguousarray(rows, self.dtype).reshape(-1)
        if self.encoding == "json":
            flat = [json.dumps(values.to_json(cell)) for cell in flat]
        items = pa.array(flat.view(np.uint8) if self.encoding == "bytes" else flat, self.item_type)
        return items if self.width == 1 else pa.FixedSizeListArray.from_arrays(items, self.width)

    def decode(self, cells: pa.Array) -> Array:
        if not self.width:
            return np.empty((len(cells), *self.shape), self.dtype)
        items = cells if self.width == 1 else cells.flatten()
        if pa.types.is_dictionary(items.type):
            items = items.dictionary_decode()
        if pa.types.is_large_string(items.type) or pa.types.is_string_view(items.type):
            items = items.cast(pa.string())
        if cells.null_count or items.null_count or items.type != self.item_type:
            raise ValueError(f"it has empty cells, or cells that are not {self.item_type}")
        flat = items.to_numpy(zero_copy_only=False, writable=True)
        if self.encoding == "json":
            flat = np.fromiter(map(values.from_text, flat), object)
        flat = flat.view(self.dtype) if self.encoding == "bytes" else flat
        return np.asarray(flat.reshape(len(cells), *self.shape))


def open_parquet_steps(path: Path) -> Dataset | None:
    """Return None for a person's own table, or one that has since lost or gained a column."""
    reader = ParquetReader(path)
    if METADATA_KEY not in (reader.schema.metadata or {}):
        return None
    try:
        entry = json.loads(reader.schema.metadata[METADATA_KEY])
        if entry["version"] != VERSION:
            raise InputError(
                f"{path} has version {shown(entry['version'])} of rbtool's Parquet layout, and "
                f"this rbtool reads version {VERSION}. Upgrade rbtool."
            )
        require_field_count(path, len(entry["fields"]))
        fields = [StoredField.from_json(one, path) for one in entry["fields"]]
        require_distinct([field.key for field in fields])
        metadata = Metadata.from_json(entry["metadata"])
        episodic = bool(entry["episodic"])
    except DECODING_ERRORS as error:
        if type(error) is InputError:  # It names the file and the fix already.
            raise
        raise InputError(
            f"The rbtool metadata in {path} is damaged: {one_line(error)}. Convert the data again."
        ) from error
    if {field.column for field in fields} != set(reader.schema.names):
        return None
    steps = ParquetSteps(path, fields, metadata, reader.has_checksums)
    steps.episodic = episodic
    return steps


class ParquetSteps(Dataset):
    format = "parquet"

    def __init__(
        self, path: Path, fields: list[StoredField], metadata: Metadata, has_checksums: bool
    ) -> None:
        super().__init__(path, metadata)
        self._fields, self._has_checksums = fields, has_checksums

    def damage(self) -> list[str] | None:
        return [] if self._has_checksums else None  # Reading refuses a page that fails.

    def chunks(self) -> Iterator[Steps]:
        for batch in ParquetReader(self.path).batches([field.column for field in self._fields]):
            yield {field.key: self._decode(field, batch) for field in self._fields}

    def _decode(self, field: StoredField, batch: pa.RecordBatch) -> Array:
        try:
            return field.decode(batch[field.column])
        except DECODING_ERRORS as error:
            raise InputError(
                f"The column {shown(field.column)} of {self.path} is not as the file's metadata "
                f"says: {one_line(error)}. Convert the data again."
            ) from error

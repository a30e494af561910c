"""The Parquet files that rbtool writes: a column for each field, described in the metadata."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rbtool.data import values
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.dataset import Dataset
from rbtool.data.limits import require_depth, require_field_count, require_size
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, Key, Steps, count_rows, dotted, require_distinct, to_key
from rbtool.errors import InputError, one_line
from rbtool.formats.export import Export
from rbtool.formats.files import DataFiles
from rbtool.formats.parquet import ParquetReader, import_pyarrow, is_parquet
from rbtool.wording import shown

_METADATA_KEY, _VERSION = b"rbtool", 1
_ROW_GROUP_BYTES = 16 << 20


def open_parquet_steps(files: DataFiles) -> Dataset | None:
    """Return None for a person's own table, or one that has since lost or gained a column."""
    path = files.path
    if not is_parquet(path):
        return None
    reader = ParquetReader(path)
    if _METADATA_KEY not in (reader.schema.metadata or {}):
        return None
    try:
        entry = json.loads(reader.schema.metadata[_METADATA_KEY])
        if entry["version"] != _VERSION:
            raise InputError(
                f"{path} has version {shown(entry['version'])} of rbtool's Parquet layout, and "
                f"this rbtool reads version {_VERSION}. Upgrade rbtool."
            )
        require_field_count(path, len(entry["fields"]))
        fields = [_ParquetField.from_json(one, path) for one in entry["fields"]]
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
    steps = ParquetSteps(reader, fields, metadata)
    steps.episodic = episodic
    return steps


class ParquetSteps(Dataset):
    format = "parquet"

    def __init__(
        self, reader: ParquetReader, fields: list["_ParquetField"], metadata: Metadata
    ) -> None:
        super().__init__(reader.path, metadata)
        self._reader, self._fields = reader, fields

    def damage(self) -> list[str] | None:
        return [] if self._reader.has_checksums else None  # Reading refuses a page that fails.

    def chunks(self) -> Iterator[Steps]:
        for batch in self._reader.batches([field.column for field in self._fields]):
            yield {field.key: self._decode(field, batch) for field in self._fields}

    def _decode(self, field: "_ParquetField", batch: Any) -> Array:
        try:
            return field.decode(batch[field.column])
        except DECODING_ERRORS as error:
            raise InputError(
                f"The column {shown(field.column)} of {self.path} is not as the file's metadata "
                f"says: {one_line(error)}. Convert the data again."
            ) from error


def write_parquet_steps(export: Export, path: Path) -> list[str]:
    pa = import_pyarrow("Writing Parquet")
    import pyarrow.parquet as pq

    encodings = _choose_encodings(export)
    fields: dict[str, _ParquetField] = {}
    for key, (dtype, shape) in export.fields.items():
        if encoding := encodings[key]:
            column = dotted(key)
            while column in fields:  # A part of a key may itself hold a dot.
                column += "_"
            native = dtype.newbyteorder("=")
            fields[column] = _ParquetField(column, key, native, shape, encoding)
    description = {
        "version": _VERSION,
        "fields": [field.to_json() for field in fields.values()],
        "episodic": export.data.episodic,
        "metadata": export.data.metadata.to_json(),
    }
    schema = pa.schema(
        [(field.column, field.cell_type) for field in fields.values()],
        {_METADATA_KEY: json.dumps(description)},
    )
    with pq.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_page_checksum=True
    ) as writer:
        # A source's chunks may be as small as an episode, which would make poor row groups.
        waiting, size = [], 0
        for chunk in filter(count_rows, export.data.chunks()):
            cells = [field.encode(chunk[field.key]) for field in fields.values()]
            waiting.append(pa.record_batch(cells, schema=schema))
            size += waiting[-1].get_total_buffer_size() + 1000 * len(fields)
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(waiting))
                waiting, size = [], 0
        if waiting:
            writer.write_table(pa.Table.from_batches(waiting))
    return [
        f"'{dotted(key)}' holds objects that only pickle can store, and was left out."
        for key, encoding in encodings.items()
        if encoding is None
    ]


def _choose_encodings(export: Export) -> dict[Key, str | None]:
    """Choose each field's encoding, which is None for a field that cannot be stored."""
    encodings: dict[Key, str | None] = {}
    for key, (dtype, _) in export.fields.items():
        is_plain = dtype.kind in "biuf" and dtype.itemsize <= 8
        encodings[key] = "text" if dtype.hasobject else "plain" if is_plain else "bytes"
    objects = [key for key, encoding in encodings.items() if encoding == "text"]
    for chunk in export.data.chunks() if objects else ():
        for key in objects:
            cells = chunk[key].reshape(-1).tolist()
            if encodings[key] is not None and not all(type(cell) is str for cell in cells):
                try:
                    values.to_json(cells)
                    encodings[key] = "json"
                except values.NotPlainError:
                    encodings[key] = None
    return encodings


@dataclass(frozen=True)
class _ParquetField:
    """How a field is stored. A row's values lie flat in one cell, as a list if they are several."""

    column: str
    key: Key
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    encoding: str
    """For numbers "plain", or "bytes" if Parquet lacks the dtype. For objects "text" or "json"."""

    @property
    def width(self) -> int:
        return math.prod(self.shape) * (self.dtype.itemsize if self.encoding == "bytes" else 1)

    @property
    def item_type(self) -> Any:
        import pyarrow as pa

        if self.dtype.hasobject:
            return pa.string()
        return pa.uint8() if self.encoding == "bytes" else pa.from_numpy_dtype(self.dtype)

    @property
    def cell_type(self) -> Any:
        import pyarrow as pa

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
        if entry["encoding"] not in (("text", "json") if dtype.hasobject else ("plain", "bytes")):
            raise ValueError(f"unknown encoding {entry['encoding']!r}")
        return cls(str(entry["column"]), key, dtype, tuple(entry["shape"]), entry["encoding"])

    def encode(self, rows: Array) -> Any:
        import pyarrow as pa

        if not self.width:
            return pa.nulls(len(rows))
        flat: Any = np.ascontiguousarray(rows, self.dtype).reshape(-1)
        if self.encoding == "json":
            flat = [json.dumps(values.to_json(cell)) for cell in flat]
        items = pa.array(flat.view(np.uint8) if self.encoding == "bytes" else flat, self.item_type)
        return items if self.width == 1 else pa.FixedSizeListArray.from_arrays(items, self.width)

    def decode(self, cells: Any) -> Array:
        import pyarrow as pa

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

"""Writing steps as one Parquet file, with a column for each field."""

import json
from pathlib import Path

from rbtool.data import values
from rbtool.data.steps import Key, count_rows, dotted
from rbtool.formats.writing import Export
from rbtool.logs.opening import require_libraries

_ROW_GROUP_BYTES = 16 << 20


def write_parquet(export: Export, path: Path) -> list[str]:
    require_libraries("Writing Parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    from rbtool.formats.parquet_steps import METADATA_KEY, VERSION, StoredField

    encodings = _encodings(export)
    fields: dict[str, StoredField] = {}
    for key, (dtype, shape) in export.fields.items():
        if encoding := encodings[key]:
            column = dotted(key)
            while column in fields:  # A part of a key may itself hold a dot.
                column += "_"
            native = dtype.newbyteorder("=")
            fields[column] = StoredField(column, key, native, shape, encoding)
    description = {
        "version": VERSION,
        "fields": [field.to_json() for field in fields.values()],
        "episodic": export.data.episodic,
        "metadata": export.data.metadata.to_json(),
    }
    schema = pa.schema(
        [(field.column, field.cell_type) for field in fields.values()],
        {METADATA_KEY: json.dumps(description)},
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


def _encodings(export: Export) -> dict[Key, str | None]:
    """None for a field that cannot be stored."""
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

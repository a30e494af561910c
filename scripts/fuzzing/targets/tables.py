"""Logs as CSV, JSON Lines, Parquet and npz, and the Parquet that rbtool writes."""

import gzip
import json
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rbtool.buffers.trees import object_array
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.jobs.convert import convert
from scripts.fuzzing import logs
from scripts.fuzzing.cases import Case
from scripts.fuzzing.changes import change_file, change_value, to_text
from scripts.fuzzing.samples import make_metadata, make_steps, same_steps

_CELLS = (
    *(
        "1e999",
        "-0",
        "1,5",
        "1.2.3",
        "0x10",
        "1_0",
        "١٢",
        "²",
        "9" * 5000,
        "[",
        "[1,",
        "[[1],[2,3]]",
    ),
    *("[1 2 ... 9]", "tensor(", "TRUE", "#N/A", "9999-12-31", "0001-01-01", "2024-02-30", "24:61"),
    *(
        "2024-03-31 02:30:00",
        "2024-03-01T10:00:00+99:00",
        "1/2/3",
        " " * 50_000 + "x",
        '"',
        "1e-999",
    ),
)
_TYPES = (
    *(pa.string(), pa.binary(), pa.bool_(), pa.float16(), pa.uint64(), pa.int8(), pa.null()),
    *(pa.decimal128(30, 5), pa.date32(), pa.timestamp("s"), pa.timestamp("ns", "Nowhere/Else")),
    *(pa.duration("s"), pa.time64("us"), pa.list_(pa.string()), pa.list_(pa.list_(pa.int8()))),
    *(pa.list_(pa.float32(), 2), pa.large_list(pa.float64()), pa.map_(pa.string(), pa.int8())),
    *(pa.struct({"x": pa.int8()}), pa.dictionary(pa.int8(), pa.string()), pa.binary(2)),
)
_VERIFIED = ("steps.parquet", "episodes.csv.gz", "episodes.npz")
"""These have checksums of their values, so changed bytes must not change those."""


def samples(folder: Path) -> list[Path]:
    names = [
        f"{log}.{kind}" for log in ("episodes", "plant") for kind in ("csv", "jsonl", "parquet")
    ]
    for name in (*names, *_VERIFIED):
        (folder / name).mkdir(parents=True)
        if name != "steps.parquet":
            _write(folder / name / name, _rows(name))
    with FolderWriter(folder / "steps") as writer:
        notes = {("note",): object_array(f"é{n}" for n in range(12))}
        writer.commit([make_steps(0, 12) | notes], metadata=make_metadata())
    convert(folder / "steps", folder / "steps.parquet" / "steps.parquet")
    return [folder / name for name in (*names, *_VERIFIED)]


def change(case: Case) -> None:
    name, random = case.sample.name, case.random
    path = case.folder / name
    if name in _VERIFIED[1:] or not random.randrange(3):
        case.changed(change_file(path, random), is_content_known=name in _VERIFIED[1:])
    elif name.endswith(".parquet"):
        table, description = _change_table(pq.read_table(path), random)
        path.write_bytes(logs.as_parquet(table))
        case.changed(description, is_content_known=False)
    else:
        rows = _rows(name)
        if random.randrange(2):
            row, column = random.randrange(len(rows)), random.choice(list(rows[0]))
            cell = random.choice(_CELLS)
            for one in random.choice([rows, [rows[row]], [rows[row]]]):
                one[column] = cell
            description = f"{row}.{column} = {cell!a:.40}"
        else:
            description = change_value(rows, random)
        _write(path, rows)
        case.changed(description, is_content_known=False)


def use(case: Case) -> None:
    name = case.sample.name
    schema = logs.PLANT_SCHEMA if name.startswith("plant") else None
    logs.use_log(case, case.folder / name, schema)
    if case.is_content_known:
        with case.using("read"):
            read, known = (
                logs.read_steps(one / name, schema) for one in (case.folder, case.sample)
            )
            case.require(same_steps(read, known), "The steps differ.")


def _rows(name: str) -> logs.Rows:
    return logs.plant_rows() if name.startswith("plant") else logs.episode_rows()


def _write(path: Path, rows: logs.Rows) -> None:
    if path.suffix == ".jsonl":
        path.write_text("".join(f"{to_text(row)}\n" for row in rows))
    elif path.suffix == ".parquet":
        path.write_bytes(logs.as_parquet(pa.Table.from_pylist(rows), compression="none"))
    elif path.suffix == ".npz":
        np.savez_compressed(path, **{name: [row[name] for row in rows] for name in rows[0]})
    else:
        content = logs.as_csv([row if isinstance(row, dict) else {"": row} for row in rows])
        path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)


def _change_table(table: pa.Table, random: Random) -> tuple[pa.Table, str]:
    if (own := (table.schema.metadata or {}).get(b"rbtool")) and random.randrange(3):
        description = change_value(entry := json.loads(own), random)
        return table.replace_schema_metadata({"rbtool": to_text(entry)}), description
    position = random.randrange(table.num_columns)
    name, cells = table.column_names[position], table[position].to_pylist()
    if not random.randrange(20):
        return table.slice(0, rows := random.randrange(2)), f"has {rows} rows"
    if not random.randrange(10):
        other = random.choice([*table.column_names, "", "a.b", "obs.x"])
        return table.append_column(other, table[position]), f"{name} is also {other!r}"
    while True:  # Until Arrow takes the change.
        try:
            if random.randrange(2):
                kind = random.choice(_TYPES)
                is_cast = random.randrange(4)
                column = table[position].cast(kind, safe=False) if is_cast else pa.nulls(12, kind)
                description = f"{name} is {'cast to' if is_cast else 'an empty'} {kind}"
            else:
                changed = json.loads(json.dumps(cells))
                description = f"{name}.{change_value(changed, random)}"
                column = pa.array(changed)
            changed_table = table.set_column(position, name, column)
            logs.as_parquet(changed_table)
            return changed_table, description
        except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
            continue

"""Opening a log: one table, a folder or a glob of them, or a table in memory.

Tables need the `tables` extra, so the modules that read them are imported only once it is found.
"""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.files import RUN_FILE, SWEEP_FILE
from rbtool.errors import InputError, missing_extra
from rbtool.formats.files import DataFiles
from rbtool.formats.npz import is_npz
from rbtool.formats.parquet import is_parquet
from rbtool.formats.parquet_steps import open_parquet_steps
from rbtool.logs.names import natural_key
from rbtool.logs.repairs import RepairedDataset
from rbtool.logs.schema import FileSchema, Schema
from rbtool.wording import counted, quoted_list

if TYPE_CHECKING:
    from rbtool.logs.table import Table

_LIBRARIES = ("pyarrow", "pandas", "charset_normalizer")
_NEVER_DATA = (".yaml", ".yml", ".md", ".py", ".ipynb", ".html")
_HIDDEN = (".", "~$", "_SUCCESS", "_metadata", "__")
_MOST_BYTES_WHEN_EMPTY = 4
"""An empty file may still have a byte-order mark and a line end."""


def open_tables(source: Path, paths: list[Path], schema: Schema | None) -> Dataset | None:
    """Read files or folders as one log named `source`. Return None if they hold no table."""
    rules = schema or Schema()
    is_one_file = paths == [source] and not source.is_dir()
    files = paths if is_one_file else _find_files(paths, rules)
    if not files:
        return None
    _require_libraries(f"Reading {source} as a table")
    from rbtool.logs.log import Log

    tables = _open_parts(files, rules)
    if not tables:
        return None
    if len(tables) == 1 and not is_one_file:  # A folder may hold Parquet that rbtool wrote.
        steps = open_parquet_steps(DataFiles.at(next(iter(tables))))
        if steps is not None:
            return steps if schema is None else RepairedDataset(steps, schema)
    log = Log(source, list(tables.values()), rules)
    if skipped := [path.name for path in files if path not in tables]:
        where = f"{counted(len(skipped), 'file')}: {quoted_list(skipped)}"
        log.note(Problem("skipped_files", "info", f"No rows of the log are in {where}."))
    return log


def open_frame(table: Any, schema: Schema | None) -> Dataset:
    """Read a DataFrame, or a flat dict of arrays, as a log."""
    _require_libraries("Reading a table")
    from rbtool.logs.array_tables import FrameTable
    from rbtool.logs.log import Log

    return Log(Path("the table"), [FrameTable(table)], schema or Schema())


def _require_libraries(purpose: str) -> None:
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise missing_extra(purpose, "tables")


def _find_files(paths: list[Path], schema: Schema) -> list[Path]:
    """Return the files in and under these paths that may hold data, sorted by name."""
    schema_file = schema.path.resolve() if isinstance(schema, FileSchema) else None
    files = {file for path in paths for file in _walk(path) if file.resolve() != schema_file}
    return sorted(files, key=lambda file: natural_key(str(file)))


def _walk(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for entry in path.iterdir():
            is_run = (entry / RUN_FILE).is_file() or (entry / SWEEP_FILE).is_file()
            is_linked_folder = entry.is_symlink() and entry.is_dir()
            if not (entry.name.startswith(_HIDDEN) or is_run or is_linked_folder):
                yield from _walk(entry)
    elif path.is_file() and path.suffix.lower() not in _NEVER_DATA:
        yield path


def _open_parts(files: list[Path], schema: Schema) -> "dict[Path, Table]":
    """Open the files that are parts of the log.

    Other things may lie beside a log, but a file with the same suffix as its parts must be one.
    """
    from rbtool.logs.columns import count_known

    tables = {path: table for path in files if (table := _open_file(path, schema)) is not None}
    known = [path for path in tables if count_known(schema, tables[path].header.columns) > 1]
    parts = {path: tables[path] for path in known or tables}
    suffixes = {path.suffix.lower() for path in parts}
    for path in files:
        is_empty = path.stat().st_size <= _MOST_BYTES_WHEN_EMPTY
        if path not in parts and path.suffix.lower() in suffixes and not is_empty:
            raise InputError(
                f"{path} does not have the header of {next(iter(parts))}. Correct it, or give a "
                "glob pattern that leaves it out."
            )
    return parts


def _open_file(path: Path, schema: Schema) -> "Table | None":
    """Open a file as the kind of table that its content shows, or return None if it is none."""
    from rbtool.logs.array_tables import open_npz_table
    from rbtool.logs.table import ParquetTable
    from rbtool.logs.text_tables import open_text_table

    if is_parquet(path):
        return ParquetTable(path)
    return open_npz_table(path) if is_npz(path) else open_text_table(path, schema)

"""Opening a person's own log: one table, a folder or glob of them, or a frame in memory."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.files import RUN_FILE, SWEEP_FILE
from rbtool.errors import InputError, missing_extra
from rbtool.formats.common.names import listed, natural_key
from rbtool.formats.files import DataFiles
from rbtool.logs.schema import Schema, apply_schema
from rbtool.wording import counted

if TYPE_CHECKING:
    from rbtool.logs.files import Table

_LIBRARIES = ("pyarrow", "pandas", "charset_normalizer")
_NEVER_DATA = (".yaml", ".yml", ".md", ".py", ".ipynb", ".html")
_PARQUET, _ZIP = b"PAR1", b"PK\x03\x04"


def open_tables(source: Path, paths: list[Path], schema: Schema | None) -> Dataset | None:
    """None if `paths`, which are files or folders, hold no table."""
    rules = schema or Schema()
    is_one_file = paths == [source] and not source.is_dir()
    files = paths if is_one_file else sorted(_data_files(paths, rules), key=_by_name)
    if not files:
        return None
    require_libraries(f"Reading {source} as a table")
    from rbtool.formats.parquet_steps import open_parquet_steps
    from rbtool.logs.log import Log

    opened = {path: _open_file(path, rules) for path in files}
    tables = _tables_of_the_log(opened, rules)
    if not tables:
        return None
    is_one_parquet = len(tables) == 1 and tables[0].format == "parquet"
    if (
        is_one_parquet
        and (steps := open_parquet_steps(DataFiles.at(Path(str(tables[0].source))))) is not None
    ):
        return steps if schema is None else apply_schema(steps, schema)
    log = Log(source, tables, rules)
    if skipped := [path.name for path, table in opened.items() if table not in tables]:
        message = f"No rows of the log are in {counted(len(skipped), 'file')}: {listed(skipped)}."
        log.note(Problem("skipped_files", "info", message))
    return log


def open_frame(table: Any, schema: Schema | None) -> Dataset:
    """A DataFrame, or a flat dict of arrays."""
    require_libraries("Reading a table")
    from rbtool.logs.array_files import Frame
    from rbtool.logs.log import Log

    return Log(Path("the table"), [Frame(table)], schema or Schema())


def require_libraries(what: str) -> None:
    if not all(map(importlib.util.find_spec, _LIBRARIES)):
        raise missing_extra(what, "tables")


def _by_name(path: Path) -> list[str | int]:
    return natural_key(str(path))


def _data_files(paths: list[Path], schema: Schema) -> set[Path]:
    def walk(path: Path) -> Iterator[Path]:
        if path.is_dir():
            for entry in path.iterdir():
                is_hidden = entry.name.startswith((".", "~$", "_SUCCESS", "_metadata", "__"))
                is_run = (entry / RUN_FILE).is_file() or (entry / SWEEP_FILE).is_file()
                if not (is_hidden or is_run or (entry.is_symlink() and entry.is_dir())):
                    yield from walk(entry)
        elif path.is_file() and path.suffix.lower() not in _NEVER_DATA:
            yield path

    own = schema.path and schema.path.resolve()
    return {file for path in paths for file in walk(path) if file.resolve() != own}


def _open_file(path: Path, schema: Schema) -> "Table | None":
    from rbtool.logs import array_files, csv_files, json_files, parquet_files
    from rbtool.logs.text_files import find_encoding

    with path.open("rb") as file:
        start = file.read(4)
    if start == _PARQUET:
        return parquet_files.ParquetFile(path)
    if start == _ZIP:
        return array_files.open_npz_table(path)
    if not start or not (encoding := schema.encoding or find_encoding(path)):
        return None
    return json_files.open_json(path, encoding) or csv_files.open_csv(path, encoding, schema)


def _tables_of_the_log(opened: "dict[Path, Table | None]", schema: Schema) -> "list[Table]":
    """Other things may lie beside a log, but a file that looks like a part of it must be one."""
    from rbtool.logs.roles import count_known

    tables = {path: table for path, table in opened.items() if table is not None}
    known = {
        path: one for path, one in tables.items() if count_known(schema, one.header.columns) > 1
    }
    tables = known or tables
    suffixes = {path.suffix.lower() for path in tables}
    for path in opened:
        is_empty = path.stat().st_size < len(_PARQUET) + 1
        if path not in tables and path.suffix.lower() in suffixes and not is_empty:
            raise InputError(
                f"{path} does not have the header of {next(iter(tables))}. Correct it, or give a "
                "glob pattern that leaves it out."
            )
    return list(tables.values())

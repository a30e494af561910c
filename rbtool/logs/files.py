"""Opening a log: one table, a folder or a glob of them, or a table in memory.

The files that the schema's `join` names are found in the data's folder, and opened in the same way.

Tables need the `tables` extra, so the modules that read them are imported only once it is found.
"""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.files import RUN_FILE, SWEEP_FILE
from rbtool.errors import InputError, missing_extra, nearest
from rbtool.formats.files import DataFiles, first_bytes
from rbtool.formats.npz import is_npz
from rbtool.formats.parquet import is_parquet
from rbtool.formats.parquet_steps import open_parquet_steps
from rbtool.logs.names import natural_key
from rbtool.logs.repairs import RepairedDataset
from rbtool.logs.schema import FileSchema, Schema, SourceSchema
from rbtool.wording import counted, quoted_list, shown

if TYPE_CHECKING:
    from rbtool.logs.drafts import Proposal
    from rbtool.logs.table import Table

_LIBRARIES = ("pyarrow", "pandas", "charset_normalizer")
_NEVER_DATA = (".yaml", ".yml", ".md", ".py", ".ipynb", ".html")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OLE_FILE = b"\xd0\xcf\x11\xe0"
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

    folder, entries = _folder_of(paths), rules.join or {}
    if rules.file and source.is_dir():
        files = _files_named(rules.file, folder, rules, "file")
    named = {
        name: _files_named(entry.file, folder, rules, f"join.{name}.file")
        for name, entry in entries.items()
        if entry.file
    }
    taken = {file.absolute() for own in named.values() for file in own}
    # One workbook may have sheets for both the log and another source.
    files = [one for one in files if one.absolute() not in taken] or list(
        filter(_is_workbook, files)
    )
    if not files:
        raise InputError(
            f"The schema's `join` names every file of {source}. Leave out the log's own."
        )
    parts = _open_parts(files, rules, is_folder=any(path.is_dir() for path in paths))
    if not parts:
        return None
    if len(parts) == 1 and not is_one_file:  # A folder may hold Parquet that rbtool wrote.
        steps = open_parquet_steps(DataFiles.at(next(iter(parts))))
        if steps is not None:
            return steps if schema is None else RepairedDataset(steps, schema)
    joined = _open_joined({name: named.get(name, list(parts)) for name in entries}, rules)
    log = Log(source, [table for own in parts.values() for table in own], rules, joined)
    if skipped := [path for path in files if path not in parts]:
        where = f"{counted(len(skipped), 'file')}: {quoted_list(path.name for path in skipped)}"
        message = f"No rows of the log are in {where}."
        if any(map(_is_workbook, skipped)):
            message += (
                " A workbook beside other tables is read only if a schema has `sheet` or `join`."
            )
        log.note(Problem("skipped_files", "info", message))
    return log


def open_frame(table: Any, schema: Schema | None) -> Dataset:
    """Read a DataFrame, or a flat dict of arrays, as a log. Its folder is the working one."""
    _require_libraries("Reading a table")
    from rbtool.logs.array_tables import FrameTable
    from rbtool.logs.log import Log

    rules, frame = schema or Schema(), FrameTable(table)
    _require_fitting_keys([frame], rules)
    named = {
        name: _files_named(entry.file, Path(), rules, f"join.{name}.file")
        for name, entry in (rules.join or {}).items()
    }
    return Log(Path("the table"), [frame], rules, _open_joined(named, rules))


def propose_keys(source: Any, schema: Schema) -> "Proposal":
    """Look at every table in and under some paths, or at one in memory, and draft their layout."""
    _require_libraries("Reading a table")
    from rbtool.logs.array_tables import FrameTable
    from rbtool.logs.drafts import propose

    if not isinstance(source, DataFiles):
        return propose([(Path(), FrameTable(source))], schema, None)
    rules, files = replace(schema, sheet=()), _find_files(source.paths, schema)
    tables = [(path, one) for path in files for one in _open_file(path, rules, every_sheet=True)]
    return propose(tables, schema, source.name if source.name.is_dir() else None)


def _folder_of(paths: Sequence[Path]) -> Path:
    """Return the innermost folder that holds all of the data. A schema's files are found there."""
    folders = {path if path.is_dir() else path.parent for path in paths}
    if len(folders) == 1:
        return folders.pop()
    return Path(os.path.commonpath([folder.absolute() for folder in folders]))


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


def _files_named(patterns: Sequence[str], folder: Path, schema: Schema, key: str) -> list[Path]:
    """Return the files that a key of the schema names in the data's folder."""
    files = []
    for pattern in patterns:
        paths = [folder / pattern] if (folder / pattern).exists() else list(folder.glob(pattern))
        if not (
            found := _find_files([one for one in paths if not one.name.startswith(_HIDDEN)], schema)
        ):
            fix = nearest(pattern, (one.name for one in folder.iterdir()), "Put it there.")
            raise InputError(
                f"The schema's `{key}` names {shown(pattern)}, which is not in the data's folder, "
                f"{folder.absolute()}. {fix}"
            )
        files += found
    return list(dict.fromkeys(files))


def _open_joined(files: dict[str, list[Path]], schema: Schema) -> "dict[str, list[Table]]":
    joined = {}
    for name, entry in (schema.join or {}).items():
        parts = _open_parts(files[name], SourceSchema.of(entry, schema), is_folder=False)
        joined[name] = [table for own in parts.values() for table in own]
        if not parts:
            where = files[name][0] if files[name] else "the data"
            raise InputError(f"No table for `join.{name}` is in {where}. Name another `file`.")
    return joined


def _open_parts(files: list[Path], schema: Schema, *, is_folder: bool) -> "dict[Path, list[Table]]":
    """Open the files that are parts of the log.

    Other things may lie beside a log, but a file with the same suffix as its parts must be one. A
    workbook in a folder of other tables is often a copy or a summary, so it takes the key `sheet`.
    """
    from rbtool.logs.columns import count_known

    def open_all(paths: list[Path]) -> "dict[Path, list[Table]]":
        return {path: own for path in paths if (own := _open_file(path, schema))}

    def known() -> list[Path]:
        return [one for one in tables if count_known(schema, tables[one][0].header.columns) > 1]

    workbooks = list(filter(_is_workbook, files))
    tables = open_all([path for path in files if path not in workbooks])
    if schema.sheet or not (is_folder and known()):
        tables |= open_all(workbooks)
    chosen = set(known() or tables)
    parts = {path: tables[path] for path in files if path in chosen}
    suffixes = {path.suffix.lower() for path in parts}
    for path in files:
        is_empty = path.stat().st_size <= _MOST_BYTES_WHEN_EMPTY
        if path not in parts and path.suffix.lower() in suffixes and not is_empty:
            raise InputError(
                f"{path} does not have the header of {next(iter(parts))}. Correct it, or give a "
                "glob pattern that leaves it out. If it is another source, list it under `join` "
                "in a schema."
            )
    if parts:
        _require_fitting_keys([table for own in parts.values() for table in own], schema)
    return parts


def _require_fitting_keys(tables: "Sequence[Table]", schema: Schema) -> None:
    are_sheets = [table.format == "workbook" for table in tables]
    if schema.sheet and not any(are_sheets):
        raise InputError(f"{tables[0].source} is not a workbook. Remove sheet from the schema.")
    if schema.encoding and (all(are_sheets) or all(table.is_typed for table in tables)):
        raise InputError(f"{tables[0].source} is not text. Remove encoding from the schema.")


def _is_workbook(path: Path) -> bool:
    """Tell a workbook from text, which some loggers also give the suffix .xls."""
    return path.suffix.lower() in _WORKBOOKS and (is_npz(path) or first_bytes(path, 4) == _OLE_FILE)


def _open_file(path: Path, schema: Schema, *, every_sheet: bool = False) -> "list[Table]":
    """Open a file as the kind of table that its content shows. A workbook may hold several."""
    from rbtool.logs.array_tables import open_npz_table
    from rbtool.logs.table import ParquetTable
    from rbtool.logs.text_tables import open_text_table

    if is_parquet(path):
        return [ParquetTable(path)]
    if _is_workbook(path):
        if not importlib.util.find_spec("python_calamine"):
            raise missing_extra(f"Reading {path}", "tables")
        from rbtool.logs.workbooks import open_sheets, open_workbook

        return list((open_sheets if every_sheet else open_workbook)(path, schema))
    table = open_npz_table(path) if is_npz(path) else open_text_table(path, schema)
    return [table] if table else []

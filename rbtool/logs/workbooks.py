"""Excel and OpenDocument workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from rbtool.errors import InputError, nearest, one_line
from rbtool.logs.cells import decimal_mark
from rbtool.logs.columns import count_known, yaml_name
from rbtool.logs.schema import Schema
from rbtool.logs.text_tables import SAMPLE_LINES, CsvLayout, CsvTable, find_layout
from rbtool.wording import quoted_list, shown


def open_workbook(path: Path, schema: Schema) -> list["SheetTable"]:
    """Open the sheets that the schema names, or else the one that is plainly the log."""
    tables = open_sheets(path, schema)
    if schema.sheet or len(tables) < 2:
        return tables
    scores = [count_known(schema, table.header.columns) for table in tables]
    best = [table for table, score in zip(tables, scores, strict=True) if score == max(scores)]
    # A sheet with other rows of the same table, or some more columns, makes that doubtful too.
    if len(best) == 1 and max(scores) > 1:
        own = set(best[0].header.columns)
        best = [one for one in tables if 2 * len(own.intersection(one.header.columns)) > len(own)]
        if len(best) == 1:
            return best
    names = [table.name for table in (best if len(best) > 1 else tables)]
    raise InputError(
        f"{path} has tables in the sheets {quoted_list(names, 20)}. In a schema, name the log's, "
        f"as in `sheet: {yaml_name(names[0])}`. If several sheets are parts of one log, give a "
        'list or a pattern such as "2024*".'
    )


def open_sheets(path: Path, schema: Schema) -> list["SheetTable"]:
    """Open the sheets that the schema names, or else every visible one that has a table."""
    with _open(path) as book:
        sheets = [one for one in book.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
        names = [one.name for one in sheets]
        visible = [one.name for one in sheets if one.visible == SheetVisibleEnum.Visible]
        chosen = [name for one in schema.sheet for name in _matching(one, names, visible, path)]
        tables = []
        for name in dict.fromkeys(chosen or visible):
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            if table := _open_sheet(path, sheet, schema):
                tables.append(table)
            elif schema.sheet and sheet.height:
                raise InputError(
                    f"The sheet {shown(name)} of {path} has no header with rows under it. Name "
                    "another `sheet` in the schema."
                )
    for table in tables if len(names) > 1 else ():
        table.sheet = table.name
    return tables


class SheetTable(CsvTable):
    """A sheet's rows as lines of text, so that they have the same numbers as in the workbook."""

    format = "workbook"

    def __init__(
        self, path: Path, name: str, content: bytes, layout: CsvLayout, mark: str | None
    ) -> None:
        super().__init__(f"{path} (sheet {shown(name)})", "utf_8", layout, allows_short_rows=False)
        self.name, self._content, self.decimal = name, content, mark

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        yield io.TextIOWrapper(io.BytesIO(self._content), "utf-8")


@contextmanager
def _open(path: Path) -> Iterator[CalamineWorkbook]:
    try:
        # Given a path, the library would trust the suffix, and many an .xls is an .xlsx inside.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            yield book
    except PasswordError as error:
        raise InputError(f"{path} has a password. Save a copy without one.") from error
    except CalamineError as error:
        raise InputError(
            f"{path} cannot be read as a workbook: {one_line(error).rstrip('.')}. Save it again, "
            "without any password, and with only the table in its sheet."
        ) from error


def _matching(pattern: str, names: Sequence[str], visible: Sequence[str], path: Path) -> list[str]:
    """Return the sheet of this name, or the visible ones that a pattern with `*` matches."""
    wanted = pattern.casefold()
    found = [name for name in names if name.casefold().strip() == wanted]
    found = found or [name for name in visible if fnmatchcase(name.casefold(), wanted)]
    if not found:
        raise InputError(f"{path} has no sheet {shown(pattern)}. {nearest(pattern, names)}")
    return found


def _open_sheet(path: Path, sheet: CalamineSheet, schema: Schema) -> SheetTable | None:
    # A number may be stored as text. The true numbers are written with that text's decimal mark.
    texts = {cell.strip() for row in sheet.iter_rows() for cell in row if isinstance(cell, str)}
    mark = schema.decimal or decimal_mark(pa.array(texts, pa.string()))
    content = io.BytesIO()
    lines = io.TextIOWrapper(content, "utf-8", newline="")
    csv.writer(lines, lineterminator="\n").writerows(
        [_text(cell, mark or ".") for cell in row] for row in sheet.iter_rows(preserve_errors=True)
    )
    lines.seek(0)
    layout = find_layout(list(itertools.islice(lines, SAMPLE_LINES)), schema, ",")
    return layout and SheetTable(path, sheet.name, content.getvalue(), layout, mark)


def _text(cell: Any, mark: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", mark)
    if isinstance(cell, str):
        return re.sub(r"[\r\n]+", " ", cell)
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return cell.value if isinstance(cell, CellError) else str(cell)

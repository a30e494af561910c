"""Delimited text, as people save it. Every cell is read as text."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.limits import MOST_ROW_BYTES
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.csv_header import DELIMITERS, Layout, find_layout, split_rows
from rbtool.logs.files import Batch, Table, plain
from rbtool.logs.numbers import decimal_mark, matches
from rbtool.logs.roles import count_known
from rbtool.logs.schema import Schema
from rbtool.logs.text_files import encoding_name, open_text
from rbtool.wording import counted

_SAMPLE_LINES = 200
_BLANK = r"^\s*([-=_]{3,}\s*)?$"
_TOTAL = r"(?i)^\s*((grand |sub)?totals?|summe|gesamt):?\s*$"
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # But not a spreadsheet's #N/A or #DIV/0!.


def open_csv(path: Path, encoding: str, schema: Schema) -> Table | None:
    with open_text(path, encoding) as file:
        lines = list(itertools.islice(iter(lambda: file.readline(1 << 20), ""), _SAMPLE_LINES))
    layout = find_layout(lines, functools.partial(count_known, schema))
    return layout and CsvFile(path, encoding, layout, schema.missing in ("split", "hold"))


class CsvFile(Table):
    format = "csv"
    is_typed = False

    def __init__(self, path: Path, encoding: str, layout: Layout, allows_short_rows: bool) -> None:
        super().__init__(path, [name for name in layout.names if name])
        self._path, self._encoding, self._layout = path, encoding, layout
        self._allows_short_rows, self.delimiter = allows_short_rows, layout.delimiter
        self._named = 1 + max(position for position, name in enumerate(layout.names) if name)
        # A row may be longer than the header, if the rest of it is empty.
        self._width = max([len(layout.names), *map(len, layout.sample[:1])])
        cells = [cell.strip() for row in layout.sample for cell in row]
        self.decimal = decimal_mark(pa.array(cells, pa.string()))
        oddities = {
            f"{encoding_name(encoding)} text": encoding not in ("utf_8", "utf-8"),
            f"{DELIMITERS[layout.delimiter]} between cells": layout.delimiter != ",",
            "decimal commas": self.decimal == ",",
            f"the header in row {layout.title_lines + 1}": layout.title_lines > 0,
            "a row of units under the header": layout.has_units,
            "no use for the columns without a name": "" in layout.names,
        }
        self.layout = [oddity for oddity, is_found in oddities.items() if is_found]

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        self.skipped = {}
        with open_text(self._path, self._encoding) as file:
            for _ in range(self._layout.data_start):
                file.readline()
            line = self._layout.data_start + 1
            for text in self._blocks(file):
                count = text.count("\n")
                cells, rows = self._parse_regular(text, line, count) or self._parse(text, line)
                line += count
                self._check_unnamed(cells, rows)
                if not (is_data := self._are_data(cells, rows)).all():
                    cells, rows = cells.filter(is_data), rows[is_data]
                if len(rows):
                    position = self._layout.names.index
                    yield Batch({name: plain(cells[position(name)]) for name in columns}, rows)

    def _blocks(self, file: IO[str]) -> Iterator[str]:
        """Whole lines, which end outside any quotes."""
        while text := file.read(rows_per_chunk(4)):
            parts = [text, file.readline(MOST_ROW_BYTES)]
            quotes = text.count('"') + parts[1].count('"')
            room = csv.field_size_limit()
            while quotes % 2 and room > 0 and (line := file.readline(MOST_ROW_BYTES)):
                parts.append(line)
                quotes, room = quotes + line.count('"'), room - len(line)
            yield "".join(parts).removesuffix("\n") + "\n"

    def _parse_regular(self, text: str, line: int, count: int) -> tuple[pa.Table, Array] | None:
        """The fast way, for when each line is one full row."""
        delimiter = self._layout.delimiter
        is_spaced = delimiter == " " and ("  " in text or "\n " in text or text[0] == " ")
        if is_spaced or f'{delimiter} "' in text or text[0] == "#" or "\n#" in text:
            return None
        names = [str(position) for position in range(self._width)]
        content = text.encode()
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return (cells, np.arange(line, line + count)) if len(cells) == count else None

    def _parse(self, text: str, line: int) -> tuple[pa.Table, Array]:
        try:
            parsed = split_rows(re.findall(r".*\n", text), self._layout.delimiter)
        except csv.Error as error:
            raise InputError(
                f"{self.place(line)} or a later one cannot be split into cells: {error}. Look for "
                "a quote that is not closed."
            ) from error
        numbers, rows = [], []
        for offset, cells in parsed:
            if cells and self._is_comment(cells):
                self._skip("comment", np.array([line + offset]))
                continue
            if any(cell.strip() for cell in cells[self._width :]):
                self._refuse_long_row(line + offset, len(cells))
            numbers.append(line + offset)
            if len(cells) < self._named and self._holds_data(cells):
                if not self._allows_short_rows:
                    raise InputError(
                        f"{self.place(line + offset)} has {counted(len(cells), 'cell')}, and the "
                        f"header has {self._named}. Complete the row, or drop it with "
                        "`missing: split` in a schema."
                    )
                cells = ["nan"] * self._named  # Any of its cells may be cut short or misplaced.
            rows.append((cells + [""] * self._width)[: self._width])
        columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(self._width)]
        return pa.table(columns, list(map(str, range(self._width)))), np.array(numbers, np.int64)

    def _holds_data(self, cells: list[str]) -> bool:
        return not all(re.match(_BLANK, cell) for cell in cells) and not re.match(_TOTAL, cells[0])

    def _is_comment(self, cells: list[str]) -> bool:
        is_full = len(cells) == self._width
        return cells[0].startswith("# ") or (not is_full and bool(_COMMENT.match(cells[0])))

    def _check_unnamed(self, cells: pa.Table, rows: Array) -> None:
        for position in range(len(self._layout.names), self._width):
            if (filled := ~matches(plain(cells[position]), _BLANK)).any():
                self._refuse_long_row(int(rows[filled.argmax()]), self._width)

    def _refuse_long_row(self, row: int, cells: int) -> None:
        raise InputError(
            f"{self.place(row)} has {counted(cells, 'cell')}, and the header has "
            f"{len(self._layout.names)}. Put quotes around any cell that holds "
            f"{DELIMITERS[self._layout.delimiter]}, or correct the row."
        )

    def _are_data(self, cells: pa.Table, rows: Array) -> Array:
        """False for blank rows, totals, and the header again where files were joined."""
        names, first = self._layout.names, plain(cells[0])
        is_data = np.ones(len(rows), bool)
        # Only these rows need a closer look, and most files have none.
        unsure = np.flatnonzero(~matches(first, r"^\s*[-\[]?\d") | matches(first, "^0$"))
        if not len(unsure):
            return is_data
        blank = header = np.ones(len(unsure), bool)
        for position, name in enumerate(names):
            column = pc.utf8_trim(plain(cells[position]).take(unsure), " \t\ufeff")
            blank = blank & matches(column, _BLANK)
            header = header & np.asarray(pc.equal(column, name))
            if not (blank | header).any():
                break
        total = matches(first.take(unsure), _TOTAL)
        for kind, found in {"blank": blank, "repeated header": header, "total": total}.items():
            self._skip(kind, rows[unsure[found]])
            is_data[unsure[found]] = False
        return is_data

    def _skip(self, kind: str, rows: Array) -> None:
        if len(rows):
            self.skipped.setdefault(kind, [0, int(rows[0])])[0] += len(rows)

"""Tables in text files, as people save them: CSV with any separator, and JSON Lines.

This file has the opening of text, then the search for a CSV file's header, the CSV table and the
JSON table. Every cell of a CSV file stays text here; `cells.py` reads it as a number or a label.
"""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, cast

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.limits import MOST_ROW_BYTES, require_depth, require_field_count
from rbtool.data.steps import Array
from rbtool.errors import InputError, one_line
from rbtool.logs.cells import PRINTED, decimal_mark, matches
from rbtool.logs.columns import count_known
from rbtool.logs.schema import Schema
from rbtool.logs.table import Table, TableBatch, cells_from_objects, plain_cells
from rbtool.wording import counted

SAMPLE_LINES = 200
_SAMPLE_BYTES = 64 << 10
# A header's few accents cannot tell one code page from another, so the rest take a schema key.
_NARROW_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]

_DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
_MOST_TITLE_ROWS = 50
_VALUE = re.compile(rf"[\s\[(+\-−.,]*(\d[\d\s.,;:+\-eETZ/\[\]()]*|({PRINTED})\(.*)")  # noqa: RUF001
"""A cell that looks like a number, a vector or a date, and so not like a column's name."""
_BLANK = r"^\s*([-=_]{3,}\s*)?$"
_TOTAL = r"(?i)^\s*((grand |sub)?totals?|summe|gesamt):?\s*$"
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]|N/A)")
"""The start of a comment or of a code fence, but not of a spreadsheet's #N/A or #DIV/0!."""


def open_text_table(path: Path, schema: Schema) -> Table | None:
    """Open a file, which may be gzipped, as JSON or as CSV. Return None if it is neither."""
    if not (encoding := schema.encoding or _find_encoding(path)):
        return None
    with _open_text(path, encoding) as file:
        lines = list(itertools.islice(iter(lambda: file.readline(1 << 20), ""), SAMPLE_LINES))
    start = "".join("".join(filter(_is_json_line, lines))[:4096].split())
    if start.startswith(('{"', '[{"')):
        return JsonTable(path, encoding, is_array=start[0] == "[")
    layout = find_layout(lines, schema)
    return layout and CsvTable(path, encoding, layout, schema.allows_empty_cells)


def _find_encoding(path: Path) -> str | None:
    with _open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        # The sample must not stop inside a character.
        while not sample[-4:].isascii() and len(sample) < 2 * _SAMPLE_BYTES:
            if not (more := file.read(4)):
                break
            sample += more
    # A table in UTF-16 or UTF-32 has a zero byte in each of its digits and separators.
    may_be_wide = sample.count(0) > len(sample) / 20
    encodings = _NARROW_ENCODINGS + (_WIDE_ENCODINGS if may_be_wide else [])
    found = charset_normalizer.from_bytes(sample, cp_isolation=encodings, threshold=1.0)
    if (best := found.best()) is None:
        return None
    # Almost any bytes are Windows-1252, while they are never UTF-8 by chance.
    is_utf_8 = any("utf_8" in match.could_be_from_charset for match in found)
    return "utf_8" if is_utf_8 and best.encoding in _NARROW_ENCODINGS else best.encoding


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        try:
            is_zipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_zipped else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged: {one_line(error)}. Copy it again.") from error


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    name = _encoding_name(encoding)
    with _open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, "utf-8-sig" if name == "UTF-8" else encoding)
        except UnicodeError as error:
            raise InputError(
                f"{path} is not all {name} text. Save it as UTF-8, or name its encoding in a "
                "schema, such as `encoding: cp1252`."
            ) from error


def _encoding_name(encoding: str) -> str:
    return encoding.upper().replace("_", "-")


class CsvLayout(NamedTuple):
    """What a CSV file's first lines show of it."""

    delimiter: str
    names: list[str]
    """The header's cells, of which some may be empty."""
    title_lines: int
    """The number of lines before the header."""
    data_start: int
    """The number of lines before the data."""
    has_units: bool
    sample: list[list[str]]
    """The first rows of data."""


def find_layout(
    lines: Sequence[str], schema: Schema, delimiters: Iterable[str] = _DELIMITERS
) -> CsvLayout | None:
    """Find the separator and the row that together make the most convincing header."""
    best, best_score = None, 0
    for delimiter in delimiters:
        try:
            rows = [row for row in _split_rows(lines, delimiter) if _filled(row[1])]
        except csv.Error:
            continue
        for position, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
            names = _header_names(cells, delimiter)
            below = [cells for _, cells in rows[position + 1 : position + 21]]
            # A header with no rows under it must be the file's only row.
            widths = sorted(map(len, below)) or [0 if position else len(names)]
            fits = widths[len(widths) // 2] >= len(_filled(names)) >= 2
            if fits and (score := _header_score(_filled(names), below, schema)) > best_score:
                best, best_score = (delimiter, rows[position:]), score
    return best and _layout_from(*best, len(lines))


def _header_score(names: list[str], below: list[list[str]], schema: Schema) -> int:
    """Score a row by its number of names, and above all by the names that rbtool looks for."""
    if known := count_known(schema, names):
        return len(names) + 3 * known
    is_mostly_words = 2 * _count_values(names) < len(names)
    return len(names) if is_mostly_words and any(map(_count_values, below)) else 0


def _layout_from(delimiter: str, rows: list[tuple[int, list[str]]], line_count: int) -> CsvLayout:
    """Describe a file whose header is the first of these rows."""
    (start, cells), *below = rows
    has_units = len(below) > 1 and _are_units(below[0][1], below[1][1])
    below = below[1:] if has_units else below
    names, sample = _header_names(cells, delimiter), [row for _, row in below]
    if sample and all(len(row) == len(names) + 1 and row[-1].strip() for row in sample):
        # R writes no cell above its row names. Commas in numbers would widen rows too.
        firsts = [row[0].strip() for row in sample]
        if firsts == [str(number + 1) for number in range(len(firsts))]:
            names.insert(0, "")
    data_start = below[0][0] if below else line_count
    return CsvLayout(delimiter, names, start, data_start, has_units, sample)


def _split_rows(lines: Sequence[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return each row's cells, with the number of lines before it. A quoted cell may span lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    for cells in reader:
        rows.append((start, cells))
        start = reader.line_num
    return rows


def _are_units(cells: list[str], following: list[str]) -> bool:
    words = {cell.strip().lower() for cell in _filled(cells)}
    is_data = words & {"nan", "na", "null", "true", "false"} or cells[0].startswith("#")
    return not is_data and not _count_values(cells) and _count_values(following) > 0


def _header_names(cells: list[str], delimiter: str) -> list[str]:
    """Tidy a row's cells into names, without the # that NumPy puts before its header."""
    names = [" ".join(cell.replace("\ufeff", "").split()) for cell in cells]
    if delimiter == " " and names[0] == "#":
        return names[1:]
    return [names[0].removeprefix("#").strip(), *names[1:]]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _count_values(cells: list[str]) -> int:
    return sum(bool(_VALUE.fullmatch(cell)) for cell in cells)


class CsvTable(Table):
    """Delimited text. PyArrow splits each regular block of lines, and Python's csv the others."""

    format = "csv"
    is_typed = False
    delimiter: str

    def __init__(
        self, path: Path | str, encoding: str, layout: CsvLayout, allows_short_rows: bool
    ) -> None:
        super().__init__(path, [name for name in layout.names if name])
        self._path, self._encoding, self._layout = path, encoding, layout
        self._allows_short_rows, self.delimiter = allows_short_rows, layout.delimiter
        self._fewest_cells = 1 + max(place for place, name in enumerate(layout.names) if name)
        # A row may be longer than the header, if the rest of it is empty.
        self._width = max([len(layout.names), *map(len, layout.sample[:1])])
        cells = [cell.strip() for row in layout.sample for cell in row]
        self.decimal = decimal_mark(pa.array(cells, pa.string()))
        oddities = {
            f"{_encoding_name(encoding)} text": _encoding_name(encoding) != "UTF-8",
            f"{_DELIMITERS[self.delimiter]} between cells": self.delimiter != ",",
            "decimal commas": self.decimal == ",",
            f"the header in row {layout.title_lines + 1}": layout.title_lines > 0,
            "a row of units under the header": layout.has_units,
            "no use for the columns without a name": "" in layout.names,
        }
        self.oddities = [oddity for oddity, is_found in oddities.items() if is_found]

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        self.skipped = {}
        places = {name: self._layout.names.index(name) for name in columns}
        with self._open() as file:
            for _ in range(self._layout.data_start):
                file.readline()
            line = self._layout.data_start + 1
            for text in self._blocks(file):
                count = text.count("\n")
                cells, rows = self._split_regular(text, line, count) or self._split(text, line)
                line += count
                self._refuse_unnamed_cells(cells, rows)
                if not (is_data := self._are_data(cells, rows)).all():
                    cells, rows = cells.filter(is_data), rows[is_data]
                if len(rows):
                    chosen = {name: plain_cells(cells[place]) for name, place in places.items()}
                    yield TableBatch(chosen, rows)

    def _open(self) -> AbstractContextManager[IO[str]]:
        return _open_text(Path(self._path), self._encoding)

    def _blocks(self, file: IO[str]) -> Iterator[str]:
        """Yield the text in blocks of whole lines, which end outside any quotes."""
        while text := file.read(rows_per_chunk(4)):
            parts = [text, file.readline(MOST_ROW_BYTES)]
            quotes = text.count('"') + parts[1].count('"')
            room = csv.field_size_limit()
            while quotes % 2 and room > 0 and (line := file.readline(MOST_ROW_BYTES)):
                parts.append(line)
                quotes, room = quotes + line.count('"'), room - len(line)
            yield "".join(parts).removesuffix("\n") + "\n"

    def _split_regular(self, text: str, line: int, count: int) -> tuple[pa.Table, Array] | None:
        """Split a block of `count` lines quickly, or return None unless each is one full row."""
        is_aligned = self.delimiter == " " and ("  " in text or "\n " in text or text[0] == " ")
        has_comments = text[0] == "#" or "\n#" in text
        if is_aligned or has_comments or f'{self.delimiter} "' in text:
            return None
        names = [str(position) for position in range(self._width)]
        content = text.encode()
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return (cells, np.arange(line, line + count)) if len(cells) == count else None

    def _split(self, text: str, line: int) -> tuple[pa.Table, Array]:
        """Split any block, which starts at `line`, into its cells and the numbers of its rows."""
        try:
            parsed = _split_rows(re.findall(r".*\n", text), self.delimiter)
        except csv.Error as error:
            raise InputError(
                f"{self.place(line)} or a later one cannot be split into cells: {error}. Look for "
                "a quote that is not closed."
            ) from error
        numbers, rows = [], []
        for offset, cells in parsed:
            if cells and self._is_comment(cells):
                self.skip("comment", np.array([line + offset]))
            else:
                numbers.append(line + offset)
                rows.append(self._with_full_width(cells, line + offset))
        columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(self._width)]
        return pa.table(columns, list(map(str, range(self._width)))), np.array(numbers, np.int64)

    def _is_comment(self, cells: list[str]) -> bool:
        is_full = len(cells) == self._width
        return cells[0].startswith("# ") or (not is_full and bool(_COMMENT.match(cells[0])))

    def _with_full_width(self, cells: list[str], row: int) -> list[str]:
        if _filled(cells[self._width :]):
            self._refuse_long_row(row, len(cells))
        if len(cells) < self._fewest_cells and not _is_blank_or_total(cells):
            if not self._allows_short_rows:
                raise InputError(
                    f"{self.place(row)} has {counted(len(cells), 'cell')}, and the header has "
                    f"{self._fewest_cells}. Complete the row, or drop it with `missing: split` in "
                    "a schema."
                )
            cells = ["nan"] * self._fewest_cells  # Any of its cells may be cut short or misplaced.
        return (cells + [""] * self._width)[: self._width]

    def _refuse_unnamed_cells(self, cells: pa.Table, rows: Array) -> None:
        for position in range(len(self._layout.names), self._width):
            if (filled := ~matches(plain_cells(cells[position]), _BLANK)).any():
                self._refuse_long_row(int(rows[filled.argmax()]), self._width)

    def _refuse_long_row(self, row: int, cells: int) -> NoReturn:
        raise InputError(
            f"{self.place(row)} has {counted(cells, 'cell')}, and the header has "
            f"{len(self._layout.names)}. Put quotes around any cell that holds "
            f"{_DELIMITERS[self.delimiter]}, or correct the row."
        )

    def _are_data(self, cells: pa.Table, rows: Array) -> Array:
        """Mark all rows but blank ones, totals, and the header again where files were joined."""
        first = plain_cells(cells[0])
        is_data = np.ones(len(rows), bool)
        # A row that starts with a number is data, unless that 0 is pandas' name for a column.
        unsure = np.flatnonzero(~matches(first, r"^\s*[-\[]?\d") | matches(first, "^0$"))
        if not len(unsure):
            return is_data
        blank = header = np.ones(len(unsure), bool)
        for position, name in enumerate(self._layout.names):
            column = pc.utf8_trim(plain_cells(cells[position]).take(unsure), " \t\ufeff")
            blank = blank & matches(column, _BLANK)
            header = header & np.asarray(pc.equal(column, name))
            if not (blank | header).any():
                break
        total = matches(first.take(unsure), _TOTAL)
        for kind, found in {"blank": blank, "repeated header": header, "total": total}.items():
            self.skip(kind, rows[unsure[found]])
            is_data[unsure[found]] = False
        return is_data


def _is_blank_or_total(cells: list[str]) -> bool:
    return all(re.match(_BLANK, cell) for cell in cells) or bool(re.match(_TOTAL, cells[0]))


class JsonTable(Table):
    """An object for each row, one a line or all in an array. Nested objects give dotted columns."""

    format = "jsonl"
    is_typed = False

    def __init__(self, path: Path, encoding: str, is_array: bool) -> None:
        self.source = self._path = path
        self._encoding, self._is_array = encoding, is_array
        # The whole file is read for its columns, since a key may first appear in the last row.
        names: dict[str, None] = {}
        for _, records in self._blocks():
            names |= dict.fromkeys(name for record in records for name in record)
            require_field_count(path, len(names))
        super().__init__(path, list(names))

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        for rows, records in self._blocks():
            values = {name: [record.get(name) for record in records] for name in columns}
            cells = {name: cells_from_objects(column) for name, column in values.items()}
            yield TableBatch(cells, np.array(rows))

    def _blocks(self) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
        """Yield the numbers of some rows, and their flattened objects."""
        with _open_text(self._path, self._encoding) as file:
            if self._is_array:
                entries = self._decode(file.read(MOST_ROW_BYTES), 1)
                rows = list(range(1, len(entries) + 1))
                yield rows, list(map(self._flatten, entries, rows))
                return
            first = 1
            while lines := file.readlines(rows_per_chunk(8)):
                filled = {row: line for row, line in enumerate(lines, first) if _is_json_line(line)}
                first += len(lines)
                if filled:
                    entries = map(self._decode, filled.values(), filled)
                    yield list(filled), list(map(self._flatten, entries, filled))

    def _decode(self, text: str, row: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except (ValueError, RecursionError) as error:
            row += getattr(error, "lineno", 1) - 1
            raise InputError(
                f"{self.place(row)} is not JSON: {getattr(error, 'msg', 'it is too large')}. Write "
                "one whole object on each line."
            ) from error

    def _flatten(self, entry: Any, row: int, depth: int = 1) -> dict[str, Any]:
        if not isinstance(entry, dict):
            raise InputError(f"{self.place(row)} is not a JSON object. Write one for each step.")
        if dict not in map(type, entry.values()):
            return entry
        require_depth(self.source, depth)
        flat: dict[str, Any] = {}
        for name, value in entry.items():
            if isinstance(value, dict):
                members = self._flatten(value, row, depth + 1)
                flat |= {f"{name}.{member}": one for member, one in members.items()}
            else:
                flat[name] = value
        return flat


def _is_json_line(line: str) -> bool:
    return bool(line := line.strip()) and not line.startswith(("#", "//", "```"))

"""The one table type that every kind of file is read as, and Parquet as its simplest kind."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, NoReturn, Self, TypeAlias

import numpy as np
import pyarrow as pa

from rbtool.data.limits import require_field_count
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.parquet import ParquetReader
from rbtool.logs.names import Header
from rbtool.wording import shown

Cells: TypeAlias = "pa.Array | Array"
"""The cells of one column. A NumPy array holds numbers, and may have any rank."""


class TableBatch(NamedTuple):
    """Some consecutive rows of a table."""

    cells: dict[str, Cells]
    rows: Array
    """The number by which messages refer to each row."""
    places: Mapping[str, Array] = {}
    """For each signal of a long table: the rows of the batch that its cells are from."""
    is_bad: Array | None = None
    """Marks the rows that a long table itself calls bad readings."""


class Table(ABC):
    """Named columns of cells, which are read a batch of rows at a time."""

    format: str
    is_typed = True
    """Whether its numbers have dtypes. Those of a text file have none."""
    has_checksums = False
    """Whether the file has checksums. Reading verifies them, and refuses a file that fails."""
    decimal: str | None = None
    """The decimal mark that the first rows of a text file show."""
    delimiter: str | None = None
    """What separates the cells of a text file."""
    sheet: str | None = None
    """The sheet's name, if its workbook has other tables too."""
    signals: Collection[str] = ()
    """The columns that were made from the names in a long table."""
    hidden: Sequence[str] = ()
    """The columns that a long table's signals were made from. Only a filter can read them."""
    value_column: str | None = None
    """The one of those that holds the values."""

    def __init__(self, source: object, columns: Sequence[str]) -> None:
        require_field_count(source, len(columns))
        self.source, self.header = source, Header(source, columns)
        self.oddities: list[str] = []
        """Phrases that say how it differs from a plain table, such as "decimal commas"."""
        self.skipped: dict[str, tuple[int, int]] = {}
        """For each kind of row that is not data: how many were read, and the first one."""

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        """Yield the named columns in batches, each with at least one row."""

    def full_header(self) -> Header:
        """Return the header with the `hidden` columns too."""
        return Header(self.source, [*self.header.columns, *self.hidden])

    def place(self, row: int) -> str:
        """Say where a row is. Rows of text count from 1, as in an editor, and others from 0."""
        return f"{self.source}, row {row}"

    def skip(self, kind: str, rows: Array) -> None:
        """Count rows that are not data, such as comments."""
        if len(rows):
            count, first = self.skipped.get(kind, (0, int(rows[0])))
            self.skipped[kind] = count + len(rows), first


@dataclass(frozen=True)
class TableColumn:
    """One column of a batch, which knows where its cells are from."""

    table: Table
    name: str
    cells: Cells
    rows: Array
    letters: set[str] = field(default_factory=set)
    """The single letters that were read as true or false, in this batch and in earlier ones."""
    places: Array | None = None
    """The rows of the batch that its cells are from, unless it has a cell for each."""

    def only(self, kept: Array) -> Self:
        """Return the column without the cells that are not marked."""
        if kept.all():
            return self
        cells = self.cells[kept] if isinstance(self.cells, np.ndarray) else self.cells.filter(kept)
        places = np.flatnonzero(kept) if self.places is None else self.places[kept]
        return replace(self, cells=cells, rows=self.rows[kept], places=places)

    def pick(self, of_batch: Array) -> Array:
        """Return each cell's entry in an array that has one for each row of the batch."""
        return of_batch if self.places is None else of_batch[self.places]

    def spread(self, values: Array, rows: int) -> Array:
        """Put each cell's values in its place among the batch's rows. The others get NaN."""
        if self.places is None:
            return values
        if values.ndim > 2 and values.dtype.kind != "f":  # An image is too large to widen.
            spread = np.zeros((rows, *values.shape[1:]), values.dtype)
        else:
            dtype = values.dtype if values.dtype.kind == "f" else np.float64
            spread = np.full((rows, *values.shape[1:]), np.nan, dtype)
        spread[self.places] = values
        return spread

    def place(self, index: int) -> str:
        return f"{self.table.place(int(self.rows[index]))}, column {shown(self.name)}"

    def cell(self, index: int) -> str:
        """Quote a cell for a message."""
        cell = self.cells[int(index)]
        return shown(cell.as_py() if isinstance(cell, pa.Scalar) else cell)

    def refuse(self, index: int, cause: str) -> NoReturn:
        raise InputError(f"{self.place(index)}: {cause}")

    def refuse_any(self, wrong: Array, complaint: str) -> None:
        """Refuse the first of the marked cells, if there is one. The complaint follows the cell."""
        if wrong.any():
            index = int(wrong.argmax())
            self.refuse(index, f"{self.cell(index)} {complaint}")


class ParquetTable(Table):
    format = "parquet"

    def __init__(self, path: Path) -> None:
        self._reader = ParquetReader(path)
        self.has_checksums = self._reader.has_checksums
        # A member of a struct is a column here, but the file is read by whole structs.
        roots = [
            (name, root.name)
            for root in self._reader.schema
            for name in flatten_structs(pa.schema([root]).empty_table()).column_names
        ]
        self._roots = dict(roots)
        super().__init__(path, [name for name, _ in roots])

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        start = 0
        roots = list(dict.fromkeys(self._roots[name] for name in columns))
        for records in self._reader.batches(roots):
            batch = flatten_structs(pa.Table.from_batches([records]))
            rows = np.arange(start, start + len(batch))
            start += len(batch)
            yield TableBatch({name: plain_cells(batch[name]) for name in columns}, rows)


def flatten_structs(table: pa.Table) -> pa.Table:
    """Make each member of a struct a column of its own, such as obs.speed."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def plain_cells(cells: pa.ChunkedArray | pa.Array) -> pa.Array:
    """Return Arrow cells in one piece, with text in the one type that every function takes."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type):
        return cells.cast(pa.string())
    return cells


def cells_from_objects(values: Sequence[object]) -> pa.Array:
    """Turn Python values into cells. Values of mixed types become text, as in a CSV file."""
    try:
        return plain_cells(pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return pa.array([None if value is None else _printed(value) for value in values], "string")


def _printed(value: object) -> bytes:
    return str(value.tolist() if hasattr(value, "tolist") else value).encode(errors="replace")

"""What every kind of table offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

import pyarrow as pa

from rbtool.data.limits import require_field_count
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import Header
from rbtool.wording import shown

Cells: TypeAlias = "pa.Array | Array"
"""A column of a batch. A NumPy array holds numbers, and may have any rank."""


@dataclass
class Batch:
    cells: dict[str, Cells]
    rows: Array
    """Each row's number, as messages give it."""


class Table(ABC):
    format: str
    is_typed = True
    """Whether its numbers have dtypes, which text does not."""
    has_checksums = False
    """Reading verifies them, and refuses a file that fails."""
    decimal: str | None = None
    """The decimal mark that its first rows show."""
    delimiter: str | None = None
    """What separates the cells of a text file."""

    def __init__(self, source: object, columns: Sequence[str]) -> None:
        require_field_count(source, len(columns))
        self.source, self.header = source, Header(source, columns)
        self.layout: list[str] = []
        """How it differs from a plain table."""
        self.skipped: dict[str, list[int]] = {}
        """For each kind of row that is not data: how many there were, and the first one."""

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """None is empty."""

    def place(self, row: int) -> str:
        """Rows of text count from 1, as in an editor, and others from 0, as in pandas."""
        return f"{self.source}, row {row}"


@dataclass(frozen=True)
class Column:
    """A batch's cells, and where they are from."""

    table: Table
    name: str
    cells: Cells
    rows: Array
    letters: set[str] = field(default_factory=set)
    """The single letters that were read as true or false, in this batch and earlier ones."""

    def refuse(self, index: int, cause: str) -> NoReturn:
        place = self.table.place(int(self.rows[index]))
        raise InputError(f"{place}, column {shown(self.name)}: {cause}")

    def cell(self, index: int) -> str:
        cell = self.cells[int(index)]
        return shown(cell.as_py() if isinstance(cell, pa.Scalar) else cell)


def flattened(table: pa.Table) -> pa.Table:
    """With each member of a struct as a column of its own, such as obs.speed."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def plain(cells: pa.ChunkedArray | pa.Array) -> pa.Array:
    """In one piece, and with text as the one type that every function takes."""
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type):
        return cells.cast(pa.string())
    return cells


def from_objects(values: Sequence[object]) -> pa.Array:
    """Python values as cells. Where their types are mixed, they become text, as in a CSV file."""
    try:
        return plain(pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        texts = [None if value is None else str(_listed(value)) for value in values]
        return pa.array([text and text.encode(errors="replace") for text in texts], pa.string())


def _listed(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value

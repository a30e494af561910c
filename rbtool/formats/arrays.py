"""Steps that are already in memory."""

from collections.abc import Callable, Iterator
from pathlib import Path

from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Steps, count_rows, dotted, take_rows
from rbtool.errors import InputError
from rbtool.wording import counted


class InMemory(Dataset):
    format = "memory"

    def __init__(
        self, chunks: Callable[[], Iterator[Steps]], metadata: Metadata | None = None
    ) -> None:
        super().__init__(Path("the data in memory"), metadata)
        self._chunks = chunks

    def chunks(self) -> Iterator[Steps]:
        return self._chunks()


def from_columns(columns: Steps) -> InMemory:
    """One array for each field of the step layout."""
    if not columns:
        raise InputError("The data has no fields. Give one array for each.")
    first = next(iter(columns))
    for key, rows in columns.items():
        if not rows.ndim:
            raise InputError(f"'{dotted(key)}' is one value. Give it a row for each step.")
        if len(rows) != len(columns[first]):
            raise InputError(
                f"'{dotted(key)}' has {counted(len(rows), 'row')}, and '{dotted(first)}' has "
                f"{len(columns[first]):,}. Give every field a row for each step."
            )
    size = rows_per_chunk(sum(rows[:1].nbytes for rows in columns.values()))
    starts = range(0, count_rows(columns), size)
    return InMemory(lambda: (take_rows(columns, slice(start, start + size)) for start in starts))

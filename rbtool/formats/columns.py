"""Columns: the arrays in a file that have a row for each step.

A `StoredColumn` is one that has not been read yet. This file finds columns by name, checks that
they fit together, reads rewards and flags from them, and chooses the extra ones to keep.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from rbtool.data.dataset import Dataset, Problem, rows_per_chunk
from rbtool.data.steps import Array, Key, fields_under
from rbtool.errors import InputError
from rbtool.formats.chunks import row_bytes
from rbtool.wording import counted, listed

Content: TypeAlias = Literal["numbers", "text", "bytes", "other"]

INFO: Key = ("info",)
SUCCESSOR_MISSING: Key = ("successor_missing",)
"""The info that carries `next.missing` through a format that has no place for it."""

_MOST_NAMED = 8


class StoredColumn(Protocol):
    """An array in an open file. Text and bytes are read as objects."""

    @property
    def source(self) -> object:
        """The file that holds the array, by which messages name it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    content: Content

    def read(self, start: int, stop: int) -> Array:
        """Return some rows. As with a slice, `stop` may lie past the end."""


StoredColumns: TypeAlias = dict[Key, StoredColumn]


def require_column(columns: StoredColumns, name: str, owner: object) -> StoredColumn:
    if (name,) not in columns:
        raise InputError(f"{owner} has no '{name}' array. Export the dataset again.")
    return columns[name,]


def require_members(columns: StoredColumns, name: str, owner: object) -> StoredColumns:
    """Return the members of a group by their paths in it, or a single array under the path ()."""
    return fields_under(columns, (name,)) or {(): require_column(columns, name, owner)}


def require_successors(
    observations: StoredColumns, successors: StoredColumns, owner: object
) -> None:
    """Raise unless the stored successors, if there are any, are shaped like the observations."""
    if not successors:
        return
    for key in observations.keys() | successors.keys():
        observation, successor = observations.get(key), successors.get(key)
        if not (observation and successor and observation.shape[1:] == successor.shape[1:]):
            raise InputError(
                f"The successors of {owner} differ from its observations in their arrays or "
                f"shapes, at '{(observation or successors[key]).name}'. Export the dataset again."
            )


def common_length(columns: Collection[StoredColumn], *, allow_text: bool = False) -> int:
    """Return the number of rows, after checking that all columns have that many rows of numbers."""
    for column in columns:
        is_readable = column.content == "numbers" or (allow_text and column.content == "text")
        if not (column.shape and is_readable):
            raise InputError(
                f"'{column.name}' in {column.source} is not an array of numbers with one row per "
                "step. Export the dataset again."
            )
    source = next(iter(columns)).source
    return equal_length(source, {column.name: column.shape[0] for column in columns})


def equal_length(source: object, lengths: Mapping[str, int]) -> int:
    """Return the length that all the named columns have, or refuse the first that is short."""
    longest = max(lengths, key=lengths.__getitem__)
    for name, length in lengths.items():
        if length != lengths[longest]:
            raise InputError(
                f"'{name}' in {source} has {counted(length, 'row')}, and '{longest}' has "
                f"{lengths[longest]:,}. Export the dataset again with one row per step."
            )
    return lengths[longest]


def spans(length: int, columns: Iterable[StoredColumn]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of rows that fills a chunk, successors included."""
    size = rows_per_chunk(2 * sum(row_bytes(one.dtype, one.shape[1:]) for one in columns))
    for start in range(0, length, size):
        yield start, min(start + size, length)


def read_rewards(column: StoredColumn, start: int, stop: int) -> Array:
    return as_rewards(column.source, column.name, column.read(start, stop))


def read_flags(column: StoredColumn, start: int, stop: int) -> Array:
    return as_flags(column.source, column.name, column.read(start, stop), start)


def as_rewards(source: object, name: str, rows: Array) -> Array:
    """Return floats of shape [rows, 1]. An episode whose rewards are whole may store integers."""
    rewards = one_per_step(source, name, rows)[:, None]
    return rewards if rewards.dtype.kind == "f" else rewards.astype(np.float64)


def as_flags(source: object, name: str, rows: Array, first_row: int) -> Array:
    """Return flat booleans, and refuse any value but 0 and 1."""
    flags = one_per_step(source, name, rows)
    if flags.dtype.kind != "b":
        require_each(source, name, flags, (flags == 0) | (flags == 1), first_row, "0 or 1")
    return flags.astype(bool)


def one_per_step(source: object, name: str, rows: Array) -> Array:
    """Return a flat array, from rows that are single values or have the shape [1]."""
    if rows.size != len(rows):
        raise InputError(
            f"'{name}' in {source} has rows of shape {list(rows.shape[1:])}, not one value per "
            "step. Export the dataset again."
        )
    return rows.reshape(-1)


def require_each(
    source: object, name: str, values: Array, is_valid: Array, first_row: int, wanted: str
) -> None:
    """Refuse the first value that is not valid, by its row in the file."""
    if not is_valid.all():
        row = int(is_valid.argmin())
        is_nan = values.dtype.kind == "f" and np.isnan(values[row])
        raise InputError(
            f"'{name}' in {source} is {'NaN' if is_nan else values[row]} at row "
            f"{first_row + row}, not {wanted}. Correct that row."
        )


class ExtraField(NamedTuple):
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    surplus: int
    """How many more rows it has than its episode has steps."""


class ExtraFields:
    """Chooses which other arrays, such as infos and simulator states, become fields.

    An array is kept if it holds numbers of one shape for each step of each episode.
    """

    def __init__(self, most_surplus: int = 0) -> None:
        self.kept: dict[Key, ExtraField] = {}
        self._skipped: dict[Key, str] = {}
        self._most_surplus = most_surplus
        self._is_first = True

    def add_episode(self, columns: StoredColumns, steps: int) -> None:
        for key in [key for key in self.kept if key not in columns]:
            self.skip(key, "not in every episode")
        for key, column in columns.items():
            if key in self._skipped:
                continue
            if reason := self._objection(key, column, steps):
                self.skip(key, reason)
            else:
                dtype = np.promote_types(self.kept.get(key, column).dtype, column.dtype)
                self.kept[key] = ExtraField(dtype, column.shape[1:], column.shape[0] - steps)
        self._is_first = False

    def skip(self, key: Key, reason: str) -> None:
        self.kept.pop(key, None)
        self._skipped.setdefault(key, reason)

    def report(self, dataset: Dataset) -> None:
        """Add a note to the dataset that says which arrays were skipped, and why."""
        if names := [f"'{'/'.join(key)}' ({why})" for key, why in self._skipped.items()]:
            message = f"These arrays were skipped: {listed(names, _MOST_NAMED)}."
            dataset.note(Problem("skipped_fields", "info", message))

    def _objection(self, key: Key, column: StoredColumn, steps: int) -> str | None:
        if column.content != "numbers":
            return "not an array of numbers"
        if not column.shape:
            return "a single value"
        surplus = column.shape[0] - steps
        if not 0 <= surplus <= self._most_surplus:
            return f"length {column.shape[0]:,} for {counted(steps, 'step')}"
        if self._is_first:
            return None
        if key not in self.kept:
            return "not in every episode"
        kept = self.kept[key]
        is_alike = (kept.row_shape, kept.surplus) == (column.shape[1:], surplus)
        return None if is_alike else "its shape varies"

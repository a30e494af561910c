"""Arrays on disk with a row for each step, and the checks that their readers share."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.wording import counted

Content: TypeAlias = Literal["numbers", "text", "bytes", "other"]
_OBJECT_BYTES = 256  # A guess, since a text's length is not known until it is read.


class Column(Protocol):
    """An unread array. Text and bytes are read as objects."""

    source: object
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    content: Content

    def read(self, start: int, stop: int) -> Array:
        """As with a slice, `stop` may lie past the end."""


Columns: TypeAlias = dict[Key, Column]


def columns_under(columns: Mapping[Key, Column], name: str) -> Columns:
    """The array of that name under (), or the members of that group by their paths in it."""
    return {key[1:]: column for key, column in columns.items() if key[0] == name}


def require_column(columns: Mapping[Key, Column], name: str, owner: object) -> Column:
    if (name,) not in columns:
        raise InputError(f"{owner} has no '{name}' array. Export the dataset again.")
    return columns[name,]


def require_members(columns: Mapping[Key, Column], name: str, owner: object) -> Columns:
    """An array, or a group of at least one."""
    return columns_under(columns, name) or {(): require_column(columns, name, owner)}


def require_successors(observations: Columns, successors: Columns, owner: object) -> None:
    """Stored successors, if there are any, are shaped as the observations are."""
    for key in (observations.keys() | successors.keys()) if successors else ():
        observation, successor = observations.get(key), successors.get(key)
        if not (observation and successor and observation.shape[1:] == successor.shape[1:]):
            raise InputError(
                f"The successors of {owner} differ from its observations in their arrays or "
                f"shapes, at '{(observation or successors[key]).name}'. Export the dataset again."
            )


def common_length(columns: Iterable[Column], *, allow_text: bool = False) -> int:
    """The number of rows, which all must have."""
    first, *_ = columns = list(columns)
    for column in columns:
        is_readable = column.content == "numbers" or (allow_text and column.content == "text")
        if not (column.shape and is_readable):
            raise InputError(
                f"'{column.name}' in {column.source} is not an array of numbers with one row per "
                "step. Export the dataset again."
            )
        if column.shape[0] != first.shape[0]:
            raise InputError(
                f"'{column.name}' in {column.source} has {counted(column.shape[0], 'row')}, and "
                f"'{first.name}' has {first.shape[0]:,}. Export the dataset again with one row "
                "per step."
            )
    return first.shape[0]


def row_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    """`shape` starts with the number of rows."""
    return (_OBJECT_BYTES if dtype.hasobject else dtype.itemsize) * math.prod(shape[1:])


def block_size(columns: Iterable[Column]) -> int:
    """The rows that fill a chunk, once successors have doubled them."""
    return rows_per_chunk(2 * sum(row_bytes(column.dtype, column.shape) for column in columns))


def blocks(length: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, length)) for start in range(0, length, size))


def read_scalars(column: Column, start: int, stop: int) -> Array:
    """One value for each row, also where the file has rows of shape [1]."""
    rows = column.read(start, stop)
    if rows.size != len(rows):
        raise InputError(
            f"'{column.name}' in {column.source} has rows of shape {list(rows.shape[1:])}, not one "
            "value per step. Export the dataset again."
        )
    return rows.reshape(-1)


def read_rewards(column: Column, start: int, stop: int) -> Array:
    """Always floats, since an episode whose rewards happen to be whole may hold integers."""
    rewards = read_scalars(column, start, stop)
    return rewards if rewards.dtype.kind == "f" else rewards.astype(np.float64)


def read_flags(column: Column, start: int, stop: int) -> Array:
    flags = read_scalars(column, start, stop)
    if flags.dtype.kind == "b":
        return flags
    _refuse(column, flags, (flags != 0) & (flags != 1), start, "0 or 1")
    return flags.astype(bool)


def read_choices(column: Column, start: int, stop: int) -> Array:
    """Discrete actions, whatever dtype they were stored in."""
    actions = read_scalars(column, start, stop)
    if actions.dtype.kind == "f":
        wrong = ~np.isfinite(actions) | (actions != np.floor(actions))
        _refuse(column, actions, wrong, start, "a whole number")
    return actions.astype(np.int64)


def _refuse(column: Column, rows: Array, wrong: Array, start: int, expected: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        found = "NaN" if np.isnan(rows[row]) else rows[row]
        raise InputError(
            f"'{column.name}' in {column.source} is {found} at row {start + row}, not {expected}. "
            "Correct that row."
        )

"""Tables of named arrays: npz files, and frames and dicts in memory."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.npz import open_npz
from rbtool.logs.row_arrays import blocks
from rbtool.logs.table import (
    Cells,
    Table,
    TableBatch,
    cells_from_objects,
    flatten_structs,
    plain_cells,
)
from rbtool.wording import counted, shown


def open_npz_table(path: Path) -> Table | None:
    """Open a zip archive as a table, or return None if it holds no arrays."""
    with open_npz(path) as arrays:
        shapes = {name: one.shape for name, one in arrays.items() if not one.dtype.hasobject}
    return NpzTable(path, list(arrays), shapes) if arrays else None


class ArrayTable(Table):
    """A table whose columns can be read whole, so that they need not have a row for each step."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each readable column. A ragged one goes by its first cell."""

    @abstractmethod
    def whole(self, name: str) -> Any:
        """Return a column as an array, or as a list with an array for each row."""


class NpzTable(ArrayTable):
    format = "npz"

    def __init__(self, path: Path, names: list[str], shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__(path, names)
        self._path, self._shapes = path, shapes

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def whole(self, name: str) -> Array:
        with open_npz(self._path) as arrays:
            return arrays[name].whole()

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        with open_npz(self._path) as arrays:
            for name in columns:
                if arrays[name].dtype.hasobject:
                    raise InputError(
                        f"{shown(name)} in {self.source} is pickled, and logs are never unpickled. "
                        "Save it as one array of numbers or text."
                    )
            for block in _blocks_of(self.source, {name: arrays[name].shape for name in columns}):
                rows = {name: arrays[name].read(block.start, block.stop) for name in columns}
                cells = {name: _as_cells(values) for name, values in rows.items()}
                yield TableBatch(cells, np.arange(block.start, block.stop))


class FrameTable(ArrayTable):
    """A dict of arrays, or a DataFrame of pandas, Arrow, Polars or the like."""

    format = "table"

    def __init__(self, frame: Any, source: object = "the table") -> None:
        columns = list(_columns_of(frame))
        super().__init__(source, [name for name, _ in columns])
        self._columns = dict(columns)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: _shape_of(values) for name, values in self._columns.items()}

    def whole(self, name: str) -> Any:
        values = self._columns[name]
        if _is_plain_array(values):
            return _as_array(values)
        cells = values.to_pylist() if hasattr(values, "to_pylist") else values
        return [
            np.asarray(_as_array(cell) if hasattr(cell, "detach") else _nested(cell))
            for cell in cells
        ]

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        arrays = {name: _as_array(self._columns[name]) for name in columns}
        shapes = {
            name: array.shape if isinstance(array, np.ndarray) else (len(array),)
            for name, array in arrays.items()
        }
        for block in _blocks_of(self.source, shapes):
            cells = {name: _as_cells(array[block]) for name, array in arrays.items()}
            yield TableBatch(cells, np.arange(block.start, block.stop))


def _columns_of(frame: Any) -> Iterator[tuple[str, Any]]:
    """Yield the names and values of a frame's columns, and of a pandas index that has meaning."""
    if hasattr(frame, "iloc"):
        index = frame.index
        if index.dtype.kind == "M" and index.name is None:
            index = index.rename("timestamp")
        for name in index.names:
            if name is not None and name not in frame.columns:
                yield _name_of(name), index.get_level_values(name).to_series()
    elif not isinstance(frame, Mapping):
        try:
            table = flatten_structs(
                frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
            )
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A {type(frame).__name__} cannot be read as a table. Give a DataFrame of pandas "
                "or Polars, an Arrow table or a dict of arrays."
            ) from error
        yield from zip(table.column_names, table.columns, strict=True)
        return
    yield from ((_name_of(name), values) for name, values in frame.items())


def _is_plain_array(values: Any) -> bool:
    return hasattr(values, "detach") or (isinstance(values, np.ndarray) and values.dtype != object)


def _nested(cell: Any) -> Any:
    """Turn an array of arrays, as a DataFrame from Parquet has in a cell, into nested lists."""
    return cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype == object else cell


def _shape_of(values: Any) -> tuple[int, ...]:
    if _is_plain_array(values):
        return tuple(values.shape)
    try:
        first = next(iter(values))
        if isinstance(first, pa.Scalar):
            first = first.as_py() if first.type.num_fields else None
        return len(values), *np.shape(_nested(first))
    except (StopIteration, TypeError, ValueError, RuntimeError):  # Reading it says what is wrong.
        return ()


def _name_of(label: object) -> str:
    return ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _as_array(values: Any) -> Any:
    """Turn a whole column, from any library, into a NumPy array or an Arrow array."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "iloc") and values.ndim == 1 and not isinstance(values.dtype, np.dtype):
        return cells_from_objects(values)
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return np.asarray(values.float() if "bfloat" in str(values.dtype) else values)
    try:
        return np.asarray(values)
    except ValueError:  # Ragged, which is reported with its row later.
        return cells_from_objects(values)


def _as_cells(rows: Any) -> Cells:
    """Keep an array of numbers in NumPy, and turn one of any other kind into Arrow cells."""
    if not isinstance(rows, np.ndarray):
        return plain_cells(rows)
    holds_arrays = rows.dtype.kind == "O" and all(hasattr(one, "__array__") for one in rows.flat)
    if holds_arrays and len({np.shape(cell) for cell in rows}) == 1:
        rows = np.stack([_as_array(cell) for cell in rows])
    if rows.dtype.kind in "biuf":
        return rows
    rows = rows.reshape(-1) if rows.size == len(rows) else rows
    if rows.dtype.kind == "S":
        rows = np.char.decode(rows, errors="replace")
    if rows.dtype.kind in "Mm" and rows.ndim == 1:
        return pa.array(rows.astype(f"{rows.dtype.kind}8[us]"), from_pandas=True)
    return cells_from_objects(rows.tolist())


def _blocks_of(source: object, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[slice]:
    """Divide the rows of arrays with these shapes into blocks, if all have as many rows."""
    first = next(iter(shapes))
    for name, shape in shapes.items():
        if not shape:
            raise InputError(f"{shown(name)} in {source} is one value. Give one for each step.")
        if shape[0] != shapes[first][0]:
            raise InputError(
                f"{shown(name)} in {source} has {counted(shape[0], 'row')}, and {shown(first)} has "
                f"{shapes[first][0]:,}. Give every array a row for each step."
            )
    return blocks(shapes[first][0], 16 * sum(math.prod(shape[1:]) for shape in shapes.values()))

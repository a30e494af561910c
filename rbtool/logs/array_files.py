"""Tables of named arrays: npz files, and frames and dicts in memory."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from rbtool.data.limits import require_field_count, require_memory, require_size
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import shown
from rbtool.formats.common.npz_members import open_archive
from rbtool.formats.common.scratch import blocks
from rbtool.logs.files import Batch, Cells, Table, flattened, from_objects, plain
from rbtool.wording import counted


class _Member(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]


def open_npz(path: Path) -> Table | None:
    with open_archive(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        require_field_count(path, len(names))
        members = {}
        for name in names:
            with archive.open(name) as file:
                members[name.removesuffix(".npy")] = _read_header(file)
    return NpzFile(path, members) if members else None


def _read_header(file: IO[bytes]) -> _Member:
    if np.lib.format.read_magic(file) == (1, 0):
        return _Member(*np.lib.format.read_array_header_1_0(file))
    return _Member(*np.lib.format.read_array_header_2_0(file))


class ArrayTable(Table):
    """A table whose columns can be read whole, so that they need not have a row for each step."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the columns that can be read. Where cells differ in shape, the first one's counts."""

    @abstractmethod
    def whole(self, name: str) -> Any:
        """A column as an array, or as a list of arrays."""


class NpzFile(ArrayTable):
    format = "npz"

    def __init__(self, path: Path, members: dict[str, _Member]) -> None:
        super().__init__(path, list(members))
        self._path, self._members = path, members

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: one.shape for name, one in self._members.items() if not one.dtype.hasobject}

    def whole(self, name: str) -> Array:
        shape, is_fortran, dtype = self._members[name]
        require_size(self.source, name, shape, dtype.itemsize)
        require_memory(3 * dtype.itemsize * math.prod(shape), "Save it as several smaller files.")
        with open_archive(self._path) as archive, archive.open(f"{name}.npy") as file:
            _read_header(file)
            values = _read_values(file, dtype, shape[::-1] if is_fortran else shape)
        return values.T if is_fortran else values

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        members = {name: self._members[name] for name in columns}
        for name, member in members.items():
            require_size(self.source, name, member.shape, member.dtype.itemsize)
            if member.dtype.hasobject:
                raise InputError(
                    f"{shown(name)} in {self.source} is pickled, and logs are never unpickled. "
                    "Save it as one array of numbers or text."
                )
        shapes = {name: member.shape for name, member in members.items()}
        with open_archive(self._path) as archive, ExitStack() as stack:
            files = {name: stack.enter_context(archive.open(f"{name}.npy")) for name in columns}
            whole = {}
            for name, file in files.items():
                if (member := _read_header(file)).is_fortran:  # Its rows are not contiguous.
                    whole[name] = _read_values(file, member.dtype, member.shape[::-1]).T

            def read(name: str, block: slice) -> Array:
                if name in whole:
                    return whole[name][block]
                shape = (block.stop - block.start, *shapes[name][1:])
                return _read_values(files[name], members[name].dtype, shape)

            for block in _blocks_of(self.source, shapes):
                cells = {name: _as_cells(read(name, block)) for name in columns}
                yield Batch(cells, np.arange(block.start, block.stop))


def _read_values(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    content = file.read(size := dtype.itemsize * math.prod(shape))
    if len(content) < size:
        raise EOFError("an array is shorter than it declares")
    return np.frombuffer(content, dtype).reshape(shape)


class Frame(ArrayTable):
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

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        arrays = {name: _as_array(self._columns[name]) for name in columns}
        shapes = {name: getattr(one, "shape", None) for name, one in arrays.items()}
        sized = {name: (len(arrays[name]),) if s is None else s for name, s in shapes.items()}
        for block in _blocks_of(self.source, sized):
            cells = {name: _as_cells(array[block]) for name, array in arrays.items()}
            yield Batch(cells, np.arange(block.start, block.stop))


def _columns_of(frame: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(frame, "iloc"):
        index = frame.index
        if index.dtype.kind == "M" and index.name is None:
            index = index.rename("timestamp")
        for name in index.names:
            if name is not None and name not in frame.columns:
                yield _name_of(name), index.get_level_values(name).to_series()
    elif not isinstance(frame, Mapping):
        try:
            table = flattened(frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame))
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
    """A cell of a DataFrame that came from Parquet is an array of arrays."""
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
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "iloc") and values.ndim == 1 and not isinstance(values.dtype, np.dtype):
        return from_objects(values)
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return np.asarray(values.float() if "bfloat" in str(values.dtype) else values)
    try:
        return np.asarray(values)
    except ValueError:  # Ragged, which is reported with its row later.
        return from_objects(values)


def _as_cells(rows: Any) -> Cells:
    if not isinstance(rows, np.ndarray):
        return plain(rows)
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
    return from_objects(rows.tolist())


def _blocks_of(source: object, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[slice]:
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

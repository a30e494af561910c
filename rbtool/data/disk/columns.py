"""How the fields of a saved buffer map to its files.

A column has one of three forms. An array of numbers is one file. Objects are cells of bytes in one
file, with their ends in another. A large field is a file of frame numbers, and shares its
`FrameFiles` with its successor. `SavedColumn` describes a column, `ColumnAppender` writes all the
columns of a save, and `ObjectColumn` reads cells back.
"""

import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from rbtool.data.damage import DECODING_ERRORS, MalformedError, damaged, expect
from rbtool.data.disk.array_file import ArrayFile, ArrayFileAppender, MappedArrayFile
from rbtool.data.frames import (
    MOST_REMEMBERED,
    ArrayFrames,
    FrameNumbering,
    FrameStore,
    Framing,
    PackedFrames,
    reading_saved_frames,
)
from rbtool.data.limits import MOST_ROW_BYTES
from rbtool.data.steps import Array, Key, Steps, count_rows, dotted
from rbtool.data.values import NotPlainError, dtype_name, from_text, named_dtype, to_text
from rbtool.errors import InputError, one_line
from rbtool.options import Range

# No UTF-8 text holds these bytes, so a cell of text needs no tag.
_JSON_TAG, _PICKLE_TAG = b"\xff", b"\xfe"


class NewerFormatError(InputError):
    """The folder was written by a later release."""


@dataclass(frozen=True)
class FrameFiles:
    """The files that hold the frames of a field and of its successor."""

    dtype: str
    shape: tuple[int, ...]
    data: ArrayFile
    ends: ArrayFile | None = None
    """Where each frame ends in `data`, if the frames are compressed."""
    level: int | None = None
    """The level of zstd that new frames are compressed with."""

    @classmethod
    def new(cls, stem: str, dtype: str, shape: tuple[int, ...], level: int | None) -> Self:
        if level is None:
            return cls(dtype, shape, ArrayFile(f"{stem}-frames.npy", dtype, shape))
        ends = ArrayFile(f"{stem}-frames-ends.npy", "int64", ())
        return cls(dtype, shape, ArrayFile(f"{stem}-frames.npy", "uint8", ()), ends, level)

    @classmethod
    def from_json(cls, entry: dict[str, Any], is_compressed: bool) -> Self:
        data = ArrayFile.from_json(entry["data"])
        if not is_compressed:
            return cls(data.dtype, data.shape, data)
        # A frame's dtype and shape must pass the checks that a file of one such row would.
        form = {"dtype": entry["dtype"], "shape": entry["shape"]}
        frame = ArrayFile.from_json({"file": data.file, "rows": 1, "crc32": [], **form})
        if not 0 < frame.row_bytes <= MOST_ROW_BYTES:
            raise MalformedError(f"the frames in {data.file} have {frame.row_bytes:,} bytes each")
        expect(entry["level"], Annotated[int, Range(1, 22)], "the level of zstd")
        ends = ArrayFile.from_json(entry["ends"])
        if (data.dtype, data.shape, ends.dtype, ends.shape) != ("uint8", (), "int64", ()):
            raise MalformedError(f"the entry for {data.file} is invalid")
        return cls(frame.dtype, frame.shape, data, ends, entry["level"])

    @property
    def files(self) -> list[ArrayFile]:
        return [self.data, self.ends] if self.ends else [self.data]

    def open(self, mapped: Mapping[str, MappedArrayFile]) -> FrameStore:
        data = mapped[self.data.file].array
        if self.ends is None:
            return ArrayFrames(data)
        return PackedFrames(named_dtype(self.dtype), self.shape, data, mapped[self.ends.file].array)


@dataclass(frozen=True)
class SavedColumn:
    """One field of a saved buffer, as the manifest describes it."""

    key: Key
    data: ArrayFile
    ends: ArrayFile | None = None
    """Where each cell ends in `data`, if the column holds objects."""
    pickled: bool = False
    frames: FrameFiles | None = None
    """The frames that `data` has the numbers of, if the column holds frames."""

    @property
    def files(self) -> list[ArrayFile]:
        own = [self.data, self.ends] if self.ends else [self.data]
        return own + self.frames.files if self.frames else own

    @property
    def dtype(self) -> str:
        return "object" if self.ends else (self.frames or self.data).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.frames or self.ends or self.data).shape

    @property
    def encoding(self) -> str:
        if self.frames is None:
            return "cells" if self.ends else "plain"
        return "zstd" if self.frames.ends else "frames"

    def to_json(self) -> dict[str, Any]:
        return {"encoding": self.encoding, **asdict(self)}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        key, encoding = tuple(entry["key"]), entry["encoding"]
        if encoding not in ("plain", "cells", "frames", "zstd"):
            raise NewerFormatError(
                f"The column {entry['key']} has the encoding {encoding!r}, which this "
                "rbtool lacks. Upgrade rbtool."
            )
        data = ArrayFile.from_json(entry["data"])
        if encoding in ("plain", "cells"):
            ends = ArrayFile.from_json(entry["ends"]) if encoding == "cells" else None
            if ends and (data.dtype, data.shape, ends.dtype) != ("uint8", (), "int64"):
                raise MalformedError(f"{data.file} holds no cells")
            return cls(key, data, ends, entry["pickled"])
        if (data.dtype, data.shape) != ("int64", ()):
            raise MalformedError(f"{data.file} holds no frame numbers")
        return cls(key, data, frames=FrameFiles.from_json(entry["frames"], encoding == "zstd"))


def new_columns(generation: int, steps: Steps, framing: Framing) -> list[SavedColumn]:
    """Return the empty columns of a new generation, for rows with the fields of `steps`."""
    layout = {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()}
    stems = {key: f"g{generation}-c{number}" for number, key in enumerate(steps)}
    frame_stems = {key: stems[keys[0]] for keys in framing.groups(layout) for key in keys}
    columns = []
    for key, (dtype, shape) in layout.items():
        file = f"{stems[key]}.npy"
        if dtype.hasobject:
            ends = ArrayFile(f"{stems[key]}-ends.npy", "int64", shape)
            columns.append(SavedColumn(key, ArrayFile(file, "uint8", ()), ends))
        elif key in frame_stems:
            frames = FrameFiles.new(frame_stems[key], dtype_name(dtype), shape, framing.level)
            columns.append(SavedColumn(key, ArrayFile(file, "int64", ()), frames=frames))
        else:
            columns.append(SavedColumn(key, ArrayFile(file, dtype_name(dtype), shape)))
    return columns


class ColumnAppender:
    """Adds chunks of steps to the files of all the columns. Nothing counts until a commit."""

    def __init__(
        self, folder: Path, columns: list[SavedColumn], *, create: bool, allow_pickle: bool
    ) -> None:
        self._folder, self._allow_pickle = folder, allow_pickle
        self._columns = {column.key: column for column in columns}
        self._pickled = {column.key for column in columns if column.pickled}
        files = dict.fromkeys(file for column in columns for file in column.files)
        self._files = {one.file: ArrayFileAppender(folder, one, create=create) for one in files}
        sharing: dict[FrameFiles, list[SavedColumn]] = {}
        for column in columns:
            if column.frames:
                sharing.setdefault(column.frames, []).append(column)
        self._frames = [
            _FrameAppender(folder, frames, users, self._files) for frames, users in sharing.items()
        ]

    def append(self, steps: Steps) -> None:
        self._require_same_fields(steps)
        for frames in self._frames:
            steps = steps | frames.append(steps)
        for key, column in self._columns.items():
            rows, data = steps[key], self._files[column.data.file]
            if column.ends is None:
                data.append(rows)
            else:
                cells = [self._encode(key, value) for value in rows.ravel()]
                _append_cells(cells, rows.shape, data, self._files[column.ends.file])

    def sync(self) -> list[SavedColumn]:
        """Make the rows durable, and return the columns as they now stand."""
        for file in self._files.values():
            file.sync()
        columns = []
        for key, column in self._columns.items():
            frames = column.frames and replace(column.frames, **self._latest_files(column.frames))
            files = self._latest_files(column)
            columns.append(replace(column, pickled=key in self._pickled, frames=frames, **files))
        return columns

    def _latest_files(self, owner: SavedColumn | FrameFiles) -> dict[str, Any]:
        ends = owner.ends and self._files[owner.ends.file].saved
        return {"data": self._files[owner.data.file].saved, "ends": ends}

    def _require_same_fields(self, steps: Steps) -> None:
        count = count_rows(steps)
        for key in (*self._columns, *steps):
            column, rows = self._columns.get(key), steps.get(key)
            saved = f"{column.dtype} {list(column.shape)}" if column else "absent"
            new = "absent" if rows is None else f"{dtype_name(rows.dtype)} {list(rows.shape[1:])}"
            if saved != new:
                raise InputError(
                    f"'{dotted(key)}' is {new} in the new rows, and {saved} in {self._folder}. "
                    "Save the new rows to a folder of their own."
                )
            assert rows is not None and len(rows) == count

    def _encode(self, key: Key, value: object) -> bytes:
        """Return an object's cell: its text, or else its JSON, or else its pickle."""
        if type(value) in (str, np.str_):
            return str(value).encode(errors="surrogatepass")
        try:
            return _JSON_TAG + to_text(value).encode()
        except NotPlainError as error:
            if not self._allow_pickle:
                raise InputError(
                    f"'{dotted(key) or 'item'}' holds {error}, which only pickle can save. "
                    "Pass allow_pickle=True to save it, and again to load it."
                ) from error
            self._pickled.add(key)
            return _PICKLE_TAG + pickle.dumps(value)


class ObjectColumn:
    """Reads like an array of objects, and decodes only the cells that are asked for.

    Args:
        pickled: Whether the manifest says that some cells are pickles. If not, a pickle is damage.
        allow_pickle: Whether to load pickles. Otherwise each reads as None.
    """

    dtype = np.dtype(object)

    def __init__(
        self, data: MappedArrayFile, ends: Array, rows: range, *, pickled: bool, allow_pickle: bool
    ) -> None:
        self._path, self._content = data.path, data.array
        self._ends, self._rows = ends.reshape(-1), rows
        self._pickled, self._allow_pickle = pickled, allow_pickle
        self.shape = (len(rows), *ends.shape[1:])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Array | slice) -> Array:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        width = math.prod(self.shape[1:])
        cells = ((index[..., None] + self._rows.start) * width + np.arange(width)).ravel()
        decoded = np.fromiter(map(self._decode, cells.tolist()), object, len(cells))
        return decoded.reshape(*index.shape, *self.shape[1:])

    def take(self, index: Array, axis: int = 0) -> Array:
        return self[index]

    def _decode(self, cell: int) -> Any:
        start, stop = self._ends.item(cell - 1) if cell else 0, self._ends.item(cell)
        if not 0 <= start <= stop <= len(self._content):
            raise damaged(self._path, "a cell cannot be read (it lies outside the file)")
        raw = self._content[start:stop].tobytes()
        if self._pickled and raw.startswith(_PICKLE_TAG):
            return pickle.loads(raw[1:]) if self._allow_pickle else None
        try:
            if raw.startswith(_JSON_TAG):
                return from_text(raw[1:].decode())
            return raw.decode(errors="surrogatepass")
        except DECODING_ERRORS as error:
            raise damaged(self._path, f"a cell cannot be read ({one_line(error)})") from error


class _FrameAppender:
    """Adds the frames that one `FrameFiles` lacks, for the columns that share it."""

    def __init__(
        self,
        folder: Path,
        frames: FrameFiles,
        columns: Sequence[SavedColumn],
        files: Mapping[str, ArrayFileAppender],
    ) -> None:
        # A successor's key is the longer one, so it comes last.
        self._columns = sorted(columns, key=lambda column: len(column.key))
        self._frames, self._dtype = frames, named_dtype(frames.dtype)
        self._data = files[frames.data.file]
        self._ends = files[frames.ends.file] if frames.ends else None
        self._numbering = FrameNumbering(frames.level)
        if self._columns[0].data.rows:
            self._resume(folder)

    def append(self, steps: Steps) -> Steps:
        """Store the new frames of these steps, and return the columns as frame numbers."""
        keys = [column.key for column in self._columns]
        fields = [np.asarray(steps[key], self._dtype) for key in keys]  # In the native byte order.
        return dict(zip(keys, self._numbering.number(fields, self._store), strict=True))

    def _resume(self, folder: Path) -> None:
        """Remember the successors that the saved rows end with, as new rows begin with them."""
        mapped = {one.file: MappedArrayFile(folder, one) for one in self._frames.files}
        store = self._frames.open(mapped)
        latest = [
            MappedArrayFile(folder, column.data).array[-MOST_REMEMBERED:]
            for column in self._columns
        ]
        waiting = np.setdiff1d(latest[-1], latest[0])
        with reading_saved_frames():
            if isinstance(store, PackedFrames):
                self._numbering = FrameNumbering(self._frames.level, store.codec)
                cells = store.cells(waiting)
            else:
                cells = list(store.read(waiting)[0])
        for number, cell in zip(waiting.tolist(), cells, strict=True):
            self._numbering.remember(cell.tobytes(), number)

    def _store(self, cells: list[bytes]) -> range:
        first = (self._ends or self._data).saved.rows
        if self._ends is None:
            frames = np.frombuffer(b"".join(cells), self._dtype)
            self._data.append(frames.reshape(len(cells), *self._frames.shape))
        else:
            _append_cells(cells, (len(cells),), self._data, self._ends)
        return range(first, first + len(cells))


def _append_cells(
    cells: list[bytes], shape: tuple[int, ...], data: ArrayFileAppender, ends: ArrayFileAppender
) -> None:
    """Add the cells' bytes to `data`, and where each one ends to `ends`, as rows of this shape."""
    sizes = np.cumsum([len(cell) for cell in cells], dtype=np.int64)
    ends.append((data.saved.rows + sizes).reshape(shape))
    data.append(np.frombuffer(b"".join(cells), np.uint8))

"""Appending chunks of steps to the column files of one generation."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np

from rbtool.data import values
from rbtool.data.damage import DECODING_ERRORS, MalformedError, expect
from rbtool.data.disk.array_file import ArrayFile, ArrayFileAppender, MappedArrayFile
from rbtool.data.frames import (
    MOST_REMEMBERED,
    ArrayFrames,
    FrameNumbering,
    Frames,
    Framing,
    PackedFrames,
    reading_saved_frames,
)
from rbtool.data.limits import MOST_ROW_BYTES
from rbtool.data.steps import Array, Key, Steps, count_rows, dotted
from rbtool.data.values import NotPlainError, dtype_name, named_dtype
from rbtool.errors import InputError, one_line
from rbtool.options import Range


@dataclass(frozen=True)
class FrameFiles:
    dtype: str
    shape: tuple[int, ...]
    data: ArrayFile
    ends: ArrayFile | None = None
    """For compressed frames: where each ends in `data`, which then holds bytes."""
    level: int | None = None
    """The level of zstd that frames are added with."""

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
        form = {name: entry[name] for name in ("dtype", "shape")}
        frame = ArrayFile.from_json({"file": data.file, "rows": 1, "crc32": [], **form})
        if not 0 < frame.row_bytes <= MOST_ROW_BYTES:
            raise MalformedError(f"the frames in {data.file} have {frame.row_bytes:,} bytes each")
        expect(entry["level"], Annotated[int, Range(1, 22)], "the level of zstd")
        ends = ArrayFile.from_json(entry["ends"])
        if (data.dtype, data.shape, ends.dtype, ends.shape) != ("uint8", (), "int64", ()):
            raise MalformedError(f"the entry for {data.file} is invalid")
        return cls(frame.dtype, frame.shape, data, ends, entry["level"])

    @property
    def logs(self) -> list[ArrayFile]:
        return [self.data, self.ends] if self.ends else [self.data]

    def updated(self, logs: Mapping[str, ArrayFile]) -> Self:
        return replace(self, data=logs[self.data.file], ends=self.ends and logs[self.ends.file])

    def open(self, mapped: Mapping[str, MappedArrayFile]) -> Frames:
        data = mapped[self.data.file].array
        if self.ends is None:
            return ArrayFrames(data)
        return PackedFrames(named_dtype(self.dtype), self.shape, data, mapped[self.ends.file].array)


class FrameAppender:
    """Adds the frames that a log lacks, and gives the numbers of all."""

    def __init__(self, log: FrameFiles, files: Mapping[str, ArrayFileAppender]) -> None:
        self._log, self._data = log, files[log.data.file]
        self._ends = files[log.ends.file] if log.ends else None
        self._numbering = FrameNumbering(log.level)

    def resume(self, folder: Path, columns: Sequence[ArrayFile]) -> None:
        """Take up the successors that the saved rows end with, since new rows begin with them."""
        mapped = {log.file: MappedArrayFile(folder, log) for log in (*self._log.logs, *columns)}
        frames = self._log.open(mapped)
        latest = [mapped[log.file].array[-MOST_REMEMBERED:] for log in columns]
        waiting = np.setdiff1d(latest[-1], latest[0])
        with reading_saved_frames():
            if isinstance(frames, PackedFrames):
                self._numbering = FrameNumbering(self._log.level, frames.codec)
                cells = frames.cells(waiting)
            else:
                cells = list(frames.read(waiting)[0])
        for number, cell in zip(waiting.tolist(), cells, strict=True):
            self._numbering.remember(cell.tobytes(), number)

    def append(self, fields: Sequence[Array]) -> Array:
        dtype = named_dtype(self._log.dtype)  # The fields may have the other byte order.
        return self._numbering.number([np.asarray(field, dtype) for field in fields], self._store)

    def _store(self, cells: list[bytes]) -> range:
        content, first = b"".join(cells), (self._ends or self._data).log.rows
        if self._ends is None:
            frames = np.frombuffer(content, named_dtype(self._log.dtype))
            self._data.append(frames.reshape(len(cells), *self._log.shape))
        else:
            sizes = np.cumsum([len(cell) for cell in cells], dtype=np.int64)
            self._ends.append(self._data.log.rows + sizes)
            self._data.append(np.frombuffer(content, np.uint8))
        return range(first, first + len(cells))


# No UTF-8 text holds these bytes, so a column of strings needs no tags.
_JSON, _PICKLE = b"\xff", b"\xfe"


def encode_cell(value: Any) -> bytes:
    """Raises `NotPlainError` for a value that needs `pickle_cell`."""
    if type(value) in (str, np.str_):
        return str(value).encode(errors="surrogatepass")
    return _JSON + values.to_text(value).encode()


def pickle_cell(value: Any) -> bytes:
    return _PICKLE + pickle.dumps(value)


class ObjectColumn:
    """Reads like an array of objects, and decodes only the cells that are asked for.

    Without `allow_pickle`, a pickled cell reads as None.

    Args:
        pickled: Whether the manifest says that it has such cells. If not, one is damage.
    """

    dtype = np.dtype(object)

    def __init__(
        self,
        path: Path,
        content: Array,
        ends: Array,
        rows: range,
        *,
        pickled: bool,
        allow_pickle: bool,
    ) -> None:
        self._content, self._ends, self._rows = content, ends.reshape(-1), rows
        self._path, self._pickled, self._allow_pickle = path, pickled, allow_pickle
        self.shape = (len(rows), *ends.shape[1:])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Array | slice) -> Array:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        width = int(np.prod(self.shape[1:]))
        cells = ((index[..., None] + self._rows.start) * width + np.arange(width)).ravel()
        decoded = np.fromiter(map(self._decode, cells.tolist()), object, len(cells))
        return decoded.reshape(*index.shape, *self.shape[1:])

    def take(self, index: Array, axis: int = 0) -> Array:
        return self[index]

    def _decode(self, cell: int) -> Any:
        start, stop = self._ends.item(cell - 1) if cell else 0, self._ends.item(cell)
        if not 0 <= start <= stop <= len(self._content):
            raise self._damaged("it lies outside the file")
        raw = self._content[start:stop].tobytes()
        if self._pickled and raw.startswith(_PICKLE):
            return pickle.loads(raw[1:]) if self._allow_pickle else None
        try:
            if raw.startswith(_JSON):
                return values.from_text(raw[1:].decode())
            return raw.decode(errors="surrogatepass")
        except DECODING_ERRORS as error:
            raise self._damaged(one_line(error)) from error

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self._path} is damaged: a cell cannot be read ({cause}). Restore it from a copy."
        )


class NewerFormatError(InputError):
    """The folder was written by a later release."""


@dataclass(frozen=True)
class SavedColumn:
    key: Key
    data: ArrayFile
    ends: ArrayFile | None = None
    """For a column of objects: where each cell ends in `data`, which then holds bytes."""
    pickled: bool = False
    frames: FrameFiles | None = None
    """What `data` has the numbers of. A field and its successor share them."""

    @property
    def logs(self) -> list[ArrayFile]:
        return [self.data, *([self.ends] if self.ends else self.frames.logs if self.frames else [])]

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
    layout = {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()}
    stems = {key: f"g{generation}-c{number}" for number, key in enumerate(steps)}
    first_of = {key: keys[0] for keys in framing.groups(layout) for key in keys}
    columns = []
    for key, (dtype, shape) in layout.items():
        file = f"{stems[key]}.npy"
        if dtype.hasobject:
            ends = ArrayFile(f"{stems[key]}-ends.npy", "int64", shape)
            columns.append(SavedColumn(key, ArrayFile(file, "uint8", ()), ends))
        elif key in first_of:
            frames = FrameFiles.new(stems[first_of[key]], dtype_name(dtype), shape, framing.level)
            columns.append(SavedColumn(key, ArrayFile(file, "int64", ()), frames=frames))
        else:
            columns.append(SavedColumn(key, ArrayFile(file, dtype_name(dtype), shape)))
    return columns


class ColumnAppender:
    """Adds rows to all columns alike."""

    def __init__(
        self,
        folder: Path,
        columns: list[SavedColumn],
        *,
        create: bool,
        allow_pickle: bool,
    ) -> None:
        self._folder, self._allow_pickle = folder, allow_pickle
        self._columns = {column.key: column for column in columns}
        self._pickled = {column.key for column in columns if column.pickled}
        self._files: dict[str, ArrayFileAppender] = {}
        for log in dict.fromkeys(log for column in columns for log in column.logs):
            self._files[log.file] = ArrayFileAppender(folder, log, create=create)
        self._frames: dict[tuple[Key, ...], FrameAppender] = {}
        for frames in dict.fromkeys(column.frames for column in columns if column.frames):
            # A successor's key is the longer, and comes last.
            users = sorted((c for c in columns if c.frames == frames), key=lambda c: len(c.key))
            appender = self._frames[tuple(c.key for c in users)] = FrameAppender(
                frames, self._files
            )
            if users[0].data.rows:
                appender.resume(folder, [column.data for column in users])

    def append(self, steps: Steps) -> None:
        self._check(steps)
        for keys, frames in self._frames.items():
            steps = steps | dict(zip(keys, frames.append([steps[k] for k in keys]), strict=True))
        for key, column in self._columns.items():
            data = self._files[column.data.file]
            if column.ends is None:
                data.append(steps[key])
                continue
            cells = [self._encode(key, value) for value in steps[key].ravel()]
            ends = data.log.rows + np.cumsum([len(cell) for cell in cells], dtype=np.int64)
            self._files[column.ends.file].append(ends.reshape(steps[key].shape))
            data.append(np.frombuffer(b"".join(cells), np.uint8))

    def sync(self) -> list[SavedColumn]:
        """Make the rows durable, and describe the columns as they now stand."""
        for file in self._files.values():
            file.sync()
        logs = {name: file.log for name, file in self._files.items()}
        return [
            SavedColumn(
                key,
                logs[old.data.file],
                old.ends and logs[old.ends.file],
                key in self._pickled,
                old.frames and old.frames.updated(logs),
            )
            for key, old in self._columns.items()
        ]

    def _check(self, steps: Steps) -> None:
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
        try:
            return encode_cell(value)
        except NotPlainError as error:
            if not self._allow_pickle:
                raise InputError(
                    f"'{dotted(key) or 'item'}' holds {error}, which only pickle can save. "
                    "Pass allow_pickle=True to save it, and again to load it."
                ) from error
            self._pickled.add(key)
            return pickle_cell(value)

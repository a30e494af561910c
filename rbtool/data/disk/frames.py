"""The files of frames that a saved buffer's columns of numbers refer to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rbtool.data.disk.logs import Log, LogAppender, MappedLog
from rbtool.data.expecting import MalformedError, expect, whole
from rbtool.data.frames.numbering import MOST_REMEMBERED, Numbering
from rbtool.data.frames.reading import ArrayFrames, Frames, PackedFrames, reading_saved_frames
from rbtool.data.limits import MOST_ROW_BYTES
from rbtool.data.steps import Array
from rbtool.data.values import named_dtype


@dataclass(frozen=True)
class FrameLog:
    dtype: str
    shape: tuple[int, ...]
    data: Log
    ends: Log | None = None
    """For compressed frames: where each ends in `data`, which then holds bytes."""
    level: int | None = None
    """The level of zstd that frames are added with."""

    @classmethod
    def new(cls, stem: str, dtype: str, shape: tuple[int, ...], level: int | None) -> Self:
        if level is None:
            return cls(dtype, shape, Log(f"{stem}-frames.npy", dtype, shape))
        ends = Log(f"{stem}-frames-ends.npy", "int64", ())
        return cls(dtype, shape, Log(f"{stem}-frames.npy", "uint8", ()), ends, level)

    @classmethod
    def from_json(cls, entry: dict[str, Any], is_compressed: bool) -> Self:
        data = Log.from_json(entry["data"])
        if not is_compressed:
            return cls(data.dtype, data.shape, data)
        form = {name: entry[name] for name in ("dtype", "shape")}
        frame = Log.from_json({"file": data.file, "rows": 1, "crc32": [], **form})
        if not 0 < frame.row_bytes <= MOST_ROW_BYTES:
            raise MalformedError(f"the frames in {data.file} have {frame.row_bytes:,} bytes each")
        expect(entry["level"], whole(1, 22), "the level of zstd")
        ends = Log.from_json(entry["ends"])
        if (data.dtype, data.shape, ends.dtype, ends.shape) != ("uint8", (), "int64", ()):
            raise MalformedError(f"the entry for {data.file} is invalid")
        return cls(frame.dtype, frame.shape, data, ends, entry["level"])

    @property
    def logs(self) -> list[Log]:
        return [self.data, self.ends] if self.ends else [self.data]

    def updated(self, logs: Mapping[str, Log]) -> Self:
        return replace(self, data=logs[self.data.file], ends=self.ends and logs[self.ends.file])

    def open(self, mapped: Mapping[str, MappedLog]) -> Frames:
        data = mapped[self.data.file].array
        if self.ends is None:
            return ArrayFrames(data)
        return PackedFrames(named_dtype(self.dtype), self.shape, data, mapped[self.ends.file].array)


class FrameAppender:
    """Adds the frames that a log lacks, and gives the numbers of all."""

    def __init__(self, log: FrameLog, files: Mapping[str, LogAppender]) -> None:
        self._log, self._data = log, files[log.data.file]
        self._ends = files[log.ends.file] if log.ends else None
        self._numbering = Numbering(log.level)

    def resume(self, folder: Path, columns: Sequence[Log]) -> None:
        """Take up the successors that the saved rows end with, since new rows begin with them."""
        mapped = {log.file: MappedLog(folder, log) for log in (*self._log.logs, *columns)}
        frames = self._log.open(mapped)
        latest = [mapped[log.file].array[-MOST_REMEMBERED:] for log in columns]
        waiting = np.setdiff1d(latest[-1], latest[0])
        with reading_saved_frames():
            if isinstance(frames, PackedFrames):
                self._numbering = Numbering(self._log.level, frames.codec)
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

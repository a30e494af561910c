"""Appending chunks of steps to the column files of one generation."""

from pathlib import Path

import numpy as np

from rbtool.data.disk.frames import FrameAppender, FrameLog
from rbtool.data.disk.logs import Log, LogAppender
from rbtool.data.disk.manifest import Column
from rbtool.data.disk.objects import encode_cell, pickle_cell
from rbtool.data.frames.framing import Framing
from rbtool.data.steps import Key, Steps, count_rows, dotted
from rbtool.data.values import NotPlainError, dtype_name
from rbtool.errors import InputError


def new_columns(generation: int, steps: Steps, framing: Framing) -> list[Column]:
    layout = {key: (rows.dtype, rows.shape[1:]) for key, rows in steps.items()}
    stems = {key: f"g{generation}-c{number}" for number, key in enumerate(steps)}
    first_of = {key: keys[0] for keys in framing.groups(layout) for key in keys}
    columns = []
    for key, (dtype, shape) in layout.items():
        file = f"{stems[key]}.npy"
        if dtype.hasobject:
            ends = Log(f"{stems[key]}-ends.npy", "int64", shape)
            columns.append(Column(key, Log(file, "uint8", ()), ends))
        elif key in first_of:
            frames = FrameLog.new(stems[first_of[key]], dtype_name(dtype), shape, framing.level)
            columns.append(Column(key, Log(file, "int64", ()), frames=frames))
        else:
            columns.append(Column(key, Log(file, dtype_name(dtype), shape)))
    return columns


class ColumnAppender:
    """Adds rows to all columns alike."""

    def __init__(
        self,
        folder: Path,
        columns: list[Column],
        *,
        create: bool,
        allow_pickle: bool,
    ) -> None:
        self._folder, self._allow_pickle = folder, allow_pickle
        self._columns = {column.key: column for column in columns}
        self._pickled = {column.key for column in columns if column.pickled}
        self._files: dict[str, LogAppender] = {}
        for log in dict.fromkeys(log for column in columns for log in column.logs):
            self._files[log.file] = LogAppender(folder, log, create=create)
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

    def sync(self) -> list[Column]:
        """Make the rows durable, and describe the columns as they now stand."""
        for file in self._files.values():
            file.sync()
        logs = {name: file.log for name, file in self._files.items()}
        return [
            Column(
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

"""Append-only `.npy` files with a checksum for each block."""

import errno
import math
import mmap
import os
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from typing_extensions import TypedDict

from rbtool.data.damage import MalformedError, SavedCountOrZero, SavedShape, expect
from rbtool.data.files import require_inside, sync_file
from rbtool.data.limits import MOST_ROW_BYTES
from rbtool.data.steps import Array
from rbtool.data.values import dtype_name, named_dtype
from rbtool.errors import InputError

BLOCK_BYTES = 16 << 20
FILE_NAME = re.compile(r"g(\d+)-(c\d+(-frames)?(-ends)?|s\d+-\d+)\.npy", re.ASCII)
_MAGIC = b"\x93NUMPY\x01\x00"
_MOST_ROWS = 2**63
_MOST_VALUES = 2**56


class _FileEntry(TypedDict):
    file: str
    dtype: str
    shape: SavedShape
    rows: SavedCountOrZero
    crc32: list[int]


@dataclass(frozen=True)
class ArrayFile:
    """The committed part of one file. Bytes past it are left over from a failed commit."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    """The shape of one row."""
    rows: int = 0
    crc32: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        expect(entry, _FileEntry, "a file's entry")
        log = cls(
            entry["file"], entry["dtype"], tuple(entry["shape"]), entry["rows"], (*entry["crc32"],)
        )
        if not FILE_NAME.fullmatch(log.file):
            raise MalformedError(f"{log.file!r} is not the name of a column file")
        dtype = named_dtype(log.dtype)
        if dtype.hasobject or dtype_name(dtype) != log.dtype:
            raise MalformedError(f"{log.file} has the unsupported dtype {log.dtype!r}")
        # The file's size bounds any shape but one that has a 0 in it, or no rows.
        row_values = math.prod(filter(None, log.shape))
        if log.rows * row_values > _MOST_VALUES:
            raise MalformedError(f"{log.file} has more values than any file holds")
        if log.end == log.offset and row_values > MOST_ROW_BYTES:
            raise MalformedError(f"{log.file} is empty, and has rows of shape {list(log.shape)}")
        return log

    @property
    def row_bytes(self) -> int:
        return named_dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def offset(self) -> int:
        """The header's size, with room for any row count so that the data never moves."""
        return -(-(len(_MAGIC) + 3 + len(self._describe(_MOST_ROWS))) // 64) * 64

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes

    def header(self) -> bytes:
        text = self._describe(self.rows).ljust(self.offset - len(_MAGIC) - 3) + "\n"
        return _MAGIC + len(text).to_bytes(2, "little") + text.encode()

    def _describe(self, rows: int) -> str:
        descr = "<u2" if self.dtype == "bfloat16" else np.dtype(self.dtype).str
        return repr({"descr": descr, "fortran_order": False, "shape": (rows, *self.shape)})


class MappedArrayFile:
    """A log opened read-only, in constant time and memory."""

    def __init__(self, folder: Path, log: ArrayFile) -> None:
        self.log, self.path = log, require_inside(folder, folder / log.file)
        if not self.path.is_file():  # Opening a pipe would wait for ever.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path))
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size < log.end:
                raise InputError(
                    f"{self.path} is damaged: it has {size:,} bytes of the {log.end:,} that were "
                    "saved. Restore it from a copy."
                )
            self._map = mmap.mmap(file.fileno(), log.end, access=mmap.ACCESS_READ)
        self.array: Array = np.ndarray(
            (log.rows, *log.shape), named_dtype(log.dtype), self._map, log.offset
        )

    def damage(self) -> str | None:
        log, content = self.log, memoryview(self._map)
        header = bytes(content[: log.offset])
        # Headers are updated after the commit, so any row count in them is acceptable.
        count = re.search(rb"'shape': \((\d+),", header)
        if count is None or header != replace(log, rows=int(count[1])).header():
            return f"{self.path} is damaged: its header has changed. Restore it from a copy."
        for block, start in enumerate(range(log.offset, log.end, BLOCK_BYTES)):
            if (zlib.crc32(content[start : start + BLOCK_BYTES]),) != log.crc32[block : block + 1]:
                return (
                    f"{self.path} is damaged: the block at byte {start:,} fails its checksum. "
                    "Restore it from a copy."
                )
        return None


class ArrayFileAppender:
    """Adds rows after the committed part of a log.

    The file is open only during a call, since a buffer may have more fields than a process may
    have open files.
    """

    def __init__(self, folder: Path, log: ArrayFile, *, create: bool) -> None:
        self.log, self._path = log, folder / log.file
        if not create:
            MappedArrayFile(folder, log)  # Refuses a shortened file, which appending would hide.
        else:
            self._path.unlink(missing_ok=True)
            with self._path.open("xb") as file:
                file.write(log.header())

    def append(self, rows: Array) -> None:
        log = self.log
        content = np.ascontiguousarray(rows, named_dtype(log.dtype)).reshape(-1).view(np.uint8)
        with self._path.open("r+b") as file:
            file.seek(log.end)
            file.write(content.data)
        checksums, used = list(log.crc32), log.rows * log.row_bytes % BLOCK_BYTES
        while len(content):
            part, content = content[: BLOCK_BYTES - used], content[BLOCK_BYTES - used :]
            checksums.append(zlib.crc32(part.data, checksums.pop() if used else 0))
            used = 0
        self.log = replace(log, rows=log.rows + len(rows), crc32=tuple(checksums))

    def sync(self) -> None:
        sync_file(self._path)


def was_never_committed(path: Path) -> bool:
    """Whether this is a column file whose header, which follows each commit, still says 0 rows."""
    if not (FILE_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or b"'shape': (0," in start


def settle(folder: Path, log: ArrayFile) -> None:
    """Make a file's header and length agree with what was committed."""
    path = folder / log.file
    if path.is_symlink() or not path.is_file():  # What it leads to is not this save's.
        return
    with path.open("r+b") as file:
        if file.read(log.offset) != log.header():
            file.seek(0)
            file.write(log.header())
        if file.seek(0, os.SEEK_END) > log.end:
            file.truncate(log.end)

"""The files of a saved buffer: append-only `.npy` files, with a checksum for each block.

An `ArrayFile` is what the manifest says of one file. `MappedArrayFile` reads the file, and
`ArrayFileAppender` adds to it. A file's header is brought up to date only after a commit, so the
manifest's row count is the one that holds.
"""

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

from rbtool.data.damage import MalformedError, SavedCountOrZero, SavedShape, damaged, expect
from rbtool.data.files import require_inside, sync_file
from rbtool.data.limits import MOST_ROW_BYTES
from rbtool.data.steps import Array
from rbtool.data.values import dtype_name, named_dtype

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
        """Return the file that a manifest's entry describes, or raise `MalformedError`."""
        expect(entry, _FileEntry, "a file's entry")
        shape, checksums = tuple(entry["shape"]), tuple(entry["crc32"])
        saved = cls(entry["file"], entry["dtype"], shape, entry["rows"], checksums)
        if not FILE_NAME.fullmatch(saved.file):
            raise MalformedError(f"{saved.file!r} is not the name of a column file")
        dtype = named_dtype(saved.dtype)
        if dtype.hasobject or dtype_name(dtype) != saved.dtype:
            raise MalformedError(f"{saved.file} has the unsupported dtype {saved.dtype!r}")
        # The file's size bounds the shape, unless that has a 0 in it or there are no rows.
        row_values = math.prod(filter(None, saved.shape))
        if saved.rows * row_values > _MOST_VALUES:
            raise MalformedError(f"{saved.file} has more values than any file holds")
        if saved.end == saved.offset and row_values > MOST_ROW_BYTES:
            raise MalformedError(
                f"{saved.file} is empty, and has rows of shape {list(saved.shape)}"
            )
        return saved

    @property
    def row_bytes(self) -> int:
        return named_dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def offset(self) -> int:
        """Where the data starts. The header has room for any row count, so that never moves."""
        longest = len(_MAGIC) + 3 + len(self._describe(_MOST_ROWS))  # With a length and a newline.
        return math.ceil(longest / 64) * 64

    @property
    def end(self) -> int:
        """Where the committed data ends."""
        return self.offset + self.rows * self.row_bytes

    def header(self) -> bytes:
        text = self._describe(self.rows).ljust(self.offset - len(_MAGIC) - 3) + "\n"
        return _MAGIC + len(text).to_bytes(2, "little") + text.encode()

    def _describe(self, rows: int) -> str:
        descr = "<u2" if self.dtype == "bfloat16" else np.dtype(self.dtype).str
        return repr({"descr": descr, "fortran_order": False, "shape": (rows, *self.shape)})


class MappedArrayFile:
    """The committed part of a file, opened read-only in constant time and memory."""

    def __init__(self, folder: Path, saved: ArrayFile) -> None:
        self.saved, self.path = saved, require_inside(folder, folder / saved.file)
        if not self.path.is_file():  # Opening a pipe would wait for ever.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self.path))
        with self.path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size < saved.end:
                cause = f"it has {size:,} bytes of the {saved.end:,} that were saved"
                raise damaged(self.path, cause)
            self._map = mmap.mmap(file.fileno(), saved.end, access=mmap.ACCESS_READ)
        self.array: Array = np.ndarray(
            (saved.rows, *saved.shape), named_dtype(saved.dtype), self._map, saved.offset
        )

    def verify(self) -> None:
        """Read the whole file, and raise an `InputError` if it has changed since it was saved."""
        saved, content = self.saved, memoryview(self._map)
        header = bytes(content[: saved.offset])
        # Headers are updated after the commit, so any row count in them is acceptable.
        count = re.search(rb"'shape': \((\d+),", header)
        if count is None or header != replace(saved, rows=int(count[1])).header():
            raise damaged(self.path, "its header has changed")
        for block, start in enumerate(range(saved.offset, saved.end, BLOCK_BYTES)):
            checksum = zlib.crc32(content[start : start + BLOCK_BYTES])
            if block >= len(saved.crc32) or checksum != saved.crc32[block]:
                raise damaged(self.path, f"the block at byte {start:,} fails its checksum")


class ArrayFileAppender:
    """Adds rows after the committed part of a file. `saved` describes it with those rows.

    The file is open only during a call, since a buffer may have more fields than a process may
    have open files.
    """

    def __init__(self, folder: Path, saved: ArrayFile, *, create: bool) -> None:
        self.saved, self._path = saved, folder / saved.file
        if create:
            self._path.unlink(missing_ok=True)
            with self._path.open("xb") as file:
                file.write(saved.header())
        else:
            MappedArrayFile(folder, saved)  # This refuses a short file, which appending would hide.

    def append(self, rows: Array) -> None:
        saved = self.saved
        content = np.ascontiguousarray(rows, named_dtype(saved.dtype)).reshape(-1).view(np.uint8)
        with self._path.open("r+b") as file:
            file.seek(saved.end)
            file.write(content.data)
        checksums, used = list(saved.crc32), saved.rows * saved.row_bytes % BLOCK_BYTES
        while len(content):
            part, content = content[: BLOCK_BYTES - used], content[BLOCK_BYTES - used :]
            checksums.append(zlib.crc32(part.data, checksums.pop() if used else 0))
            used = 0
        self.saved = replace(saved, rows=saved.rows + len(rows), crc32=tuple(checksums))

    def sync(self) -> None:
        sync_file(self._path)


def was_never_committed(path: Path) -> bool:
    """Return whether this is a column file whose header, which follows commits, says 0 rows."""
    if not (FILE_NAME.fullmatch(path.name) and path.is_file()):
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or b"'shape': (0," in start


def settle(folder: Path, saved: ArrayFile) -> None:
    """Make a file's header and length agree with what was committed."""
    path = folder / saved.file
    if path.is_symlink() or not path.is_file():  # What it leads to is not this save's.
        return
    with path.open("r+b") as file:
        if file.read(saved.offset) != saved.header():
            file.seek(0)
            file.write(saved.header())
        if file.seek(0, os.SEEK_END) > saved.end:
            file.truncate(saved.end)

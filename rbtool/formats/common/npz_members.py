"""The arrays of an npz file, read a few rows at a time and never unpickled."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from rbtool.data import limits
from rbtool.data.limits import require_memory
from rbtool.data.steps import Array
from rbtool.errors import InputError, one_line
from rbtool.formats.common.files import damaged

_DIRECTORY_ENTRY = b"PK\x01\x02"


class Member:
    """An array whose rows are read in order."""

    def __init__(self, source: Path, name: str, stream: IO[bytes], size: int) -> None:
        self.name, self._stream = name, stream
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(stream)
        self.is_numeric = bool(self.shape) and self.dtype.kind in "biuf"
        self.row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        if self.is_numeric:
            limits.require_size(source, name, self.shape, self.dtype.itemsize)
            needed, stored = len(self) * self.row_bytes, size - stream.tell()
            if needed > stored:
                raise damaged(source, f"'{name}' declares {needed:,} bytes and holds {stored:,}")
        self._unpacked: Array | None = None
        self._position, self._last_row = 0, b""

    def __len__(self) -> int:
        return self.shape[0]

    def rows(self, start: int, stop: int) -> Array:
        """`start` is where the last read stopped, or one row before."""
        stop = min(stop, len(self))
        if self._by_column:
            rows = self._unpack()[start:stop]
        else:
            content = self._last_row if start < self._position else b""
            content += self._stream.read((stop - self._position) * self.row_bytes)
            self._position, self._last_row = stop, content[len(content) - self.row_bytes :]
            rows = np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])
        return np.array(rows, self.dtype.newbyteorder("="), order="C")

    def whole(self) -> Array:
        require_memory(len(self) * self.row_bytes, f"Check the size of '{self.name}'.")
        return self.rows(0, len(self))

    def _unpack(self) -> Array:
        """Fortran order spreads each row over the whole member, so it goes to a scratch file."""
        if self._unpacked is None:
            with tempfile.TemporaryFile() as scratch:
                shutil.copyfileobj(self._stream, scratch)
                scratch.flush()
                self._unpacked = np.memmap(scratch, self.dtype, "r", shape=self.shape, order="F")
        return self._unpacked


def member_names(path: Path) -> set[str]:
    with open_archive(path) as archive:
        return set(_entries(archive))


@contextmanager
def open_members(path: Path) -> Iterator[dict[str, Member]]:
    with open_archive(path) as archive, ExitStack() as streams:
        entries = _entries(archive)
        limits.require_field_count(path, len(entries))
        yield {
            name: Member(path, name, streams.enter_context(archive.open(entry)), entry.file_size)
            for name, entry in entries.items()
        }


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    entries = archive.infolist()
    return {entry.filename[:-4]: entry for entry in entries if entry.filename.endswith(".npy")}


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_whole_directory(archive)
            yield archive
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        TokenError,
        ValueError,
    ) as error:
        raise damaged(path, one_line(error)) from error


def _require_whole_directory(archive: zipfile.ZipFile) -> None:
    """No checksum covers it, and one changed byte there can hide arrays."""
    for entry in archive.infolist():
        if _DIRECTORY_ENTRY in entry.comment + entry.extra:
            raise zipfile.BadZipFile("an entry of its directory runs into the next")
        if not entry.filename.endswith(".npy"):
            archive.open(entry).close()  # That compares the name with the member's own.

"""Reading the arrays of an npz file a few rows at a time, without unpickling anything."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from rbtool.data import limits
from rbtool.data.limits import require_memory
from rbtool.data.steps import Array
from rbtool.errors import InputError, one_line
from rbtool.formats.columns import Content
from rbtool.formats.files import damaged, first_bytes

_DIRECTORY_ENTRY = b"PK\x01\x02"
_READING_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError, ValueError)


def is_npz(path: Path) -> bool:
    """Tell whether a file is a zip archive, as every npz file is."""
    return first_bytes(path, 4) == b"PK\x03\x04"


class NpzArray:
    """A `StoredColumn` in an open npz file. An array of objects is a pickle, and stays unread."""

    def __init__(self, source: Path, name: str, stream: IO[bytes], size: int) -> None:
        self.source, self.name, self._stream = source, name, stream
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(stream)
        self.content: Content = "numbers" if self.dtype.kind in "biuf" else "other"
        self._start = stream.tell()
        self._row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        self._next_row, self._last_row = 0, b""

        limits.require_size(source, name, self.shape, self.dtype.itemsize)
        needed, stored = self.dtype.itemsize * math.prod(self.shape), size - self._start
        if needed > stored and not self.dtype.hasobject:
            raise damaged(source, f"'{name}' declares {needed:,} bytes and holds {stored:,}")

    def read(self, start: int, stop: int) -> Array:
        """Return some rows. It is fast to start where the last read stopped, or one row before."""
        self._refuse_pickle()
        stop = min(stop, self.shape[0])
        if self._is_fortran:
            rows = self._unpacked[start:stop]
        else:
            content = self._content(start, stop)
            rows = np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])
        return np.array(rows, self.dtype.newbyteorder("="), order="C")

    def whole(self) -> Array:
        """Return the whole array, which may be a single value."""
        self._refuse_pickle()
        size = self.dtype.itemsize * math.prod(self.shape)
        require_memory(3 * size, f"Check the size of '{self.name}', or save several smaller files.")
        if self.shape:
            return self.read(0, self.shape[0])
        return np.frombuffer(self._content(0, 1), self.dtype).reshape(())

    def _refuse_pickle(self) -> None:
        if self.dtype.hasobject:
            raise InputError(
                f"'{self.name}' in {self.source} is pickled, and npz files are never unpickled. "
                "Save it as one array of numbers or text."
            )

    def _content(self, start: int, stop: int) -> bytes:
        # Seeking backwards decompresses the array from its start, so the last row is remembered.
        content = b""
        if self._last_row and start == self._next_row - 1 and stop > start:
            content, start = self._last_row, self._next_row
        elif start != self._next_row:
            self._stream.seek(self._start + start * self._row_bytes)
        content += self._stream.read((stop - start) * self._row_bytes)
        self._next_row, self._last_row = stop, content[len(content) - self._row_bytes :]
        return content

    @cached_property
    def _unpacked(self) -> Array:
        """The array in a scratch file, since Fortran order spreads each row over all of it."""
        with tempfile.TemporaryFile() as scratch:
            shutil.copyfileobj(self._stream, scratch)
            scratch.flush()
            return np.memmap(scratch, self.dtype, "r", shape=self.shape, order="F")


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, NpzArray]]:
    """Open an npz file's arrays by name. Damage that shows while it is open is an `InputError`."""
    with _open_archive(path) as archive, ExitStack() as streams:
        entries = _entries(archive)
        limits.require_field_count(path, len(entries))
        yield {
            name: NpzArray(path, name, streams.enter_context(archive.open(entry)), entry.file_size)
            for name, entry in entries.items()
        }


def npz_names(path: Path) -> set[str]:
    """Return the names of an npz file's arrays, without reading any of them."""
    with _open_archive(path) as archive:
        return set(_entries(archive))


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    arrays = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    return {entry.filename.removesuffix(".npy"): entry for entry in arrays}


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_whole_directory(archive)
            yield archive
    except InputError:
        raise
    except _READING_ERRORS as error:
        raise damaged(path, one_line(error)) from error


def _require_whole_directory(archive: zipfile.ZipFile) -> None:
    """Check the archive's directory, which has no checksum. One changed byte can hide arrays."""
    for entry in archive.infolist():
        if _DIRECTORY_ENTRY in entry.comment + entry.extra:
            raise zipfile.BadZipFile("an entry of its directory runs into the next")
        if not entry.filename.endswith(".npy"):
            archive.open(entry).close()  # That compares the name with the member's own.

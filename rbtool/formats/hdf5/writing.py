"""Creating HDF5 files of many small arrays, through h5py's low-level API for its speed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.steps import Array, Key
from rbtool.formats.hdf5.opening import limit_metadata_cache


@contextmanager
def create_hdf5(path: Path) -> Iterator["NewGroup"]:
    import h5py

    # Tracking the order indexes the root's links in a tree, not in one growing block.
    with _Disk(path) as disk, h5py.File(disk, "w", track_order=True) as file:
        limit_metadata_cache(file)
        yield NewGroup(h5py.h5g.open(file.id, b"/"), disk)
    disk.raise_failure()


class _Disk(io.FileIO):
    """A file whose writes never fail in HDF5's sight, since a full disk crashes that library.

    From the first failure on, writes are kept in memory until the file can be closed.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def write(self, data: Any) -> int:
        rest = view = memoryview(data)
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error.with_traceback(None)
        if rest:
            self._unwritten.append((self.tell(), bytes(rest)))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer), self.tell()
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(view), offset + len(data))
            if low < high:
                view[low - start : high - start] = data[low - offset : high - offset]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0


def is_storable(path: Key) -> bool:
    """Whether HDF5 can give arrays and groups these names."""
    return all(name not in ("", ".") and "/" not in name and "\0" not in name for name in path)


class NewGroup:
    def __init__(self, handle: Any, disk: _Disk) -> None:
        self._handle, self._disk = handle, disk
        self._groups: dict[str, NewGroup] = {}
        self._unfilled: dict[Key, Any] = {}

    def new_group(self, name: str) -> "NewGroup":
        import h5py

        return NewGroup(h5py.h5g.create(self._handle, name.encode()), self._disk)

    def write(self, path: Key, rows: Array, start: int = 0, length: int | None = None) -> None:
        """Part of an array of `length` rows, by default all. Parts must come in order."""
        import h5py

        self._disk.raise_failure()
        rows = np.asarray(rows, h5py.string_dtype() if rows.dtype.hasobject else None, order="C")
        shape = rows.shape if length is None else (length, *rows.shape[1:])
        stored_type, memory_type = _types(rows.dtype)
        array = self._unfilled.pop(path, None)
        if array is None:
            parent, name = self._parent(path)._handle, path[-1].encode()
            array = h5py.h5d.create(parent, name, stored_type, _space(shape), _creation())
        if rows.shape == shape:
            array.write(h5py.h5s.ALL, h5py.h5s.ALL, rows, memory_type)
            return
        space = array.get_space()
        space.select_hyperslab((start,) + (0,) * (rows.ndim - 1), rows.shape)
        array.write(_space(rows.shape), space, rows, memory_type)
        if start + len(rows) < shape[0]:
            self._unfilled[path] = array

    def set_count(self, name: str, count: int) -> None:
        import h5py

        kind = h5py.h5t.NATIVE_INT64
        attribute = h5py.h5a.create(self._handle, name.encode(), kind, _space(()))
        attribute.write(np.array(count, np.int64), kind)

    def _parent(self, path: Key) -> "NewGroup":
        group = self
        for name in path[:-1]:
            if name not in group._groups:
                group._groups[name] = group.new_group(name)
            group = group._groups[name]
        return group


@cache
def _types(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """In the file, and in memory."""
    import h5py

    return h5py.h5t.py_create(dtype, logical=True), h5py.h5t.py_create(dtype)


@lru_cache(maxsize=1024)
def _space(shape: tuple[int, ...]) -> Any:
    import h5py

    return h5py.h5s.create_simple(shape)


@cache
def _creation() -> Any:
    """Without timestamps, the same steps always give the same file."""
    import h5py

    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    return properties

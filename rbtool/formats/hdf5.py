"""Reading and writing HDF5 files. Reading follows no link that could lead out of the file.

Datasets hold several small arrays for each episode, and h5py's high-level objects cost more than
reading or writing one of those, so this uses its low-level API. h5py is slow to import, and is
imported only once a file needs it.
"""

import io
import re
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError, one_line
from rbtool.formats.columns import Content, StoredColumn, StoredColumns
from rbtool.formats.files import first_bytes

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HARD_LINK = 0
_METADATA_CACHE_BYTES = 1 << 20


def is_hdf5(path: Path) -> bool:
    return first_bytes(path, len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def open_hdf5(path: Path) -> Iterator["Hdf5Group"]:
    """Open a file's root group. Damage that shows while it is open is an `InputError`."""
    import h5py

    try:
        with h5py.File(path, "r", locking="best-effort") as file:
            _limit_metadata_cache(file)
            yield Hdf5Group(path, "", h5py.h5g.open(file.id, b"/"))
    except (InputError, PermissionError):
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is a damaged HDF5 file: {one_line(error)}. Copy or download it again."
        ) from error


class Hdf5Group:
    def __init__(self, source: Path, name: str, handle: Any) -> None:
        self.source, self.name, self._handle = source, name, handle

    def __str__(self) -> str:
        return f"'{self.name}' in {self.source}" if self.name else str(self.source)

    def __contains__(self, name: str) -> bool:
        return bool(self._handle.links.exists(name.encode()))

    def numbered(self, prefix: str) -> list[tuple[int, str]]:
        """Return the number and name of each member that is the prefix and a number, in order."""
        pattern = re.compile(re.escape(prefix) + "([0-9]{1,18})")
        matches = (pattern.fullmatch(name) for name in self._links())
        return sorted((int(match[1]), match[0]) for match in matches if match)

    def has_group(self, name: str) -> bool:
        return isinstance(self._member(name), Hdf5Group)

    def group(self, name: str) -> "Hdf5Group":
        if not isinstance(member := self._member(name), Hdf5Group):
            raise InputError(f"{self} has no '{name}' group. Export the dataset again.")
        return member

    def array(self, name: str) -> "Hdf5Array":
        if not isinstance(member := self._member(name), Hdf5Array):
            raise InputError(f"{self} has no '{name}' array. Export the dataset again.")
        return member

    def arrays(self, skipping: Container[str] = ()) -> StoredColumns:
        """Return every array below this group by its path, except under the skipped members."""
        found: StoredColumns = {}
        waiting: deque[tuple[Key, Hdf5Group]] = deque([((), self)])
        seen = 0
        while waiting:
            path, group = waiting.popleft()
            links = group._links()
            # A cycle of groups meets one of these limits.
            limits.require_depth(self.source, len(path))
            limits.require_field_count(self.source, seen := seen + len(links))
            for name, link_type in links.items():
                if not path and name in skipping:
                    continue
                member = group._open(name, link_type)
                if isinstance(member, Hdf5Group):
                    waiting.append(((*path, name), member))
                elif member is not None:
                    found[*path, name] = member
        return found

    def attributes(self) -> dict[str, Any]:
        import h5py

        return {name: _to_python(value) for name, value in h5py.Group(self._handle).attrs.items()}

    def count_attribute(self, name: str) -> int | None:
        """Return an attribute that is one whole number, and None for any other or none."""
        import h5py

        try:
            attribute = h5py.h5a.open(self._handle, name.encode())
        except KeyError:
            return None
        # Each value takes at least a byte, so this has room however many there are.
        values = np.full(attribute.get_storage_size() + 1, -1, np.int64)
        try:
            attribute.read(values, h5py.h5t.NATIVE_INT64)
        except (OSError, TypeError):
            return None
        return int(values[0]) if values[0] >= 0 and values[1] == -1 else None

    def _links(self) -> dict[str, int]:
        """Return the type of the link to each member."""
        links: dict[str, int] = {}

        def add(name: bytes, link: Any) -> None:
            links[name.decode()] = link.type

        if len(self._handle):
            self._handle.links.iterate(add, info=True)
        return links

    def _member(self, name: str) -> "Hdf5Group | Hdf5Array | None":
        if name not in self:
            return None
        return self._open(name, self._handle.links.get_info(name.encode()).type)

    def _open(self, name: str, link_type: int) -> "Hdf5Group | Hdf5Array | None":
        import h5py

        path = f"{self.name}/{name}" if self.name else name
        if link_type != _HARD_LINK or "/" in name:
            raise _stored_elsewhere(self.source, path)
        handle = h5py.h5o.open(self._handle, name.encode())
        if isinstance(handle, h5py.h5d.DatasetID):
            return Hdf5Array(self.source, path, handle)
        if isinstance(handle, h5py.h5g.GroupID):
            return Hdf5Group(self.source, path, handle)
        return None


class Hdf5Array:
    """A `StoredColumn` in an HDF5 file."""

    def __init__(self, source: Path, name: str, handle: Any) -> None:
        import h5py

        self.source, self.name, self._handle = source, name, handle
        creation = handle.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise _stored_elsewhere(source, name)
        self._space = handle.get_space()
        self.shape: tuple[int, ...] = self._space.shape or ()
        self.dtype, self.content, self._memory_type = _describe_type(handle.get_type().encode())
        limits.require_size(source, name, self.shape, self.dtype.itemsize)

    def read(self, start: int, stop: int) -> Array:
        import h5py

        shape = self.shape and (min(stop, self.shape[0]) - start, *self.shape[1:])
        rows = np.zeros(shape, self.dtype)
        if rows.shape == self.shape:
            self._handle.read(h5py.h5s.ALL, h5py.h5s.ALL, rows, self._memory_type)
        elif rows.size:
            self._space.select_hyperslab((start,) + (0,) * (rows.ndim - 1), rows.shape)
            self._handle.read(_space(rows.shape), self._space, rows, self._memory_type)
        if self.content == "text":
            texts = (bytes(text or b"").decode() for text in rows.flat)
            return np.fromiter(texts, object, rows.size).reshape(rows.shape)
        return rows


def single_value(column: StoredColumn) -> Any:
    """Return an array of one number or text as a Python value, and None for any other array."""
    is_single = column.content in ("numbers", "text") and column.shape in ((), (1,))
    return column.read(0, 1).item() if is_single else None


def _stored_elsewhere(source: Path, name: str) -> InputError:
    return InputError(
        f"'{name}' in {source} is a link, or has its data in other files, and rbtool follows "
        "neither. Export the dataset again as one file."
    )


@lru_cache(maxsize=256)
def _describe_type(encoded_type: bytes) -> tuple[np.dtype[Any], Content, Any]:
    """Return the dtype to read an HDF5 type as, what it holds, and that dtype as an HDF5 type."""
    import h5py

    dtype = h5py.h5t.decode(encoded_type).dtype
    content: Content = "other"
    if dtype.kind in "biuf":
        dtype, content = np.dtype(dtype.name), "numbers"  # The name gives native byte order.
    elif h5py.check_string_dtype(dtype):
        content = "text"
    elif h5py.check_vlen_dtype(dtype) == np.uint8:
        content = "bytes"
    return dtype, content, h5py.h5t.py_create(dtype)


def _to_python(value: Any) -> Any:
    """Return an attribute as Python's own text, numbers and lists. Anything else becomes None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_to_python(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None


@contextmanager
def create_hdf5(path: Path) -> Iterator["NewHdf5Group"]:
    """Create a file, and open its root group for writing."""
    import h5py

    # Tracking the order indexes the root's links in a tree, not in one growing block.
    with _UnfailingFile(path) as disk, h5py.File(disk, "w", track_order=True) as file:
        _limit_metadata_cache(file)
        yield NewHdf5Group(h5py.h5g.open(file.id, b"/"), disk)
    disk.raise_failure()


def is_storable(path: Key) -> bool:
    """Tell whether HDF5 can give arrays and groups these names."""
    return all(name not in ("", ".") and "/" not in name and "\0" not in name for name in path)


class NewHdf5Group:
    def __init__(self, handle: Any, disk: "_UnfailingFile") -> None:
        self._handle, self._disk = handle, disk
        self._groups: dict[str, NewHdf5Group] = {}
        self._unfilled: dict[Key, Any] = {}

    def new_group(self, name: str) -> "NewHdf5Group":
        import h5py

        return NewHdf5Group(h5py.h5g.create(self._handle, name.encode()), self._disk)

    def write(self, path: Key, rows: Array, start: int = 0, length: int | None = None) -> None:
        """Write a whole array, or the next part of one that will have `length` rows."""
        import h5py

        self._disk.raise_failure()
        rows = np.asarray(rows, h5py.string_dtype() if rows.dtype.hasobject else None, order="C")
        shape = rows.shape if length is None else (length, *rows.shape[1:])
        stored_type, memory_type = _stored_and_memory_types(rows.dtype)
        array = self._unfilled.pop(path, None)
        if array is None:
            parent, name = self._parent(path)._handle, path[-1].encode()
            array = h5py.h5d.create(parent, name, stored_type, _space(shape), _without_timestamps())
        if rows.shape == shape:
            array.write(h5py.h5s.ALL, h5py.h5s.ALL, rows, memory_type)
            return
        space = array.get_space()
        space.select_hyperslab((start,) + (0,) * (rows.ndim - 1), rows.shape)
        array.write(_space(rows.shape), space, rows, memory_type)
        if start + len(rows) < shape[0]:
            self._unfilled[path] = array

    def set_count_attribute(self, name: str, count: int) -> None:
        import h5py

        kind = h5py.h5t.NATIVE_INT64
        attribute = h5py.h5a.create(self._handle, name.encode(), kind, _space(()))
        attribute.write(np.array(count, np.int64), kind)

    def _parent(self, path: Key) -> "NewHdf5Group":
        group = self
        for name in path[:-1]:
            if name not in group._groups:
                group._groups[name] = group.new_group(name)
            group = group._groups[name]
        return group


class _UnfailingFile(io.FileIO):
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


def _limit_metadata_cache(file: Any) -> None:
    """Keep HDF5's cache small. It counts bytes on disk, and each takes about twenty in memory."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)


@cache
def _stored_and_memory_types(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    import h5py

    return h5py.h5t.py_create(dtype, logical=True), h5py.h5t.py_create(dtype)


@lru_cache(maxsize=1024)
def _space(shape: tuple[int, ...]) -> Any:
    import h5py

    return h5py.h5s.create_simple(shape)


@cache
def _without_timestamps() -> Any:
    """Return the properties for new arrays, under which the same steps give the same file."""
    import h5py

    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    return properties

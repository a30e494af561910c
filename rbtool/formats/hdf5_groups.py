"""The groups and arrays of an HDF5 file, through links that cannot lead out of it.

This uses h5py's low-level API: its high-level objects cost more than reading a short episode.
"""

import re
from functools import lru_cache
from typing import Any, Self

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.formats.stored_columns import Columns, Content


class StoredArray:
    """A `Column` in an HDF5 file."""

    def __init__(self, source: object, name: str, handle: Any) -> None:
        import h5py

        self.source, self.name, self._handle = source, name, handle
        creation = handle.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise _not_stored(source, name)
        self._space = handle.get_space()
        self.shape: tuple[int, ...] = self._space.shape or ()
        self.dtype, self.content, self._memory_type = _described(handle.get_type().encode())
        limits.require_size(source, name, self.shape, self.dtype.itemsize)

    def read(self, start: int, stop: int) -> Array:
        import h5py

        rows = np.empty((min(stop, self.shape[0]) - start, *self.shape[1:]), self.dtype)
        if rows.shape == self.shape:
            self._handle.read(h5py.h5s.ALL, h5py.h5s.ALL, rows, self._memory_type)
        elif rows.size:
            self._space.select_hyperslab((start,) + (0,) * (rows.ndim - 1), rows.shape)
            memory = h5py.h5s.create_simple(rows.shape)
            self._handle.read(memory, self._space, rows, self._memory_type)
        return _decoded(rows) if self.content == "text" else rows

    def value(self) -> Any:
        """A single number or text as a Python value. None for any other array."""
        import h5py

        if self.content not in ("numbers", "text") or self._space.get_simple_extent_npoints() != 1:
            return None
        return plain(np.asarray(h5py.Dataset(self._handle)[()]).item())


class Group:
    def __init__(self, source: object, name: str, handle: Any, known_groups: set[str]) -> None:
        self.source, self.name, self._handle = source, name, handle
        self._known_groups = known_groups

    @classmethod
    def root(cls, file: Any) -> Self:
        import h5py

        return cls(file.filename, "", h5py.h5g.open(file.id, b"/"), set())

    def __str__(self) -> str:
        return f"'{self.name}' in {self.source}" if self.name else str(self.source)

    def __contains__(self, name: str) -> bool:
        return bool(self._handle.links.exists(name.encode()))

    def numbered(self, prefix: str) -> list[tuple[int, str]]:
        """The members named by the prefix and a number, in the order of their numbers."""
        pattern = re.compile(re.escape(prefix) + "([0-9]{1,18})")
        matches = (pattern.fullmatch(name) for name in self._links())
        return sorted((int(match[1]), match[0]) for match in matches if match)

    def has_group(self, name: str) -> bool:
        return isinstance(self._member(name, is_group=True), Group)

    def group(self, name: str) -> "Group":
        member = self._member(name, is_group=True)
        if not isinstance(member, Group):
            raise InputError(f"{self} has no '{name}' group. Export the dataset again.")
        return member

    def array(self, name: str) -> StoredArray:
        member = self._member(name, is_group=False)
        if not isinstance(member, StoredArray):
            raise InputError(f"{self} has no '{name}' array. Export the dataset again.")
        return member

    def arrays(self) -> Columns:
        """Every array below this group, by its path."""
        found: Columns = {}
        waiting: list[tuple[Key, Group]] = [((), self)]
        seen = 0
        while waiting:
            path, group = waiting.pop()
            links = group._links()
            # A cycle of groups meets one of these limits.
            limits.require_depth(self.source, len(path))
            limits.require_field_count(self.source, seen := seen + len(links))
            for name, link_type in links.items():
                member = group._open(name, link_type, is_group=name in self._known_groups)
                if isinstance(member, Group):
                    self._known_groups.add(name)
                    waiting.append(((*path, name), member))
                elif member is not None:
                    found[*path, name] = member
        return found

    def attributes(self) -> dict[str, Any]:
        import h5py

        return {name: plain(value) for name, value in h5py.Group(self._handle).attrs.items()}

    def count_attribute(self, name: str) -> int | None:
        """None unless the attribute is there and is one number."""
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
        links: dict[str, int] = {}

        def add(name: bytes, link: Any) -> None:
            links[name.decode()] = link.type

        self._handle.links.iterate(add, info=True)
        return links

    def _member(self, name: str, is_group: bool) -> "Group | StoredArray | None":
        if name not in self:
            return None
        return self._open(name, self._handle.links.get_info(name.encode()).type, is_group)

    def _open(self, name: str, link_type: int, is_group: bool) -> "Group | StoredArray | None":
        """`is_group` is a guess, which saves time where it is right."""
        import h5py

        path = f"{self.name}/{name}" if self.name else name
        if link_type != h5py.h5l.TYPE_HARD or "/" in name:
            raise _not_stored(self.source, path)
        try:
            handle = (h5py.h5g if is_group else h5py.h5d).open(self._handle, name.encode())
        except (KeyError, ValueError):
            handle = h5py.h5o.open(self._handle, name.encode())
        if isinstance(handle, h5py.h5d.DatasetID):
            return StoredArray(self.source, path, handle)
        if isinstance(handle, h5py.h5g.GroupID):
            return Group(self.source, path, handle, self._known_groups)
        return None


def plain(value: Any) -> Any:
    """What h5py read, as Python's own text, numbers and lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [plain(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None


@lru_cache(maxsize=256)
def _described(encoded_type: bytes) -> tuple[np.dtype[Any], Content, Any]:
    """The dtype to read an HDF5 type as, what it holds, and that dtype as an HDF5 type."""
    import h5py

    dtype = h5py.h5t.decode(encoded_type).dtype
    content: Content = "other"
    if dtype.kind in "biuf":
        dtype, content = np.dtype(dtype.name), "numbers"  # In native byte order.
    elif h5py.check_string_dtype(dtype):
        content = "text"
    elif h5py.check_vlen_dtype(dtype) == np.uint8:
        content = "bytes"
    return dtype, content, h5py.h5t.py_create(dtype)


def _decoded(rows: Array) -> Array:
    texts = (bytes(text).decode() for text in rows.flat)
    return np.fromiter(texts, object, rows.size).reshape(rows.shape)


def _not_stored(source: object, name: str) -> InputError:
    return InputError(
        f"'{name}' in {source} is a link, or has its data in other files, and rbtool follows "
        "neither. Export the dataset again as one file."
    )

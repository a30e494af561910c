"""The groups and arrays of an HDF5 file, through links that cannot lead out of it.

This uses h5py's low-level API: its high-level objects cost more than reading a short episode.
"""

import re
from collections import deque
from collections.abc import Container
from typing import Any, BinaryIO

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Key
from rbtool.errors import InputError
from rbtool.formats.common.stored_columns import Column, Columns
from rbtool.formats.hdf5.arrays import StoredArray, not_stored
from rbtool.formats.hdf5.small_arrays import small_array

_HARD_LINK = 0


class Group:
    def __init__(self, source: object, name: str, handle: Any, raw: BinaryIO | None) -> None:
        """`raw` is the file, opened again to read small arrays from its bytes."""
        self.source, self.name, self._handle, self._raw = source, name, handle, raw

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
        return name in self and isinstance(self._member(name), Group)

    def group(self, name: str) -> "Group":
        member = self._member(name) if name in self else None
        if not isinstance(member, Group):
            raise InputError(f"{self} has no '{name}' group. Export the dataset again.")
        return member

    def array(self, name: str) -> Column:
        member = self._member(name) if name in self else None
        if member is None or isinstance(member, Group):
            raise InputError(f"{self} has no '{name}' array. Export the dataset again.")
        return member

    def arrays(self, skipping: Container[str] = ()) -> Columns:
        """Every array below this group, by its path, but for the members named in `skipping`."""
        found: Columns = {}
        waiting: deque[tuple[Key, Group]] = deque([((), self)])
        seen = 0
        while waiting:
            path, group = waiting.popleft()
            links = group._links()
            # A cycle of groups meets one of these limits.
            limits.require_depth(self.source, len(path))
            limits.require_field_count(self.source, seen := seen + len(links))
            for name, address in links.items():
                member = None if not path and name in skipping else group._open(name, address)
                if isinstance(member, Group):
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

    def _links(self) -> dict[str, int | None]:
        links: dict[str, int | None] = {}

        def add(name: bytes, link: Any) -> None:
            links[name.decode()] = _address(link)

        if len(self._handle):
            self._handle.links.iterate(add, info=True)
        return links

    def _member(self, name: str) -> "Group | Column | None":
        return self._open(name, _address(self._handle.links.get_info(name.encode())))

    def _open(self, name: str, address: int | None) -> "Group | Column | None":
        import h5py

        path = f"{self.name}/{name}" if self.name else name
        if address is None or "/" in name:
            raise not_stored(self.source, path)
        if self._raw and (array := small_array(self._raw, path, address)):
            return array
        handle = h5py.h5o.open(self._handle, name.encode())
        if isinstance(handle, h5py.h5d.DatasetID):
            return StoredArray(self.source, path, handle)
        if isinstance(handle, h5py.h5g.GroupID):
            return Group(self.source, path, handle, self._raw)
        return None


def single_value(column: Column) -> Any:
    """An array of one number or text, as a Python value. None for any other."""
    is_single = column.content in ("numbers", "text") and column.shape in ((), (1,))
    return column.read(0, 1).item() if is_single else None


def _address(link: Any) -> int | None:
    """Only a hard link has one. Any other may lead out of the file."""
    return link.u if link.type == _HARD_LINK else None


def plain(value: Any) -> Any:
    """What h5py read, as Python's own text, numbers and lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [plain(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None

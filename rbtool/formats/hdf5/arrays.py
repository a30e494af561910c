"""An HDF5 array of any kind, read by the library."""

from functools import lru_cache
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.stored_columns import Content


class StoredArray:
    """A `Column` in an HDF5 file."""

    def __init__(self, source: object, name: str, handle: Any) -> None:
        import h5py

        self.source, self.name, self._handle = source, name, handle
        creation = handle.get_create_plist()
        if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
            raise not_stored(source, name)
        self._space = handle.get_space()
        self.shape: tuple[int, ...] = self._space.shape or ()
        self.dtype, self.content, self._memory_type = _described(handle.get_type().encode())
        limits.require_size(source, name, self.shape, self.dtype.itemsize)

    def read(self, start: int, stop: int) -> Array:
        import h5py

        shape = self.shape and (min(stop, self.shape[0]) - start, *self.shape[1:])
        rows = np.zeros(shape, self.dtype)
        if rows.shape == self.shape:
            self._handle.read(h5py.h5s.ALL, h5py.h5s.ALL, rows, self._memory_type)
        elif rows.size:
            self._space.select_hyperslab((start,) + (0,) * (rows.ndim - 1), rows.shape)
            memory = h5py.h5s.create_simple(rows.shape)
            self._handle.read(memory, self._space, rows, self._memory_type)
        return _decoded(rows) if self.content == "text" else rows


def not_stored(source: object, name: str) -> InputError:
    return InputError(
        f"'{name}' in {source} is a link, or has its data in other files, and rbtool follows "
        "neither. Export the dataset again as one file."
    )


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
    texts = (bytes(text or b"").decode() for text in rows.flat)
    return np.fromiter(texts, object, rows.size).reshape(rows.shape)

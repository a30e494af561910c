"""Columns of strings and other Python objects, stored as bytes plus end offsets."""

import json
import pickle
from typing import Any

import numpy as np

from rbtool.data import values
from rbtool.data.steps import Array

# No UTF-8 text holds these bytes, so a column of strings needs no tags.
_JSON, _PICKLE = b"\xff", b"\xfe"


def encode_cell(value: Any) -> bytes:
    """Raises `NotPlainError` for a value that needs `pickle_cell`."""
    if type(value) in (str, np.str_):
        return str(value).encode(errors="surrogatepass")
    return _JSON + json.dumps(values.to_json(value)).encode()


def pickle_cell(value: Any) -> bytes:
    return _PICKLE + pickle.dumps(value)


class ObjectColumn:
    """Reads like an array of objects, and decodes only the cells that are asked for.

    Without `allow_pickle`, a pickled cell reads as None.
    """

    dtype = np.dtype(object)

    def __init__(self, content: Array, ends: Array, rows: range, allow_pickle: bool) -> None:
        self._content, self._ends, self._rows = content, ends.reshape(-1), rows
        self._allow_pickle = allow_pickle
        self.shape = (len(rows), *ends.shape[1:])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Array | slice) -> Array:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        width = int(np.prod(self.shape[1:]))
        cells = ((index[..., None] + self._rows.start) * width + np.arange(width)).ravel()
        decoded = np.fromiter(map(self._decode, cells.tolist()), object, len(cells))
        return decoded.reshape(*index.shape, *self.shape[1:])

    def take(self, index: Array, axis: int = 0) -> Array:
        return self[index]

    def _decode(self, cell: int) -> Any:
        raw = self._content[self._ends[cell - 1] if cell else 0 : self._ends[cell]].tobytes()
        if raw.startswith(_JSON):
            return values.from_json(json.loads(raw[1:]))
        if raw.startswith(_PICKLE):
            return pickle.loads(raw[1:]) if self._allow_pickle else None
        return raw.decode(errors="surrogatepass")

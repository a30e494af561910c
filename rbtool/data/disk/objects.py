"""Columns of strings and other Python objects, stored as bytes plus end offsets."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import values
from rbtool.data.expecting import DECODING_ERRORS
from rbtool.data.steps import Array
from rbtool.errors import InputError, one_line

# No UTF-8 text holds these bytes, so a column of strings needs no tags.
_JSON, _PICKLE = b"\xff", b"\xfe"


def encode_cell(value: Any) -> bytes:
    """Raises `NotPlainError` for a value that needs `pickle_cell`."""
    if type(value) in (str, np.str_):
        return str(value).encode(errors="surrogatepass")
    return _JSON + values.to_text(value).encode()


def pickle_cell(value: Any) -> bytes:
    return _PICKLE + pickle.dumps(value)


class ObjectColumn:
    """Reads like an array of objects, and decodes only the cells that are asked for.

    Without `allow_pickle`, a pickled cell reads as None.

    Args:
        pickled: Whether the manifest says that it has such cells. If not, one is damage.
    """

    dtype = np.dtype(object)

    def __init__(
        self,
        path: Path,
        content: Array,
        ends: Array,
        rows: range,
        *,
        pickled: bool,
        allow_pickle: bool,
    ) -> None:
        self._content, self._ends, self._rows = content, ends.reshape(-1), rows
        self._path, self._pickled, self._allow_pickle = path, pickled, allow_pickle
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
        start, stop = self._ends.item(cell - 1) if cell else 0, self._ends.item(cell)
        if not 0 <= start <= stop <= len(self._content):
            raise self._damaged("it lies outside the file")
        raw = self._content[start:stop].tobytes()
        if self._pickled and raw.startswith(_PICKLE):
            return pickle.loads(raw[1:]) if self._allow_pickle else None
        try:
            if raw.startswith(_JSON):
                return values.from_text(raw[1:].decode())
            return raw.decode(errors="surrogatepass")
        except DECODING_ERRORS as error:
            raise self._damaged(one_line(error)) from error

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self._path} is damaged: a cell cannot be read ({cause}). Restore it from a copy."
        )

"""Telling whether a dataset's rows have changed."""

import hashlib
from typing import Any

import numpy as np

from rbtool.data.steps import Key, Steps


class Fingerprint:
    """A SHA-256 of the arrays, whatever their file or chunks. Text and objects are left out."""

    def __init__(self) -> None:
        self._columns: dict[Key, Any] = {}

    def update(self, chunk: Steps) -> None:
        for key, rows in chunk.items():
            if not rows.dtype.hasobject and rows.size:
                layout = repr((key, rows.dtype.str, rows.shape[1:])).encode()
                digest = self._columns.setdefault(key, hashlib.sha256(layout))
                digest.update(np.ascontiguousarray(rows).view(np.uint8).data)

    def __str__(self) -> str:
        digests = (self._columns[key].digest() for key in sorted(self._columns))
        return hashlib.sha256(b"".join(digests)).hexdigest()

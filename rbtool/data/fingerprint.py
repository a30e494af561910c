"""Telling whether a dataset's rows have changed."""

import hashlib
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.steps import Key


def fingerprint(dataset: Dataset) -> str:
    """A SHA-256 of the arrays, whatever their file or chunks. Text and objects are left out."""
    columns: dict[Key, Any] = {}
    for chunk in dataset.chunks():
        for key, rows in chunk.items():
            if not rows.dtype.hasobject and rows.size:
                layout = repr((key, rows.dtype.str, rows.shape[1:])).encode()
                digest = columns.setdefault(key, hashlib.sha256(layout))
                digest.update(np.ascontiguousarray(rows).view(np.uint8).data)
    return hashlib.sha256(b"".join(columns[key].digest() for key in sorted(columns))).hexdigest()

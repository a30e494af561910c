"""An observation or an action as one flat vector of floats."""

import math

import numpy as np

from rbtool.data.statistics import as_numbers
from rbtool.data.steps import Array, Key, Steps, fields_under

MOST_VALUES = 1000
"""A field with more values in a row is taken for a picture."""


def as_vectors(steps: Steps, root: Key, rows: Array | slice = slice(None)) -> Array | None:
    """[rows, values] in float64, without pictures and text. None if nothing else is there."""
    parts = [
        as_numbers(column[rows]).reshape(-1, size)
        for column in fields_under(steps, root).values()
        if 0 < (size := math.prod(column.shape[1:])) <= MOST_VALUES
        and as_numbers(column[:0]).dtype.kind in "biuf"
    ]
    return np.concatenate(parts, axis=1, dtype=np.float64) if parts else None

"""Reducing a field to one number for each row."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from rbtool.data.statistics import as_numbers
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.transforms.arguments import require_choice

Reduction: TypeAlias = Literal["max", "min", "mean", "median", "sum"]


def require_reduction(reduction: Any) -> None:
    require_choice("reduction", reduction, get_args(Reduction))


def reduce_rows(values: Array, reduction: Reduction, absent: float = np.nan) -> Array:
    """A list storage's field may be an object array: of ragged arrays, or None where absent."""
    if values.dtype.hasobject:
        cells = (np.asarray(absent if cell is None else cell)[None] for cell in values)
        return np.concatenate([reduce_rows(_numeric(cell), reduction) for cell in cells])
    values = as_numbers(values).astype(np.float64)
    if values.size == len(values):
        return values.reshape(-1)
    return getattr(np, reduction)(values.reshape(len(values), -1), axis=1)


def _numeric(cell: Array) -> Array:
    if cell.dtype.kind in "OUS":
        raise InputError(f"A rank or priority must be a number, not {cell[0]!r}.")
    return cell

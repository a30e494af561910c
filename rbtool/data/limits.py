"""Sizes that no real dataset comes near. A file that declares more is refused unread."""

import math
from collections.abc import Sequence

from rbtool.errors import InputError

MOST_DEPTH = 16
MOST_FIELDS = 10_000
MOST_ROW_BYTES = 256 << 20
MOST_ROWS = 10**10
MOST_SPACE_VALUES = 25_000_000
"""A 4K colour image."""


def require_depth(source: object, depth: int) -> None:
    if depth > MOST_DEPTH:
        _refuse(source, f"nests its fields more than {MOST_DEPTH} deep")


def require_field_count(source: object, count: int) -> None:
    if count > MOST_FIELDS:
        _refuse(source, f"has more than {MOST_FIELDS:,} fields")


def require_size(source: object, name: str, shape: Sequence[int], itemsize: int) -> None:
    """`shape` starts with the number of rows."""
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise InputError(f"{source} declares the shape {shape} for '{name}'. Export it again.")
    if shape and shape[0] > MOST_ROWS:
        _refuse(source, f"declares {shape[0]:,} rows for '{name}', more than {MOST_ROWS:,}")
    if itemsize * math.prod(shape[1:]) > MOST_ROW_BYTES:
        _refuse(
            source,
            f"declares rows of shape {list(shape[1:])} for '{name}', each more than "
            f"{MOST_ROW_BYTES >> 20} MiB",
        )


def _refuse(source: object, cause: str) -> None:
    raise InputError(f"{source} {cause}, which is rbtool's limit. Check that the file is whole.")

"""A column as an array of numbers, whether each cell holds one or a whole vector."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.limits import require_size
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.files import Cells, Column, Table, plain
from rbtool.logs.numbers import (
    EMPTY_WORDS,
    PRINTED,
    SCALAR,
    is_in,
    matches,
    parse_scalars,
    refuse_doubtful_points,
)
from rbtool.wording import counted

_NUMBER = r"[+-]?[\d.]+([eE][+-]?\d+)?"
_GROUPED = r"\b([1-9]\d{0,2})\.(\d{3})(?:\.(\d{3}))?(?:\.(\d{3}))?\b"
_FILLED = r"(?i)\d|true|false"
_BRACKETED = r"^\s*((array|tensor)\(\s*\[|[\[{]|\(.*[,\s])"
_UNBRACKETED = rf"^\s*{_NUMBER}([\s,;|]+{_NUMBER})+\s*$"
_WRAPPING = rf",\s*(dtype|device|requires_grad|grad_fn|shape)=[^)]*|({PRINTED})\(|[\[\](){{}}]"
_FIX = "Correct the cell, or leave the column out in a schema."


def holds_vectors(texts: pa.Array) -> Array:
    return matches(texts, _BRACKETED) | (matches(texts, _UNBRACKETED) & ~matches(texts, SCALAR))


def parse_numbers(column: Column, decimal: str | None = None, fix: str = _FIX) -> Array:
    """Typed cells keep their dtype, unless it takes NaN to mark the empty ones."""
    cells = column.cells
    if isinstance(cells, np.ndarray):
        return cells
    kind = cells.type
    if isinstance(kind, pa.FixedShapeTensorType) and not kind.permutation:
        values = parse_numbers(replace(column, cells=cells.storage), decimal, fix)
        return values.reshape(len(cells), *kind.shape)
    if isinstance(kind, pa.BaseExtensionType):
        return parse_numbers(replace(column, cells=cells.storage), decimal, fix)
    if pa.types.is_string(kind):
        # A few cells from all over, since the first ones may be empty.
        sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), 64)).astype(int))
        sample = sample.filter(matches(sample, _FILLED))
        sample = sample if len(sample) else cells.filter(matches(cells, _FILLED))[:64]
        if 2 * holds_vectors(sample).sum() > len(sample):
            return _parse_printed(column, decimal, fix)
        return parse_scalars(column, decimal, fix)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _parse_lists(column, decimal, fix)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.asarray(cells.to_numpy(zero_copy_only=False))
    if pa.types.is_boolean(kind) and not cells.null_count:
        return np.asarray(cells)
    if pa.types.is_boolean(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.asarray(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
    column.refuse(0, f"its cells are of the type {kind}, not numbers. {fix}")


def _parse_printed(column: Column, decimal: str | None, fix: str) -> Array:
    """As Python, NumPy and torch print vectors. A printed matrix becomes flat."""
    texts = pc.fill_null(column.cells, "")
    if (shortened := matches(texts, r"\.\.\.")).any():
        column.refuse(
            int(shortened.argmax()),
            "the vector was printed with '...' for some of its values. Write it with tolist().",
        )
    empty = is_in(pc.utf8_lower(pc.utf8_trim_whitespace(texts)), (*EMPTY_WORDS, "none"))
    # Between digits, a comma is a decimal mark only if something else parts the numbers.
    sample = texts[:1000]
    is_decimal = (matches(sample, r"\d,\d") & matches(sample, r"\d\s*[;\s]\s*-?\d|\d, ")).any()
    if decimal == "," or is_decimal:
        if decimal == ",":
            texts = pc.replace_substring_regex(texts, _GROUPED, r"\1\2\3\4")
        texts = pc.replace_substring_regex(texts, r"(\d),(\d)", r"\1.\2")
    if matches(texts, r"[a-df-z]").any():
        texts = pc.replace_substring_regex(texts, _WRAPPING, " ")
    for mark in "[](){},;|":
        texts = pc.replace_substring(texts, mark, " ")
    texts = pc.if_else(empty, None, pc.utf8_trim_whitespace(texts))
    lists = pc.utf8_split_whitespace(texts)
    if not (decimal or is_decimal or column.table.decimal) and matches(sample, ";").any():
        rows = column.rows[np.asarray(pc.list_parent_indices(lists))]
        items = replace(column, cells=lists.flatten(), rows=rows)
        refuse_doubtful_points(items, beside_semicolons=True)
    return _parse_lists(replace(column, cells=lists), ".", fix)


def _parse_lists(column: Column, decimal: str | None, fix: str) -> Array:
    lengths = np.asarray(pc.fill_null(pc.list_value_length(column.cells), 0))
    if not (filled := lengths > 0).any():
        return np.full(len(lengths), np.nan)
    sizes, counts = np.unique(lengths[filled], return_counts=True)
    width = int(sizes[counts.argmax()])
    if (wrong := filled & (lengths != width)).any():
        row = int(wrong.argmax())
        found = counted(lengths[row], "value")
        column.refuse(row, f"the vector has {found}, and most have {width}. Correct the cell.")
    require_size(column.table.source, column.name, [len(lengths), width], 8)
    rows = np.repeat(column.rows[filled], width)
    items = replace(column, cells=plain(column.cells.flatten()), rows=rows)
    values = parse_numbers(items, decimal, fix)
    values = values.reshape(-1, width, *values.shape[1:])
    if filled.all():
        return values
    padded = np.full((len(lengths), *values.shape[1:]), np.nan, np.result_type(values, np.float32))
    padded[filled] = values
    return padded


def numeric_columns(tables: Sequence[Table], ignored: list[str], *, is_sparse: bool) -> set[str]:
    """Those that start with numbers. A stray word among them is reported later, with its row.

    Args:
        is_sparse: Look beyond the first batch, since a signal's first reading may come late.
    """
    unseen = [name for name in tables[0].header.columns if name not in ignored]
    numeric = set()
    for table in tables:
        names = [name for name in unseen if name in table.header.columns]
        for batch in table.batches(names) if names else ():
            for name in [name for name in unseen if name in batch.cells]:
                if len(cells := _filled(batch.cells[name])):
                    unseen.remove(name)
                    if _starts_with_numbers(Column(table, name, cells, batch.rows)):
                        numeric.add(name)
            if not (is_sparse and unseen):
                return numeric
    return numeric


def _filled(cells: Cells) -> Cells:
    if isinstance(cells, np.ndarray):
        return cells
    if pa.types.is_string(cells.type):
        return cells.filter(pc.not_equal(cells, ""))
    return cells.drop_null()


def _starts_with_numbers(column: Column) -> bool:
    for start in range(0, min(len(column.cells), 30), 10):
        some = replace(column, cells=column.cells[start : start + 10])
        some = replace(some, rows=column.rows[: len(some.cells)])
        with contextlib.suppress(InputError):
            if not np.isnan(parse_numbers(some, column.table.decimal or ".")).all():
                return True
    return False

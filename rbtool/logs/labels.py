"""Cells that name something: an action, or an episode."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.statistics import MOST_DISTINCT
from rbtool.data.steps import Array
from rbtool.errors import nearest
from rbtool.formats.common.names import id_key, label_key, natural_key
from rbtool.logs.files import Column
from rbtool.logs.numbers import EMPTY_WORDS, SCALAR, is_in, matches, unwrapped
from rbtool.logs.vectors import holds_vectors

NO_ID = 0


def as_text(column: Column) -> pa.Array:
    """Trimmed, with "" for an empty cell."""
    cells = column.cells
    if isinstance(cells, np.ndarray):
        if cells.size != len(cells):
            column.refuse(0, f"a cell has the shape {list(cells.shape[1:])}. Give one value a row.")
        cells = pa.array(cells.reshape(-1).astype(cells.dtype.newbyteorder("=")), from_pandas=True)
    elif cells.type.num_fields:
        column.refuse(0, f"{column.cell(0)} is not one value. Give one value a row.")
    try:
        cells = cells.cast(pa.string())
    except pa.ArrowException:
        try:
            texts = [None if cell is None else str(cell) for cell in cells.to_pylist()]
        except (ValueError, LookupError, OverflowError):
            column.refuse(0, f"its type, {cells.type}, cannot be read as text. Save it as text.")
        cells = pa.array(texts, pa.string())
    return pc.utf8_trim_whitespace(unwrapped(pc.fill_null(cells, "")))


def distinct(column: Column) -> tuple[list[str], Array]:
    """The different texts, and which of them each row holds."""
    encoded = as_text(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


def holds_labels(column: Column) -> bool | None:
    """Whether most cells are words. None if all are empty."""
    if isinstance(column.cells, np.ndarray) or not pa.types.is_string(column.cells.type):
        is_empty = isinstance(column.cells, pa.Array) and pa.types.is_null(column.cells.type)
        return None if is_empty else False
    texts = pc.utf8_lower(as_text(column))
    texts = texts.filter(~is_in(texts, EMPTY_WORDS))
    if not len(texts):
        return None
    numbers = matches(texts, SCALAR) | holds_vectors(texts) | is_in(texts, ("true", "false"))
    return bool(2 * numbers.sum() < len(texts))


def holds_label(column: Column, label: str) -> Array:
    """1 or 0, and NaN for an empty cell."""
    texts, indices = distinct(column)
    key = label_key(label)
    return np.array([label_key(text) == key if text else np.nan for text in texts], float)[indices]


def parse_ids(columns: list[Column]) -> Array:
    """A hash of each row's cells, since a table of all ids would grow with the data."""
    ids, empty = np.zeros(len(columns[0].rows), np.int64), np.zeros(len(columns[0].rows), bool)
    for column in columns:
        texts, indices = distinct(column)
        keys = [id_key(text) for text in texts]
        hashes = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
        ids = ids * 1_000_003 + np.frombuffer(hashes, np.int64)[indices]
        empty |= np.array([key.lower() in ("", "nan") for key in keys])[indices]
    return np.where(empty, NO_ID, ids)


class Labels:
    """Numbers the labels of an action: those given, or else those seen."""

    def __init__(self, given: tuple[str, ...] = ()) -> None:
        self.names, self.are_given = list(given), bool(given)
        self._codes = {label_key(name): code for code, name in enumerate(given)}
        # Where no label is itself a number, a cell may hold a label's position.
        if given and not matches(pa.array(given), SCALAR).any():
            self._codes |= {str(code): code for code in range(len(given))}

    def encode(self, column: Column) -> Array:
        """As float64, with NaN for an empty cell."""
        texts, indices = distinct(column)
        codes = np.full(len(texts), np.nan)
        for position, text in enumerate(texts):
            key = label_key(text)
            if key not in self._codes and key not in EMPTY_WORDS:
                self._add(column, text, indices, position)
            codes[position] = self._codes.get(key, np.nan)
        return codes[indices]

    def _add(self, column: Column, text: str, indices: Array, position: int) -> None:
        if self.are_given or len(self.names) >= MOST_DISTINCT:
            row = int((indices == position).argmax())
            if self.are_given:
                fix = nearest(text, self.names, "Correct the cell, or add the label.")
                column.refuse(row, f"{column.cell(row)} is not among the schema's labels. {fix}")
            column.refuse(row, f"over {MOST_DISTINCT:,} labels differ. Name another action.")
        self._codes[label_key(text)] = len(self.names)
        self.names.append(text)

    def sort(self) -> Array:
        """Puts labels that were seen in alphabetical order, and gives each old code's new one."""
        order = list(range(len(self.names)))
        if not self.are_given:
            order.sort(key=lambda code: natural_key(label_key(self.names[code])))
            self.names = [self.names[code] for code in order]
        return np.argsort(order)

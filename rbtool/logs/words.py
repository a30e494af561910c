"""Telling an observation's column of words from numbers with faults, from ids and from free text.

A column is first read as numbers. If that fails on cells that are all words, the log is read again
with the column as a category. That is a guess, and whatever speaks against it stops the reading.
"""

from collections import Counter

import numpy as np
import pyarrow as pa

from rbtool.errors import InputError
from rbtool.logs.cells import PRINTED, distinct_texts, matches
from rbtool.logs.names import FALSE_WORDS, TRUE_WORDS, label_key
from rbtool.logs.table import TableColumn
from rbtool.wording import counted, quoted_list, shown

_LIKE_A_NUMBER = rf"^\W*(({PRINTED})\W+)?\d"
"""A cell that starts as a number does, even if it has a unit, as in "21 °C" and "45%"."""
_MOST_WORDS, _FEW_WORDS = 100, 12
_MOSTLY = 0.9


def holds_only_words(column: TableColumn) -> bool:
    is_text = isinstance(column.cells, pa.Array) and pa.types.is_string(column.cells.type)
    return is_text and not matches(column.cells, _LIKE_A_NUMBER).any()


class WordsFound(Exception):
    """A column of the observation turned out to hold words, so the log must be read again."""

    def __init__(self, name: str, as_numbers: InputError) -> None:
        self.name, self.as_numbers = name, as_numbers


class GuessedCategory:
    """Watches a column that is read as a category, though the schema does not say so.

    Args:
        as_numbers: The error that reading it as numbers gave, which stands if it holds any.
    """

    def __init__(self, name: str, as_numbers: InputError) -> None:
        self._name, self._as_numbers = name, as_numbers
        self._counts = Counter[str]()

    def add(self, column: TableColumn) -> None:
        texts, indices = distinct_texts(column)
        if matches(pa.array(texts, pa.string()), _LIKE_A_NUMBER).any():
            raise self._as_numbers
        for text, count in zip(texts, np.bincount(indices).tolist(), strict=True):
            self._counts[label_key(text)] += count
            if len(self._counts) > _MOST_WORDS:
                raise self._too_many(f"over {_MOST_WORDS} different words", column.table.source)

    def confirm(self, source: object) -> None:
        """Refuse words that seldom repeat, and a flag with a few stray words."""
        counts = self._counts
        del counts[""]
        true, false = (sum(counts[word] for word in own) for own in (TRUE_WORDS, FALSE_WORDS))
        if true and false and true + false >= _MOSTLY * counts.total():
            raise self._as_numbers
        if len(counts) > max(_FEW_WORDS, counts.total() / 2):
            found = f"{len(counts)} different words in {counted(counts.total(), 'cell')}"
            raise self._too_many(found, source)

    def _too_many(self, found: str, source: object) -> InputError:
        return InputError(
            f"{shown(self._name)} in {source} has {found}, such as "
            f"{quoted_list(list(filter(None, self._counts))[:3])}, so it looks like an id or free "
            "text. Leave it out of the observation, or list it under `categories` in a schema."
        )
